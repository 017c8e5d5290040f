"""The generation program: prompts in chunks, then a token at a time, over a key-value cache."""

import functools
import itertools
from dataclasses import replace
from typing import Callable, Dict, List, Mapping, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, TensorSpec, ops

from modelling import GPTJSelfAttentionTP, ModelConfig
from modelling.stages import Stage, StageGraph, stages_of
from podtune.device import Device

from .control import for_each, switch
from .forking import Forking
from .program import Program
from .remote import RemoteTensors
from .replicas import Replicas

#: How many sequences a branch takes, and how many tokens of each.
_Extent = Tuple[int, int]
_PREFILL_CHUNKS = (8, 32, 128)
_DECODE_BATCHES = (1, 4, 16)


class _Graphs:
    """One branch for each extent. Each takes its tokens, positions and slots from one stream."""

    def __init__(self, config: ModelConfig, slots: int, extents: Sequence[_Extent]) -> None:
        self._replicas = Replicas(config)
        # Packed weights cannot be gathered from, so a tied head gets a copy of its own.
        self._stages = stages_of(replace(config, tied_head=False))
        shape = GPTJSelfAttentionTP.cache_shape(config, slots)
        self._cache = [popxl.remote_buffer(shape, config.dtype, config.layers) for _ in range(2)]
        traced = {extent: self._trace(extent) for extent in extents}
        self.weights = RemoteTensors("weights")
        for stage, graph in zip(self._stages, traced[extents[0]]):
            self.weights.add(stage, graph.factories)

        self.mode = popxl.h2d_stream((), popxl.int32, "mode")
        self.feeds = {e: popxl.h2d_stream((3, *e), popxl.int32, "feed") for e in extents}
        self.logits = {
            batch: popxl.d2h_stream(
                (self._replicas.dp * batch, config.vocab_size), popxl.float32, "logits"
            )
            for batch in {batch for batch, _ in extents}
        }
        branches = [functools.partial(self._branch, e, traced[e]) for e in extents]
        self.forking = Forking(self._cache, config, first_mode=len(branches))
        switch(self._replicas.receive(self.mode), [*branches, *self.forking.branches])

    def _trace(self, extent: _Extent) -> List[StageGraph]:
        places = TensorSpec(extent, popxl.int32)
        cache = [TensorSpec(buffer.tensor_shape, buffer.tensor_dtype) for buffer in self._cache]
        x, traced = places, []
        for stage in self._stages:
            if stage is self._stages[-1]:
                x = TensorSpec((extent[0], x.shape[1]), x.dtype)
            stage.layer.skip_initialisation()
            traced.append(stage.create_graph(x, positions=places, segments=places, cache=cache))
            x = traced[-1].graph.graph.outputs[0].spec
        return traced

    def _branch(self, extent: _Extent, traced: Sequence[StageGraph]) -> None:
        feed = self._replicas.receive(self.feeds[extent])
        x, positions, slots = (part.reshape(extent) for part in ops.split(feed, 3))
        for stage, graph in zip(self._stages, traced):
            if stage is self._stages[-1] and extent[1] > 1:  # only the last token needs logits
                x = ops.gather(x, ops.argmax(positions, dim=1))
            layer = functools.partial(self._layer, stage, graph)
            if stage.repeat == 1:
                x, *_ = layer(popxl.constant(0), x, positions, slots)
            else:
                x, *_ = for_each(stage.repeat, layer, x, positions, slots)
        logits = ops.cast(self._replicas.gather_from_copies(x), popxl.float32)
        ops.host_store(self.logits[extent[0]], logits)

    def _layer(
        self, stage: Stage, graph: StageGraph, index: Tensor, x: Tensor, *places: Tensor
    ) -> List[Tensor]:
        buffers = self._cache if stage.takes("cache") else []
        cache = [ops.remote_load(buffer, index) for buffer in buffers]
        arguments = dict(zip(("positions", "segments"), places), **stage.scalars_of(index))
        x = graph.call(x, self.weights.gather(stage, index), cache=cache, **arguments)
        for buffer, written in zip(buffers, cache):
            ops.remote_store(buffer, index, written)
        return [x, *places]


