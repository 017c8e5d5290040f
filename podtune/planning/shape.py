"""The sizes of a model's parameters, in elements, as its layers declare them."""

import math
from dataclasses import replace
from typing import Dict, List, Mapping, NamedTuple

from modelling import GPTJDecoderBlockTP, ModelConfig, checkpoint_shapes, trained_shapes
from modelling.parallel.parameter import Parameter
from modelling.stages import Stage, stages_of


class Shard(NamedTuple):
    size: int
    is_split: bool
    is_trained: bool


class StageSize(NamedTuple):
    config: ModelConfig  # An encoder's stages have their own.
    is_block: bool
    repeat: int
    owned: List[Shard]
    used: List[Shard]  # also a tied weight, which another stage owns


class Shape:
    """Remembers its answers, since a search for what fits asks hundreds of times."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        tensors = [math.prod(shape) for shape in checkpoint_shapes(config).values()]
        self.parameters, self.largest_tensor = sum(tensors), max(tensors)
        self.trained = sum(map(math.prod, trained_shapes(config).values()))
        self.most_shards = min(config.heads, (config.encoder or config).heads)
        self._stages: Dict[int, List[StageSize]] = {}

    def stages(self, tp: int) -> List[StageSize]:
        if tp not in self._stages:
            execution = replace(self.config.execution, tensor_parallel=tp)
            self._stages[tp] = list(
                map(_size, stages_of(replace(self.config, execution=execution)))
            )
        return self._stages[tp]


def _size(stage: Stage) -> StageSize:
    def shards(parameters: Mapping[str, Parameter]) -> List[Shard]:
        return [
            Shard(math.prod(each.shard_shape), each.split is not None, stage.trains(name))
            for name, each in parameters.items()
        ]

    layer, is_block = stage.layer, isinstance(stage.layer, GPTJDecoderBlockTP)
    owned, used = shards(stage.parameters()), shards(layer.parameters())
    return StageSize(layer.config, is_block, stage.repeat, owned, used)
