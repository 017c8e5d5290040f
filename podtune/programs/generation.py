"""The generation program: prompts in chunks, then a token at a time, over a key-value cache."""

import functools
from dataclasses import replace
from typing import Dict, List, Mapping, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, TensorSpec, ops

from modelling import GPTJSelfAttentionTP, ModelConfig
from modelling.parallel.group import Group
from modelling.stages import Stage, StageGraph, stages_of
from podtune.device import Device

from .control import agreed, for_each, switch
from .program import Program
from .remote import RemoteTensors

#: How many sequences a branch takes, and how many tokens of each.
_Extent = Tuple[int, int]
_PREFILL_CHUNKS = (8, 32, 128)
_DECODE_BATCHES = (1, 4, 16)


class _Graphs:
    """One branch for each extent. Each takes its tokens, positions and slots from one stream."""

    def __init__(self, config: ModelConfig, slots: int, extents: Sequence[_Extent]) -> None:
        self._config, self._group = config, Group(config.execution.tensor_parallel)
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
            batch: popxl.d2h_stream((batch, config.vocab_size), popxl.float32, "logits")
            for batch in {batch for batch, _ in extents}
        }
        branches = [functools.partial(self._branch, e, traced[e]) for e in extents]
        switch(agreed(ops.host_load(self.mode), self._group), branches)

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
        feed = agreed(ops.host_load(self.feeds[extent]), self._group)
        x, positions, slots = (part.reshape(extent) for part in ops.split(feed, 3))
        for stage, graph in zip(self._stages, traced):
            if stage is self._stages[-1] and extent[1] > 1:  # only the last token needs logits
                x = ops.gather(x, ops.argmax(positions, dim=1))
            layer = functools.partial(self._layer, stage, graph)
            if stage.repeat == 1:
                x, *_ = layer(popxl.constant(0), x, positions, slots)
            else:
                x, *_ = for_each(stage.repeat, layer, x, positions, slots)
        ops.host_store(self.logits[extent[0]], ops.cast(x, popxl.float32))

    def _layer(
        self, stage: Stage, graph: StageGraph, index: Tensor, x: Tensor, *places: Tensor
    ) -> List[Tensor]:
        buffers = self._cache if stage.takes("cache") else []
        cache = [ops.remote_load(buffer, index) for buffer in buffers]
        arguments = dict(zip(("positions", "segments"), places), **stage.scalars_of(index))
        x = graph.call(x, self.weights.load(stage, index), cache=cache, **arguments)
        for buffer, written in zip(buffers, cache):
            ops.remote_store(buffer, index, written)
        return [x, *places]


class GenerationProgram(Program):
    """Each of its `slots` holds one sequence, of up to the model's number of positions."""

    def __init__(self, config: ModelConfig, device: Device, *, slots: int) -> None:
        self._batches = [batch for batch in _DECODE_BATCHES if batch < slots] + [slots]
        self._extents = [(batch, 1) for batch in self._batches] + [(1, n) for n in _PREFILL_CHUNKS]
        self._lengths = [0] * slots
        ir = device.new_ir(config.execution.tensor_parallel)
        with ir.main_graph, popxl.in_sequence():
            self._graphs = _Graphs(config, slots, self._extents)
        variables = self._graphs.weights.variables
        copies = {name: [variable] for name, variable in variables.items()}
        head = stages_of(config)[-1]
        for name, owner in head.tied.items():
            copies[owner] += copies.pop(f"{head.names[0]}.{name}")
        super().__init__(config, device, ir, copies)

    def prefill(self, slot: int, token_ids: Sequence[int]) -> np.ndarray:
        """Start a slot afresh with a prompt. Returns the logits of the token after it."""
        if not len(token_ids):
            raise ValueError("A prompt needs at least one token.")
        self._lengths[slot] = 0
        while self._lengths[slot] < len(token_ids):
            rest = token_ids[self._lengths[slot] :]
            # The largest chunk of which at most a third is padding.
            size = max(
                n for n in _PREFILL_CHUNKS if n <= 1.5 * len(rest) or n == _PREFILL_CHUNKS[0]
            )
            logits = self._extend((1, size), {slot: rest[:size]})
        return logits[0]

    def decode(self, tokens: Mapping[int, int]) -> Dict[int, np.ndarray]:
        """Append one token to each of some slots. Returns their next logits."""
        batch = next(batch for batch in self._batches if batch >= len(tokens))
        logits = self._extend((batch, 1), {slot: [token] for slot, token in tokens.items()})
        return dict(zip(tokens, logits))

    def _extend(self, extent: _Extent, additions: Mapping[int, Sequence[int]]) -> np.ndarray:
        feed = np.zeros((3, *extent), np.int32)
        tokens, positions, slots = feed
        positions[:] = -1
        for row, (slot, added) in enumerate(additions.items()):
            start, end = self._lengths[slot], self._lengths[slot] + len(added)
            if end > self.config.max_positions:
                raise ValueError(f"The model has {self.config.max_positions} positions, not {end}.")
            tokens[row, : len(added)], positions[row, : len(added)] = added, range(start, end)
            slots[row], self._lengths[slot] = slot, end
        graphs = self._graphs
        outputs = self._run({graphs.mode: self._extents.index(extent), graphs.feeds[extent]: feed})
        return outputs[graphs.logits[extent[0]]]
