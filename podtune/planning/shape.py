"""The sizes of a model's parameters, in elements, as its layers declare them."""

import math
from dataclasses import replace
from itertools import starmap
from typing import Dict, List, NamedTuple, Tuple

from modelling import GPTJDecoderBlockTP, ModelConfig, checkpoint_shapes, trained_shapes
from modelling.layers.quantized import Part
from modelling.parallel.parameter import Parameter
from modelling.quantization import CODES, GROUP
from modelling.stages import Stage, stages_of


class Shard(NamedTuple):
    size: int
    is_split: bool
    is_trained: bool
    item: int  # The bytes of an element, or 0 for those of the precision.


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
        self._stages: Dict[Tuple[int, int], List[StageSize]] = {}

    def stages(self, tp: int, weight_bits: int = 0) -> List[StageSize]:
        if (tp, weight_bits) not in self._stages:
            execution = replace(self.config.execution, tensor_parallel=tp)
            config = replace(self.config, execution=execution, weight_bits=weight_bits)
            self._stages[tp, weight_bits] = list(map(_size, stages_of(config)))
        return self._stages[tp, weight_bits]


def _size(stage: Stage) -> StageSize:
    def shard(name: str, parameter: Parameter) -> Shard:
        size, item = math.prod(parameter.shard_shape), 0
        if isinstance(parameter, Part):
            is_code = name.rpartition(".")[2] == CODES
            item = 1 if is_code and parameter.shape[-1] == GROUP else 2 if parameter.split else 4
        return Shard(size, parameter.split is not None, stage.trains(name), item)

    layer, is_block = stage.layer, isinstance(stage.layer, GPTJDecoderBlockTP)
    owned, used = (list(starmap(shard, of.parameters().items())) for of in (stage, layer))
    return StageSize(layer.config, is_block, stage.repeat, owned, used)
