"""The sizes of a model's parameters, in elements, as its layers declare them."""

import math
from dataclasses import replace
from typing import Dict, List, Mapping, NamedTuple

from modelling import ModelConfig, checkpoint_shapes
from modelling.parallel.parameter import Parameter
from modelling.stages import stages_of


class Shard(NamedTuple):
    size: int
    is_split: bool


class StageSize(NamedTuple):
    repeat: int
    owned: List[Shard]
    used: List[Shard]  # also a tied weight, which another stage owns


class Shape:
    """Remembers its answers, since a search for what fits asks hundreds of times."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        tensors = [math.prod(shape) for shape in checkpoint_shapes(config).values()]
        self.parameters, self.largest_tensor = sum(tensors), max(tensors)
        self._stages: Dict[int, List[StageSize]] = {}

    def stages(self, tp: int) -> List[StageSize]:
        if tp not in self._stages:
            execution = replace(self.config.execution, tensor_parallel=tp)
            self._stages[tp] = [
                StageSize(s.repeat, _shards(s.parameters()), _shards(s.layer.parameters()))
                for s in stages_of(replace(self.config, execution=execution))
            ]
        return self._stages[tp]


def _shards(parameters: Mapping[str, Parameter]) -> List[Shard]:
    return [Shard(math.prod(p.shard_shape), p.split is not None) for p in parameters.values()]
