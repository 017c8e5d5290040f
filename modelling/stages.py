"""A model as a list of stages. The whole-model modules and every program are built from it."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Sequence, Type

import numpy as np
import popxl
from popxl import Tensor
from popxl_addons import GraphWithNamedArgs, NamedTensors, NamedVariableFactories

from .config import ModelConfig
from .layers.embeddings import GPTJEmbeddingsTP
from .layers.head import Head
from .layers.layer import Layer
from .layers.norm import Norm, NormWithDropout
from .lora import ADAPTER
from .parallel.parameter import Parameter
from .transformer import GPTJDecoderBlockTP

#: A model's inputs for each token. An encoder's have the same names, prefixed with `SOURCE`.
TOKEN_FIELDS = ("tokens", "positions", "segments")
SOURCE = "source_"


class StageGraph(NamedTuple):
    """A traced stage. Its first input is the previous stage's output, or token ids."""

    factories: NamedVariableFactories
    graph: GraphWithNamedArgs
    inputs: Dict[str, List[Tensor]]  # the graph's other inputs, by argument, without the variables

    def call(self, x: Tensor, variables: NamedTensors, **arguments: Any) -> Tensor:
        """Call the graph, ignoring any arguments that the stage does not take."""
        given = {
            inner: outer
            for name, tensors in self.inputs.items()
            for inner, outer in zip(tensors, _as_list(arguments[name]))
        }
        site = self.graph.bind(variables).call_with_info(x, args=given)
        for inner in self.inputs.get("cache", ()):  # in case the SDK passes a list by value
            site.set_parent_input_modified(given[inner])
        return site.outputs[0]


@dataclass(frozen=True)
class Stage:
    """One layer's graph, run once for each of `names` with the weights of that name."""

    layer: Layer
    names: Sequence[str]
    #: Arguments of the layer that differ by repeat, with one value for each.
    scalars: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Parameters that are not each repeat's own, and their names in the whole model.
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Those of `tied` that the stage's own first repeat owns, and all its repeats use.
    shared: Sequence[str] = ()

    @property
    def repeat(self) -> int:
        return len(self.names)

    @property
    def embeds(self) -> bool:
        """Whether its input is token ids, not the previous stage's output."""
        return isinstance(self.layer, GPTJEmbeddingsTP)

    @property
    def encodes(self) -> bool:
        """Whether it belongs to the encoder."""
        return not self.layer.config.causal

    def parameters(self) -> Dict[str, Parameter]:
        """Return the parameters that each repeat owns: all but the tied ones."""
        return {k: v for k, v in self.layer.parameters().items() if k not in self.tied}

    def owners(self) -> List["Stage"]:
        """Return stages whose `parameters` are all that this one owns: it, and its first repeat."""
        others = {name: f"{self.names[0]}.{name}" for name in self.parameters()}
        return [self, Stage(self.layer, self.names[:1], tied=others)] if self.shared else [self]

    def trains(self, parameter: str) -> bool:
        return self.layer.config.trains(f"{self.names[0]}.{parameter}")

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
        borrowed = self.tied.keys() - self.shared
        owned = {name: f for name, f in factories.to_dict().items() if name not in borrowed}
        return StageGraph(NamedVariableFactories.from_dict(owned), graph, inputs)

    def _arguments(self) -> List[str]:
        return list(inspect.signature(self.layer.build).parameters)[1:]


def stages_of(config: ModelConfig, head: Type[Head] = Head) -> List[Stage]:
    """Return the model's stages in order: any encoder's, the decoder's, and the head."""
    encoder = _stack_stages(config.of_encoder(), "encoder.") if config.encoder else []
    (embeddings, *decoder), last = _stack_stages(config, ""), Stage(head(config), ["head"])
    last = last if config.rounds_head else _with_ties(last, "weight")
    return [*encoder, _with_ties(embeddings, "word.weight"), *decoder, last]


def run_stages(
    stages: Sequence[Stage],
    inputs: Mapping[str, Any],
    apply: Callable[[int, Any, Dict[str, Any]], Any],
) -> Any:
    """Pass the inputs through the stages. `apply(number, x, arguments)` runs one of them.

    `inputs` has the token fields, and whatever else a decoder's stages may take. They may be
    tensors or placeholders for them, such as specs.
    """
    source = {name: inputs.get(SOURCE + name) for name in TOKEN_FIELDS}
    x = memory = None
    for number, stage in enumerate(stages):
        own = source if stage.encodes else inputs
        if stage.embeds:
            memory, x = x, own["tokens"]
        x = apply(number, x, {**own, "memory": memory})
    return x


def _stack_stages(config: ModelConfig, prefix: str) -> List[Stage]:
    layers = range(config.layers)
    scalars = {
        "window": np.array([config.window(n) for n in layers], np.int32),
        "scale": np.array([config.score_scale(n) for n in layers], np.float32),
    }
    if config.local_blocks:
        scalars["is_local"] = np.array([n in config.local_blocks for n in layers], np.float32)
    blocks = [f"{prefix}blocks.{n}" for n in layers]
    shared = ["attention.distance_bias"] if config.distance_buckets else []
    tied = {name: f"{blocks[0]}.{name}" for name in shared}
    norm = NormWithDropout if config.final_dropout else Norm
    return [
        Stage(GPTJEmbeddingsTP(config), [f"{prefix}embeddings"]),
        Stage(GPTJDecoderBlockTP(config), blocks, scalars, tied, shared),
        *([Stage(norm(config), [f"{prefix}norm"])] if config.final_norm else []),
    ]


def _with_ties(stage: Stage, weight: str) -> Stage:
    """Tie a stage's table, and any of its rows that LoRA trains, to those of an earlier stage."""
    table, rows = f"{stage.names[0]}.{weight}", f"{ADAPTER}.weight"
    owner = stage.layer.config.tables[table]
    if owner == table:
        return stage
    tied = {weight: owner, rows: owner.replace("word.weight", rows)}
    return replace(stage, tied={n: tied[n] for n in stage.layer.parameters() if n in tied})


def _as_list(argument: Any) -> List[Any]:
    return list(argument) if isinstance(argument, (list, tuple)) else [argument]
