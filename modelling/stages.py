"""A model as a list of stages, from which the whole model, training and generation derive."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Dict, List, Mapping, NamedTuple, Sequence

import numpy as np
import popxl
from popxl import Tensor
from popxl_addons import GraphWithNamedArgs, NamedTensors, NamedVariableFactories

from .config import ModelConfig
from .layers.attention import score_scale, window_size
from .layers.block import GPTJDecoderBlockTP
from .layers.embeddings import GPTJEmbeddingsTP
from .layers.head import Head
from .layers.layer import Layer
from .layers.norm import Norm
from .parallel.parameter import Parameter


class StageGraph(NamedTuple):
    """The first input of `graph` is what the stage before carries on, and so is its output."""

    factories: NamedVariableFactories
    graph: GraphWithNamedArgs
    inputs: Dict[str, List[Tensor]]  # the others that are not variables, by argument

    def call(self, x: Tensor, variables: NamedTensors, **arguments: Any) -> Tensor:
        """Arguments that the stage does not take are passed over."""
        given = {
            inner: outer
            for name, tensors in self.inputs.items()
            for inner, outer in zip(tensors, _as_list(arguments[name]))
        }
        return self.graph.bind(variables).call(x, args=given)[0]


@dataclass(frozen=True)
class Stage:
    """One layer's graph, run once for each of `names` with the weights of that name."""

    layer: Layer
    names: Sequence[str]
    #: Arguments of the layer that differ by repeat, with one value for each.
    scalars: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Parameters that an earlier stage owns, and their names in the whole model.
    tied: Mapping[str, str] = field(default_factory=dict)

    @property
    def repeat(self) -> int:
        return len(self.names)

    def parameters(self) -> Dict[str, Parameter]:
        """Those that each repeat owns."""
        return {k: v for k, v in self.layer.parameters().items() if k not in self.tied}

    def takes(self, argument: str) -> bool:
        return argument in self._arguments()

    def scalars_of(self, index: Tensor) -> Dict[str, Tensor]:
        return {name: popxl.constant(values)[index] for name, values in self.scalars.items()}

    def create_graph(self, x: Any, **offered: Any) -> StageGraph:
        """Trace the layer on `x` and its scalars, and on whichever of `offered` it takes."""
        for name, values in self.scalars.items():
            offered[name] = popxl.TensorSpec((), popxl.dtype.as_dtype(values))
        taken = {n: offered[n] for n in self._arguments() if offered.get(n) is not None}
        factories, graph = self.layer.create_graph(x, **taken)
        rest = iter(graph.graph.inputs[1:])
        inputs = {name: [next(rest) for _ in _as_list(given)] for name, given in taken.items()}
        owned = {name: factories[name] for name in self.parameters()}
        return StageGraph(NamedVariableFactories.from_dict(owned), graph, inputs)

    def _arguments(self) -> List[str]:
        return list(inspect.signature(self.layer.build).parameters)[1:]


def stages_of(config: ModelConfig) -> List[Stage]:
    scalars = {
        "window": np.array([window_size(config, n) for n in range(config.layers)], np.int32),
        "scale": np.array([score_scale(config, n) for n in range(config.layers)], np.float32),
    }
    tied = {"weight": "embeddings.word.weight"} if config.tied_head else {}
    return [
        Stage(GPTJEmbeddingsTP(config), ["embeddings"]),
        Stage(GPTJDecoderBlockTP(config), [f"blocks.{n}" for n in range(config.layers)], scalars),
        Stage(Norm(config), ["norm"]),
        Stage(Head(config), ["head"], tied=tied),
    ]


def _as_list(argument: Any) -> List[Any]:
    return list(argument) if isinstance(argument, (list, tuple)) else [argument]
