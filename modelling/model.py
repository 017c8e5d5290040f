"""The whole model as one module."""

from typing import Dict, Optional, Tuple

import popxl
from popxl import Tensor
from popxl_addons import NamedTensors

from .config import ModelConfig
from .layers.branches import split_seed
from .layers.embeddings import default_positions
from .layers.layer import Layer
from .parallel.parameter import Parameter
from .stages import stages_of


class GPTJModelTP(Layer):
    """From token ids to the final hidden states, (tokens, hidden). All blocks share one graph."""

    scope = "model"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._stages = stages_of(config)[:-1]

    def parameters(self) -> Dict[str, Parameter]:
        return {
            f"{prefix}.{name}": parameter
            for stage in self._stages
            for prefix in stage.names
            for name, parameter in stage.parameters().items()
        }

    def skip_initialisation(self) -> None:
        for stage in self._stages:
            stage.layer.skip_initialisation()

    def build(
        self,
        ids: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
    ) -> Tensor:
        """`ids` is (batch, length) or (length,). Without positions, each row is one sequence."""
        return self._through_stages(ids, positions, seed, segments=segments)

    def _through_stages(
        self,
        ids: Tensor,
        positions: Optional[Tensor],
        seed: Optional[Tensor],
        **others: Optional[Tensor],
    ) -> Tensor:
        if positions is None and others["segments"] is not None:
            raise ValueError("Segments need positions, which start again in each of them.")
        others["positions"] = (
            default_positions(self.config, ids) if positions is None else positions
        )
        x, earlier = ids, {}
        for stage in self._stages:
            traced = stage.create_graph(x, seed=seed, **others)
            for index, prefix in enumerate(stage.names):
                own = self.add_variable_inputs(prefix, traced.factories, overwrite=True).to_dict()
                earlier.update({f"{prefix}.{name}": tensor for name, tensor in own.items()})
                own.update({name: earlier[owner] for name, owner in stage.tied.items()})
                own_seed, seed = split_seed(seed, 2)
                scalars = stage.scalars_of(popxl.constant(index))
                x = traced.call(x, NamedTensors.from_dict(own), seed=own_seed, **scalars, **others)
        return x


class GPTJLMHeadModelTP(GPTJModelTP):
    """The model with its head. A tied head has no variable of its own."""

    scope = ""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._stages = stages_of(config)

    def build(
        self,
        ids: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        labels: Optional[Tensor] = None,
    ) -> Tensor:
        """The logits, (tokens, vocabulary), or with `labels` each token's loss.

        A label is the token to predict at its place, or negative for none.
        """
        return self._through_stages(ids, positions, seed, segments=segments, labels=labels)


def checkpoint_shapes(config: ModelConfig) -> Dict[str, Tuple[int, ...]]:
    """Every tensor that a checkpoint of this model must hold, by its name there."""
    shapes: Dict[str, Tuple[int, ...]] = {}
    for name, parameter in GPTJLMHeadModelTP(config).parameters().items():
        shapes.update(config.family.stored(name).shapes(parameter.shape))
    return shapes