class GenerationProgram(Program):
    """Each of its `slots` holds one sequence. They are dealt in turn to the model's copies."""

    def __init__(self, config: ModelConfig, device: Device, *, slots: int) -> None:
        replicas = Replicas(config)
        own_slots = -(-slots // replicas.dp)
        self._batches = [batch for batch in _DECODE_BATCHES if batch < own_slots] + [own_slots]
        self._extents = [(batch, 1) for batch in self._batches] + [(1, n) for n in _PREFILL_CHUNKS]
        # A number for each filled place of each slot. Equal numbers mean equal keys and values.
        self._places: List[List[int]] = [[] for _ in range(slots)]
        self._numbers = itertools.count()
        ir = device.new_ir(replicas.count)
        with ir.main_graph, popxl.in_sequence():
            self._graphs = _Graphs(config, own_slots, self._extents)
        super().__init__(config, device, device.compile(ir))

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Fill the weights, asking for one tensor at a time by its name in a checkpoint."""
        copies = {name: [variable] for name, variable in self._graphs.weights.variables.items()}
        head = stages_of(self.config)[-1]
        for name, owner in head.tied.items():
            copies[owner] += copies.pop(f"{head.names[0]}.{name}")
        self._write(read, copies)

    def prefill(self, slot: int, token_ids: Sequence[int]) -> np.ndarray:
        """Start a slot afresh with a prompt. Returns the logits of the token after it."""
        if not len(token_ids):
            raise ValueError("A prompt needs at least one token.")
        self._places[slot] = []
        while len(self._places[slot]) < len(token_ids):
            rest = token_ids[len(self._places[slot]) :]
            # The largest chunk of which at most a third is padding.
            size = max(
                n for n in _PREFILL_CHUNKS if n <= 1.5 * len(rest) or n == _PREFILL_CHUNKS[0]
            )
            logits = self._extend((1, size), {slot: rest[:size]})
        return logits[slot]

    def decode(self, tokens: Mapping[int, int]) -> Dict[int, np.ndarray]:
        """Append one token to each of some slots. Returns their next logits."""
        busiest = np.bincount([slot % self._replicas.dp for slot in tokens]).max()
        batch = next(batch for batch in self._batches if batch >= busiest)
        return self._extend((batch, 1), {slot: [token] for slot, token in tokens.items()})

    def fork(self, parents: Mapping[int, int]) -> None:
        """Make each slot go on from where its parent stands. Only what they differ in is copied.

        A parent lies on the same copy of the model as its children, and is not itself replaced.
        """
        graphs = self._graphs
        for mode, stream, rows in graphs.forking.runs(parents, self._places):
            self._run({graphs.mode: mode, stream: rows})
        for slot, parent in parents.items():
            self._places[slot] = list(self._places[parent])

    def _extend(
        self, extent: _Extent, additions: Mapping[int, Sequence[int]]
    ) -> Dict[int, np.ndarray]:
        dp, graphs = self._replicas.dp, self._graphs
        feed = np.zeros((dp, 3, *extent), np.int32)
        feed[:, 1] = -1
        taken, places = [0] * dp, {}
        for slot, added in additions.items():
            start = len(self._places[slot])
            end = start + len(added)
            if end > self.config.max_positions:
                raise ValueError(f"The model has {self.config.max_positions} positions, not {end}.")
            own_slot, copy = divmod(slot, dp)
            tokens, positions, slots = feed[copy, :, taken[copy]]
            tokens[: len(added)], positions[: len(added)] = added, range(start, end)
            slots[:] = own_slot
            self._places[slot] += itertools.islice(self._numbers, len(added))
            places[slot] = copy * extent[0] + taken[copy]
            taken[copy] += 1
        outputs = self._run({graphs.mode: self._extents.index(extent), graphs.feeds[extent]: feed})
        return {slot: outputs[graphs.logits[extent[0]]][place] for slot, place in places.items()}
