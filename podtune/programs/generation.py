"""The generation program: steps of several shapes over one paged key-value cache."""

from dataclasses import replace
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, TensorSpec, ops

from modelling import ModelConfig
from modelling.paging import PAGE_SIZE, count_pages, pool_pages
from modelling.stages import SOURCE, Stage, run_stages, stages_of
from podtune.device import Device
from podtune.programs.control import Switch, for_each, run_stage, trace
from podtune.programs.program import Program
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

#: The tokens of the steps that read prompts, and the most sequences that share such a step.
CHUNKS, SEQUENCES_IN_CHUNK = (8, 32, 128), 16
_SHORTEST_SOURCE = 16
_DECODE_BATCHES = (1, 4, 16)
_SCORED_AT_ONCE = 32  # tokens
_FEW_COPIES = 4  # pages


class Source(NamedTuple):
    """An encoder-decoder's source. Each slot has its own room for one."""

    slot: int  # counted on its copy of the model
    length: int
    tokens: Sequence[int] = ()  # Given once, when it is to be encoded.


class Row(NamedTuple):
    """Tokens to add to a sequence, from position `start` on."""

    copy: int  # The data-parallel copy of the model that has the sequence.
    pages: Sequence[int]  # Enough for the new tokens too.
    start: int
    tokens: Sequence[int]
    source: Optional[Source] = None


