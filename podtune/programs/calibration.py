"""Find the moments of the inputs of each block's linears, with one block in memory at a time."""

from dataclasses import replace
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Mapping, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, ops

from modelling import ModelConfig
from modelling.layers.projection import Projection
from modelling.parallel.transfer import modules_of
from modelling.stages import SOURCE, TOKEN_FIELDS, Stage, stages_of
from modelling.tensors import read_parameters
from podtune.data.batches import Batch
from podtune.device import Device

_Inputs = Dict[str, np.ndarray]


def input_moments(
    config: ModelConfig,
    device: Device,
    read: Callable[[str], torch.Tensor],
    batches: Sequence[Batch],
) -> Iterator[Tuple[str, torch.Tensor]]:
    """Yield each linear's path, and the sum of `x.T @ x` over the batches' real tokens.

    The config has a tp of 1, and weights that are not quantised.
    """
    rows: List[_Inputs] = [{} for _ in batches]
    for stage in stages_of(config)[:-1]:
        if stage.embeds:
            rows = [_start(stage, batch, row) for batch, row in zip(batches, rows)]
        with _Probe(stage, device, rows[0]) as probe:
            for index, prefix in enumerate(stage.names):
                probe.load(config, read, prefix)
                scalars = {name: values[index] for name, values in stage.scalars.items()}
                moments: Dict[str, torch.Tensor] = {}
                for row in rows:
                    row["x"], seen = probe.run({**row, **scalars})
                    for path, x in seen.items():
                        if path not in moments:
                            moments[path] = x.new_zeros(x.shape[1], x.shape[1])
                        moments[path].addmm_(x.T, x)
                for path in list(moments):
                    yield f"{prefix}.{path}", moments.pop(path)


def _start(embeddings: Stage, batch: Batch, earlier: _Inputs) -> _Inputs:
    """Return a stack's inputs. A decoder's include what any encoder has made of the source."""
    row = {name: getattr(batch, SOURCE * embeddings.encodes + name) for name in TOKEN_FIELDS}
    if earlier:
        row.update({SOURCE + name: earlier[name] for name in TOKEN_FIELDS}, memory=earlier["x"])
    return {**row, "x": row["tokens"]}


class _Probe:
    """A session that runs one repeat of a stage, and streams out what its linears are given."""

    def __init__(self, stage: Stage, device: Device, example: _Inputs) -> None:
        self._stage, self._device = stage, device
        self._seen: Dict[str, Any] = {}
        for prefix, module in modules_of(stage.layer):
            if isinstance(module, Projection):
                module.observer = self._observer(prefix[:-1])
        stage.layer.skip_initialisation()
        given = {**example, **{name: values[0] for name, values in stage.scalars.items()}}
        ir = device.new_ir(1)
        with ir.main_graph, popxl.in_sequence():
            self._feeds = {
                name: popxl.h2d_stream(array.shape, popxl.dtype.as_dtype(array), name)
                for name, array in given.items()
                if name == "x" or stage.takes(name)
            }
            inputs = {name: ops.host_load(stream) for name, stream in self._feeds.items()}
            x = inputs.pop("x")
            traced = replace(stage, tied={}).create_graph(x, **inputs)
            variables = traced.factories.init()
            self._result = _stored(traced.call(x, variables, **inputs))
        self._variables: Mapping[str, Any] = variables.to_dict()
        self._session = device.compile(ir)

    def __enter__(self) -> "_Probe":
        self._session.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._session.__exit__(*exception)

    def load(self, config: ModelConfig, read: Callable[[str], torch.Tensor], prefix: str) -> None:
        for name, parameter in self._stage.layer.parameters().items():
            owner = self._stage.tied.get(name, f"{prefix}.{name}")
            ((_, whole),) = read_parameters(config, {owner: parameter}, read)
            self._device.write(
                self._session, [(self._variables[name], partial(parameter.shard, whole))]
            )

    def run(self, inputs: _Inputs) -> Tuple[np.ndarray, Dict[str, torch.Tensor]]:
        """Return the result, and each linear's inputs without the padding."""
        outputs = self._session.run(
            {s: np.asarray(inputs[name]) for name, s in self._feeds.items()}
        )
        seen = {}
        for path, stream in self._seen.items():
            segments = inputs[SOURCE * path.endswith("key_value") + "segments"]
            seen[path] = torch.from_numpy(outputs[stream][segments.ravel() > 0])
        return outputs[self._result], seen

    def _observer(self, path: str) -> Callable[[Tensor], None]:
        return lambda x: self._seen.update({path: _stored(x)})


def _stored(t: Tensor) -> Any:
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream
