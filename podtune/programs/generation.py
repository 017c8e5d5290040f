"""The generation program: a prompt, then a token at a time, over a key-value cache."""

import itertools
from dataclasses import replace
from typing import Any, Callable, Dict, List, Mapping, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, TensorSpec, ops

from modelling import GPTJSelfAttentionTP, ModelConfig
from modelling.stages import SOURCE, TOKEN_FIELDS, Stage, run_stages, stages_of
from podtune.device import Device
from podtune.programs.control import Switch, run_stage, trace
from podtune.programs.forking import Forking
from podtune.programs.program import Program
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

_PREFILL_CHUNKS = (8, 32, 128)
_SHORTEST_SOURCE = 16
_DECODE_BATCHES = (1, 4, 16)


class _Branch:
    """Takes some sequences, with as many tokens of each. A sequence's segment is its slot."""

    def __init__(self, graphs: "_Graphs", batch: int, length: int, encodes: bool = False) -> None:
        """If it `encodes`, the tokens are a source, and the decoder is given its first token."""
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
        if x.shape[0] > extent[0]:  # only the last token needs logits
            x = ops.gather(x, ops.argmax(inputs["positions"], dim=1))
        logits = graphs.replicas.gather_from_copies(run(-1, x, {}))
        ops.host_store(self.logits, ops.cast(logits, popxl.float32))


class _Graphs:
    def __init__(self, config: ModelConfig, slots: int) -> None:
        self.config, self.replicas = config, Replicas(config)
        # Packed weights cannot be gathered from, so a tied head gets a copy of its own.
        self.stages = stages_of(replace(config, tied_head=False))
        shape = GPTJSelfAttentionTP.cache_shape(config, slots)
        count = 4 if config.encoder else 2  # keys and values, also of cross-attention
        self.cache = [popxl.remote_buffer(shape, config.dtype, config.layers) for _ in range(count)]

        encodes = config.encoder is not None
        lengths = _source_lengths(config.max_positions) if encodes else _PREFILL_CHUNKS
        batches = [batch for batch in _DECODE_BATCHES if batch < slots] + [slots]
        self.prefills = {length: _Branch(self, 1, length, encodes) for length in lengths}
        self.decodes = {batch: _Branch(self, batch, 1) for batch in batches}
        self.weights = RemoteTensors("weights", frozen_too=True)
        for stage, graph in zip(self.stages, self.prefills[lengths[0]].traced):
            self.weights.add(stage, graph.factories)

        self.branches = [*self.decodes.values(), *self.prefills.values()]
        self.forking = Forking(self.cache[:2], config, first_mode=len(self.branches))
        self.switch = Switch(self.replicas, [*self.branches, *self.forking.branches])


def _source_lengths(longest: int) -> List[int]:
    """An encoder takes its source whole, padded to the next of these."""
    lengths = [_SHORTEST_SOURCE]
    while lengths[-1] < longest:
        lengths.append(2 * lengths[-1])
    return [*lengths[:-1], longest]


class GenerationProgram(Program):
    """Each of its `slots` holds one sequence. They are dealt in turn to the model's copies."""

    def __init__(self, config: ModelConfig, device: Device, *, slots: int) -> None:
        replicas = Replicas(config)
        # A number for each filled place of each slot. Equal numbers mean equal keys and values.
        self._places: List[List[int]] = [[] for _ in range(slots)]
        self._numbers = itertools.count()
        # For each slot of an encoder-decoder, its source's last position, and the slot that has it.
        self._sources: Dict[int, Tuple[int, int]] = {}
        ir = device.new_ir(replicas.count)
        with ir.main_graph, popxl.in_sequence():
            self._graphs = _Graphs(config, -(-slots // replicas.dp))
        super().__init__(config, device, device.compile(ir), self._graphs.switch, copies_head=True)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        variables = self._graphs.weights.variables
        self._write(read, {name: [variable] for name, variable in variables.items()})

    def prefill(self, slot: int, token_ids: Sequence[int]) -> np.ndarray:
        """Start a slot afresh with a prompt. Returns the logits of the token after it.

        An encoder-decoder takes the prompt as its source, and gives the logits after its start.
        """
        if not len(token_ids):
            raise ValueError("A prompt needs at least one token.")
        self._places[slot] = []
        if self.config.encoder:
            return self._encode(slot, token_ids)
        while len(self._places[slot]) < len(token_ids):
            rest = token_ids[len(self._places[slot]) :]
            # The largest chunk of which at most a third is padding.
            size = max(
                n for n in _PREFILL_CHUNKS if n <= 1.5 * len(rest) or n == _PREFILL_CHUNKS[0]
            )
            branch = self._graphs.decodes[1] if len(rest) == 1 else self._graphs.prefills[size]
            logits = self._extend(branch, {slot: rest[:size]})
        return logits[slot]

    def decode(self, tokens: Mapping[int, int]) -> Dict[int, np.ndarray]:
        """Append one token to each of some slots. Returns their next logits."""
        busiest = np.bincount([slot % self._replicas.dp for slot in tokens]).max()
        branch = next(branch for size, branch in self._graphs.decodes.items() if size >= busiest)
        return self._extend(branch, {slot: [token] for slot, token in tokens.items()})

    def fork(self, parents: Mapping[int, int]) -> None:
        """Make each slot go on from where its parent stands. Only what they differ in is copied.

        A parent lies on the same copy of the model as its children, and is not itself replaced.
        A source is shared, so the slot that took it must not be started afresh meanwhile.
        """
        for mode, stream, rows in self._graphs.forking.runs(parents, self._places):
            self._run(mode, {stream: rows})
        for slot, parent in parents.items():
            self._places[slot] = list(self._places[parent])
            if parent in self._sources:
                self._sources[slot] = self._sources[parent]

    def _encode(self, slot: int, source: Sequence[int]) -> np.ndarray:
        branches = self._graphs.prefills
        size = next((size for size in branches if size >= len(source)), max(branches))
        self._sources.pop(slot, None)
        logits = self._extend(branches[size], {slot: source})
        self._sources[slot] = (len(source) - 1, slot // self._replicas.dp)
        del self._places[slot][1:]  # The decoder has had only its start.
        return logits[slot]

    def _extend(
        self, branch: _Branch, additions: Mapping[int, Sequence[int]]
    ) -> Dict[int, np.ndarray]:
        dp, graphs, batch = self._replicas.dp, self._graphs, branch.feed.shape[1]
        feed = np.full((dp, *branch.feed.shape), -1, np.int32)
        feed[:, 0] = feed[:, 2::2, :, 0] = 0  # Even padding needs a real token and a real slot.
        taken, rows = [0] * dp, {}
        for slot, added in additions.items():
            start = len(self._places[slot])
            end = start + len(added)
            if end > self.config.max_positions:
                raise ValueError(f"The model has {self.config.max_positions} positions, not {end}.")
            own_slot, copy = divmod(slot, dp)
            fields = feed[copy, :, taken[copy], : len(added)]
            fields[0], fields[1], fields[2] = added, range(start, end), own_slot
            if slot in self._sources:
                fields[3:, 0] = self._sources[slot]
            self._places[slot] += itertools.islice(self._numbers, len(added))
            rows[slot] = copy * batch + taken[copy]
            taken[copy] += 1
        outputs = self._run(graphs.branches.index(branch), {branch.feed: feed})
        return {slot: outputs[branch.logits][row] for slot, row in rows.items()}