class _Step:
    """A branch that runs the model on some tokens, which belong to up to `sequences` sequences.

    Each of those has one token, unless the step is a `_Chunk`.
    """

    def __init__(self, graphs: "_Graphs", tokens: int, sequences: int, source: int = 0) -> None:
        """Trace the model for one shape. With room for a `source`, it first encodes that."""
        self._graphs, self.tokens, self.sequences, config = graphs, tokens, sequences, graphs.config
        table = sequences, 2 + graphs.table_width  # as `Sequences.unpack` reads it
        self._shapes = {"tokens": (tokens, 1), "positions": (tokens, 1), "sequences": table}
        if config.encoder:
            self._shapes[f"{SOURCE}sequences"] = table
        for name in ("tokens", "positions", "segments") if source else ():
            self._shapes[SOURCE + name] = 1, source
        self._sizes = [rows * columns for rows, columns in self._shapes.values()]
        self.feed = popxl.h2d_stream((sum(self._sizes),), popxl.int32, "feed")
        shape = (graphs.replicas.dp * sequences, config.vocab_size)
        self.logits = popxl.d2h_stream(shape, popxl.float32, "logits")

        *self._body, self._head = (s for s in graphs.stages if source or not s.encodes)
        inputs: Dict[str, Any] = {n: TensorSpec(s, popxl.int32) for n, s in self._shapes.items()}
        inputs["cache"] = [TensorSpec(b.tensor_shape, b.tensor_dtype) for b in graphs.cache]
        self.traced = trace(self._body, inputs)
        self._head.layer.skip_initialisation()
        last_tokens = TensorSpec((sequences, config.hidden_size), config.dtype)
        self.traced.append(self._head.create_graph(last_tokens))

    def __call__(self) -> None:
        graphs = self._graphs
        parts = ops.split(graphs.replicas.receive(self.feed), self._sizes)
        inputs = {name: t.reshape(shape) for (name, shape), t in zip(self._shapes.items(), parts)}

        def run(number: int, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
            stage: Stage = [*self._body, self._head][number]
            return run_stage(stage, self.traced[number], graphs.weights, x, arguments, graphs.cache)

        x = self._last_tokens(run_stages(self._body, inputs, run), inputs["sequences"])
        logits = graphs.replicas.gather_from_copies(run(-1, x, {}))
        ops.host_store(self.logits, ops.cast(logits, popxl.float32))

    def _last_tokens(self, x: Tensor, sequences: Tensor) -> Tensor:
        return x

    def feed_for(self, rows: Sequence[Row]) -> np.ndarray:
        """Lay out the rows of one copy of the model. Zeros are padding, in every field."""
        fields = {name: np.zeros(shape, np.int32) for name, shape in self._shapes.items()}
        end, width = 0, self._graphs.table_width
        for number, (_, pages, start, tokens, source) in enumerate(rows):
            own, length = slice(end, end + len(tokens)), start + len(tokens)
            fields["tokens"][own, 0], fields["positions"][own, 0] = tokens, range(start, length)
            fields["sequences"][number:, 0] = end = own.stop
            fields["sequences"][number, 1 : 2 + len(pages)] = length, *pages
            if source:
                table, new = fields[f"{SOURCE}sequences"], len(source.tokens)
                table[number, :2], table[number, 2:] = (new, source.length), np.arange(width)
                table[number, 2:] += source.slot * width
            if source and source.tokens:
                fields[f"{SOURCE}tokens"][0, :new] = source.tokens
                fields[f"{SOURCE}positions"][0, :new] = range(new)
                fields[f"{SOURCE}segments"][0, :new] = 1
        return np.concatenate([field.ravel() for field in fields.values()])


class _Chunk(_Step):
    """A step that reads prompts. Only each sequence's last token needs logits."""

    def _last_tokens(self, x: Tensor, sequences: Tensor) -> Tensor:
        return ops.gather(x, sequences[:, 0] - 1, zero_OOR=True)


class _Copy:
    """A branch that copies `size` pages within the self-attention cache of every layer."""

    def __init__(self, graphs: "_Graphs", size: int) -> None:
        self._graphs, self._cache = graphs, graphs.cache[:2]
        self.feed = popxl.h2d_stream((2, size), popxl.int32, "pages")

    def __call__(self) -> None:
        graphs = self._graphs
        origins, targets = (t.flatten() for t in ops.split(graphs.replicas.receive(self.feed), 2))
        *_, heads, features = self._cache[0].tensor_shape
        zeros = ops.init((targets.nelms, PAGE_SIZE * heads * features), popxl.int32)
        for_each(graphs.config.layers, self._layer, origins, targets.reshape((-1, 1)) + zeros)

    def _layer(self, index: Tensor, origins: Tensor, targets: Tensor) -> List[Tensor]:
        for buffer in self._cache:
            pages = ops.remote_load(buffer, index).reshape((-1, targets.shape[1]))
            pages = ops.scatter(pages, targets, ops.gather(pages, origins))
            ops.remote_store(buffer, index, pages.reshape(buffer.tensor_shape))
        return [origins, targets]


class _Graphs:
    def __init__(
        self, config: ModelConfig, slots: int, capacity: int, pages: int, checks: int
    ) -> None:
        self.config, self.replicas = config, Replicas(config)
        self.table_width = count_pages(capacity)
        # Packed weights cannot be gathered from, so a tied head gets a copy of its own.
        self.stages = stages_of(replace(config, tied_head=False))
        heads = config.attention_heads
        page = PAGE_SIZE, *heads.per_shard("k", self.replicas.tp), heads.size
        # Keys and values, also of cross-attention. Padding is written to a further page.
        counts = [pages] * 2 + [slots * self.table_width] * (2 if config.encoder else 0)
        self.cache = [
            popxl.remote_buffer((n + 1, *page), config.dtype, config.layers) for n in counts
        ]

        # A sequence gets logits after each of several tokens by passing each as a row of its own.
        most = max(slots, checks)
        batches = {slots, checks, *(batch for batch in _DECODE_BATCHES if batch < most)}
        if config.execution.fused and most < _SCORED_AT_ONCE:
            batches.add(_SCORED_AT_ONCE)
        self.decodes = [_Step(self, batch, batch) for batch in sorted(batches)]
        self.chunks = [] if config.encoder else [self._chunk(size, slots) for size in CHUNKS]
        sources = _source_lengths(capacity) if config.encoder else []
        self.encodes = {length: _Step(self, 1, 1, length) for length in sources}
        self.weights = RemoteTensors("weights", frozen_too=True)
        for stage, graph in zip(self.stages, [*self.encodes.values(), *self.decodes][0].traced):
            self.weights.add(stage, graph.factories)

        sizes = sorted({min(_FEW_COPIES, slots), slots}) if slots > 1 else []
        self.copies = {size: _Copy(self, size) for size in sizes}
        steps = [*self.decodes, *self.chunks, *self.encodes.values()]
        self.branches: List[Callable[[], None]] = [*steps, *self.copies.values()]
        self.switch = Switch(self.replicas, self.branches)

    def _chunk(self, tokens: int, slots: int) -> _Step:
        # With several sequences, plain attention would gather a sequence's pages for each token.
        sequences = min(tokens, slots, SEQUENCES_IN_CHUNK) if self.config.execution.fused else 1
        return _Chunk(self, tokens, sequences)


def _source_lengths(longest: int) -> List[int]:
    """Return the lengths to which a source may be padded. An encoder cannot take it in chunks."""
    lengths = [_SHORTEST_SOURCE]
    while lengths[-1] < longest:
        lengths.append(2 * lengths[-1])
    return [*lengths[:-1], longest]


class GenerationProgram(Program):
    """Extends at least `slots` sequences at a time, each of up to `capacity` tokens.

    It keeps no record of what the cache holds: the caller names the pages and positions.
    """

    def __init__(
        self,
        config: ModelConfig,
        device: Device,
        *,
        slots: int,
        capacity: int,
        beams: int = 1,
        checks: int = 1,
    ) -> None:
        """On each copy of the model, the cache has room for `beams` sequences of full length.

        `checks` is how many tokens a step may have to check, if some are guesses.
        """
        replicas = Replicas(config)
        self.copies, self.capacity = replicas.dp, capacity
        self.slots_per_copy = -(-slots // replicas.dp)
        self.pages_per_copy = pool_pages(self.slots_per_copy, capacity, beams)
        ir = device.new_ir(replicas.count)
        with ir.main_graph, popxl.in_sequence():
            self._graphs = _Graphs(
                config, self.slots_per_copy, capacity, self.pages_per_copy, checks
            )
        super().__init__(config, device, device.compile(ir), self._graphs.switch, copies_head=True)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Fill the weights, asking for one tensor at a time by its name in a checkpoint."""
        variables = self._graphs.weights.variables
        self._write(read, {name: [variable] for name, variable in variables.items()})

    def extend(self, rows: Sequence[Row]) -> List[np.ndarray]:
        """Write the rows' tokens, in as few runs as hold them. Return each row's next logits."""
        logits: Dict[int, np.ndarray] = {}
        waiting = dict(sorted(enumerate(rows), key=lambda item: len(item[1].tokens) == 1))
        for number, row in enumerate(rows):
            if row.source and row.source.tokens:
                encodes = self._graphs.encodes
                step = encodes[min(size for size in encodes if size >= row.source.length)]
                logits.update(self._run_step(step, {number: waiting.pop(number)}))
        while waiting:
            step = self._step_for(list(waiting.values()))
            logits.update(self._run_step(step, self._take(waiting, step)))
        return [logits[number] for number in range(len(rows))]

    def copy(self, moves: Sequence[Sequence[Tuple[int, int]]]) -> None:
        """Copy pages of self-attention's cache. Each copy of the model has (from, to) pairs."""
        size = min(size for size in self._graphs.copies if size >= max(map(len, moves)))
        feed = np.full((self.copies, size, 2), self.pages_per_copy)  # The padding's page.
        for own_feed, own_moves in zip(feed, moves):
            own_feed[: len(own_moves)] = np.reshape(own_moves, (-1, 2))
        branch = self._graphs.copies[size]
        self._run(self._graphs.branches.index(branch), {branch.feed: feed.transpose(0, 2, 1)})

    def _step_for(self, rows: Sequence[Row]) -> _Step:
        graphs = self._graphs
        counts = [[len(r.tokens) for r in rows if r.copy == copy] for copy in range(self.copies)]
        if all(len(row.tokens) == 1 for row in rows):
            enough = (step for step in graphs.decodes if step.tokens >= max(map(len, counts)))
            return next(enough, graphs.decodes[-1])
        for step in reversed(graphs.chunks):  # The largest of which at most a third is padding.
            if step.tokens <= 1.5 * max(sum(own[: step.sequences]) for own in counts):
                break
        return step

    def _take(self, waiting: Dict[int, Row], step: _Step) -> Dict[int, Row]:
        """Remove from `waiting`, and return, as many tokens as the step has room for."""
        taken, room = {}, [(step.tokens, step.sequences)] * self.copies
        for number, row in list(waiting.items()):
            tokens, sequences = room[row.copy]
            if tokens > 0 and sequences:
                room[row.copy] = tokens - len(row.tokens), sequences - 1
                taken[number] = row._replace(tokens=row.tokens[:tokens])
                waiting[number] = row._replace(start=row.start + tokens, tokens=row.tokens[tokens:])
                if not waiting[number].tokens:
                    del waiting[number]
        return taken

    def _run_step(self, step: _Step, rows: Mapping[int, Row]) -> Dict[int, np.ndarray]:
        by_copy = [[n for n, row in rows.items() if row.copy == c] for c in range(self.copies)]
        feed = np.stack([step.feed_for([rows[number] for number in own]) for own in by_copy])
        logits = self._run(self._graphs.branches.index(step), {step.feed: feed})[step.logits]
        return {
            number: logits[copy * step.sequences + place]
            for copy, own in enumerate(by_copy)
            for place, number in enumerate(own)
        }
