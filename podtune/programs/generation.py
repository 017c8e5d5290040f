"""The generation program: prefill, decode and copy branches over one key-value cache."""

from dataclasses import replace
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, TensorSpec, ops

from modelling import ModelConfig
from modelling.stages import SOURCE, TOKEN_FIELDS, Stage, run_stages, stages_of
from podtune.device import Device
from podtune.programs.control import Switch, for_each, run_stage, trace
from podtune.programs.program import Program
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

_PREFILL_CHUNKS = (8, 32, 128)
_SHORTEST_SOURCE = 16
_DECODE_BATCHES = (1, 4, 16)
#: Positions copied in one run: a few where beams part, or many of the prompt that they share.
_COPY_CHUNKS = (16, 256)


class Row(NamedTuple):
    """Tokens to write into a slot, from position `start` on."""

    copy: int  # The data-parallel copy of the model that has the slot.
    index_on_copy: int
    start: int
    tokens: Sequence[int]
    #: For an encoder-decoder: the source's last position, and the index of the slot that holds it.
    source: Optional[Tuple[int, int]]


class Span(NamedTuple):
    """Positions to copy between two slots, given by their indices on one copy of the model."""

    copy: int
    origin: int
    target: int
    positions: range


class _Forward:
    """A branch that runs the model on `batch` rows of `length` tokens, each with its slot."""

    def __init__(self, graphs: "_Graphs", batch: int, length: int, encodes: bool = False) -> None:
        """Trace the model for one shape. If it `encodes`, the tokens are an encoder's source."""
        self._graphs, self._encodes, config = graphs, encodes, graphs.config
        self._names = [SOURCE * encodes + name for name in TOKEN_FIELDS]
        if config.encoder and not encodes:
            self._names += [f"{SOURCE}positions", f"{SOURCE}segments"]
        self.feed = popxl.h2d_stream((len(self._names), batch, length), popxl.int32, "feed")
        shape = (graphs.replicas.dp * batch, config.vocab_size)
        self.logits = popxl.d2h_stream(shape, popxl.float32, "logits")

        *self._body, self._head = (s for s in graphs.stages if encodes or not s.encodes)
        inputs: Dict[str, Any] = dict.fromkeys(TOKEN_FIELDS, TensorSpec((batch, 1), popxl.int32))
        inputs.update(dict.fromkeys(self._names, TensorSpec((batch, length), popxl.int32)))
        inputs["cache"] = [TensorSpec(b.tensor_shape, b.tensor_dtype) for b in graphs.cache]
        self.traced = trace(self._body, inputs)
        self._head.layer.skip_initialisation()
        last_tokens = TensorSpec((batch, config.hidden_size), config.dtype)
        self.traced.append(self._head.create_graph(last_tokens))

    def __call__(self) -> None:
        graphs, extent = self._graphs, self.feed.shape[1:]
        parts = ops.split(graphs.replicas.receive(self.feed), len(self._names))
        inputs = {name: part.reshape(extent) for name, part in zip(self._names, parts)}
        if self._encodes:
            inputs.update({name: inputs[SOURCE + name][:, :1] for name in TOKEN_FIELDS[1:]})
            inputs["tokens"] = popxl.constant([[graphs.config.decoder_start_id]])

        def run(number: int, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
            stage: Stage = [*self._body, self._head][number]
            return run_stage(stage, self.traced[number], graphs.weights, x, arguments, graphs.cache)

        x = run_stages(self._body, inputs, run)
        if x.shape[0] > extent[0]:  # Only the last token needs logits.
            x = ops.gather(x, ops.argmax(inputs["positions"], dim=1))
        logits = graphs.replicas.gather_from_copies(run(-1, x, {}))
        ops.host_store(self.logits, ops.cast(logits, popxl.float32))


class _Copy:
    """A branch that copies `size` positions within the self-attention cache of every layer."""

    def __init__(self, graphs: "_Graphs", size: int) -> None:
        self._graphs, self._cache = graphs, graphs.cache[:2]
        self.feed = popxl.h2d_stream((2, size), popxl.int32, "rows")

    def __call__(self) -> None:
        graphs = self._graphs
        origins, targets = (t.flatten() for t in ops.split(graphs.replicas.receive(self.feed), 2))
        *_, heads, features = self._cache[0].tensor_shape
        zeros = ops.init((targets.nelms, heads * features), popxl.int32)
        for_each(graphs.config.layers, self._layer, origins, targets.reshape((-1, 1)) + zeros)

    def _layer(self, index: Tensor, origins: Tensor, targets: Tensor) -> List[Tensor]:
        for buffer in self._cache:
            rows = ops.remote_load(buffer, index).reshape((-1, targets.shape[1]))
            rows = ops.scatter(rows, targets, ops.gather(rows, origins))
            ops.remote_store(buffer, index, rows.reshape(buffer.tensor_shape))
        return [origins, targets]


class _Graphs:
    def __init__(self, config: ModelConfig, slots: int, capacity: int) -> None:
        self.config, self.replicas = config, Replicas(config)
        # Packed weights cannot be gathered from, so a tied head gets a copy of its own.
        self.stages = stages_of(replace(config, tied_head=False))
        shape = config.attention_heads.cache_shape(slots, capacity, self.replicas.tp)
        count = 4 if config.encoder else 2  # Keys and values, also of cross-attention.
        self.cache = [popxl.remote_buffer(shape, config.dtype, config.layers) for _ in range(count)]

        encodes = config.encoder is not None
        lengths = _source_lengths(capacity) if encodes else _PREFILL_CHUNKS
        batches = [batch for batch in _DECODE_BATCHES if batch < slots] + [slots]
        self.prefills = {length: _Forward(self, 1, length, encodes) for length in lengths}
        self.decodes = {batch: _Forward(self, batch, 1) for batch in batches}
        self.weights = RemoteTensors("weights", frozen_too=True)
        for stage, graph in zip(self.stages, self.prefills[lengths[0]].traced):
            self.weights.add(stage, graph.factories)

        self.copies = {size: _Copy(self, size) for size in _COPY_CHUNKS if slots > 1}
        self.branches: List[Callable[[], None]] = [
            *self.decodes.values(),
            *self.prefills.values(),
            *self.copies.values(),
        ]
        self.switch = Switch(self.replicas, self.branches)


def _source_lengths(longest: int) -> List[int]:
    """Return the lengths to which a source may be padded. An encoder cannot take it in chunks."""
    lengths = [_SHORTEST_SOURCE]
    while lengths[-1] < longest:
        lengths.append(2 * lengths[-1])
    return [*lengths[:-1], longest]


class GenerationProgram(Program):
    """Prefills and decodes over a cache of at least `slots` sequences of `capacity` tokens.

    It keeps no record of what the cache holds: the caller names the slots and positions.
    """

    def __init__(self, config: ModelConfig, device: Device, *, slots: int, capacity: int) -> None:
        replicas = Replicas(config)
        self.copies, self.capacity = replicas.dp, capacity
        self.slots_per_copy = -(-slots // replicas.dp)
        ir = device.new_ir(replicas.count)
        with ir.main_graph, popxl.in_sequence():
            self._graphs = _Graphs(config, self.slots_per_copy, capacity)
        super().__init__(config, device, device.compile(ir), self._graphs.switch, copies_head=True)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Fill the weights, asking for one tensor at a time by its name in a checkpoint."""
        variables = self._graphs.weights.variables
        self._write(read, {name: [variable] for name, variable in variables.items()})

    def prefill(self, row: Row) -> np.ndarray:
        """Write a prompt in chunks, or encode a source. Return the next token's logits."""
        branches = self._graphs.prefills
        if self.config.encoder:
            size = min(size for size in branches if size >= len(row.tokens))
            return self._forward(branches[size], [row])[0]
        while len(rest := row.tokens):
            # The largest chunk of which at most a third is padding.
            size = max(
                (size for size in branches if size <= 1.5 * len(rest)), default=min(branches)
            )
            branch = self._graphs.decodes[1] if len(rest) == 1 else branches[size]
            [logits] = self._forward(branch, [row._replace(tokens=rest[:size])])
            row = row._replace(start=row.start + size, tokens=rest[size:])
        return logits

    def decode(self, rows: Sequence[Row]) -> List[np.ndarray]:
        """Write one token for each row, and return the logits of each next token."""
        busiest = max(map([row.copy for row in rows].count, range(self.copies)))
        branch = next(branch for size, branch in self._graphs.decodes.items() if size >= busiest)
        return self._forward(branch, rows)

    def copy(self, spans: Sequence[Span]) -> None:
        """Copy self-attention's keys and values between slots."""
        stride = self._graphs.cache[0].tensor_shape[1]
        moves: List[List[Tuple[int, int]]] = [[] for _ in range(self.copies)]
        for copy, origin, target, positions in spans:
            moves[copy] += [(origin * stride + p, target * stride + p) for p in positions]
        (few, many), done, total = _COPY_CHUNKS, 0, max(map(len, moves))
        while done < total:
            size = many if total - done > many // 2 else few
            # Spare entries copy the first slot's padding position onto itself.
            feed = np.full((self.copies, size, 2), stride - 1)
            for own_feed, own_moves in zip(feed, moves):
                chunk = np.reshape(own_moves[done : done + size], (-1, 2))
                own_feed[: len(chunk)] = chunk
            branch = self._graphs.copies[size]
            self._run(self._graphs.branches.index(branch), {branch.feed: feed.transpose(0, 2, 1)})
            done += size

    def _forward(self, branch: _Forward, rows: Sequence[Row]) -> List[np.ndarray]:
        # Its fields are tokens, positions and slots, and then a source's last position and slot.
        feed = np.full((self.copies, *branch.feed.shape), -1, np.int32)
        feed[:, 0] = feed[:, 2::2, :, 0] = 0  # Even padding needs a real token and a real slot.
        batch, filled, places = feed.shape[2], [0] * self.copies, []
        for copy, index, start, tokens, source in rows:
            end = start + len(tokens)
            fields = feed[copy, :, filled[copy], : end - start]
            fields[0], fields[1], fields[2] = tokens, range(start, end), index
            if source:
                fields[3:, 0] = source
            places.append(copy * batch + filled[copy])
            filled[copy] += 1
        logits = self._run(self._graphs.branches.index(branch), {branch.feed: feed})[branch.logits]
        return [logits[place] for place in places]
