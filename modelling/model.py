"""The whole model as one module."""

from typing import Any, Dict, Optional, Sequence

import popxl
from popxl import Tensor
from popxl_addons import NamedTensors, NamedVariableFactories

from .config import ModelConfig
from .layers.embeddings import default_positions
from .layers.layer import (
    Layer,
    check_both_segments,
    check_segments_have_positions,
    resolve_segments,
    split_seed,
)
from .parallel.parameter import Parameter
from .stages import SOURCE, run_stages, stages_of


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
            for owner in stage.owners()
            for prefix in owner.names
            for name, parameter in owner.parameters().items()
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
        return self._run_stages(self._token_fields(ids, positions, segments), seed)

    def _token_fields(
        self, ids: Tensor, positions: Optional[Tensor], segments: Optional[Tensor], prefix: str = ""
    ) -> Dict[str, Any]:
        check_segments_have_positions(positions, segments)
        positions = default_positions(self.config, ids) if positions is None else positions
        return {
            f"{prefix}tokens": ids,
            f"{prefix}positions": positions,
            f"{prefix}segments": resolve_segments(ids.nelms, positions, segments, prefix),
        }

    def _run_stages(self, inputs: Dict[str, Any], seed: Optional[Tensor]) -> Tensor:
        if self.config.encoder and f"{SOURCE}tokens" not in inputs:
            raise ValueError("This model has an encoder. Build it with EncoderDecoderModelTP.")
        earlier: Dict[str, Tensor] = {}

        def apply(number: int, x: Tensor, arguments: Dict[str, Any]) -> Tensor:
            nonlocal seed
            stage = self._stages[number]
            traced = stage.create_graph(x, seed=seed, **arguments)
            for index, prefix in enumerate(stage.names):
                own = self._add_variables(prefix, traced.factories, stage.shared if index else ())
                earlier.update({f"{prefix}.{name}": tensor for name, tensor in own.items()})
                own.update({name: earlier[owner] for name, owner in stage.tied.items()})
                own_seed, seed = split_seed(seed, 2)
                scalars = stage.scalars_of(popxl.constant(index))
                variables = NamedTensors.from_dict(own)
                x = traced.call(x, variables, seed=own_seed, **scalars, **arguments)
            return x

        y, tokens = run_stages(self._stages, inputs, apply), inputs["tokens"].nelms
        return y[:tokens] if y.shape[0] > tokens else y  # Shares of the tokens may be padded.

    def _add_variables(self, prefix: str, factories: Any, but: Sequence[str]) -> Dict[str, Tensor]:
        own = {name: f for name, f in factories.to_dict().items() if name not in but}
        if not own:  # all of the stage's parameters are tied
            return {}
        tree = NamedVariableFactories.from_dict(own)
        return self.add_variable_inputs(prefix, tree, overwrite=True).to_dict()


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
        """Return the logits, (tokens, vocabulary), or with `labels` each token's loss.

        A label is the token to predict at its position, or negative for none.
        """
        _check_labels(ids, labels)
        inputs = {**self._token_fields(ids, positions, segments), "labels": labels}
        return self._run_stages(inputs, seed)


class EncoderDecoderModelTP(GPTJLMHeadModelTP):
    """An encoder, a decoder that attends to its output, and the head."""

    def build(  # type: ignore[override]
        self,
        ids: Tensor,
        source_ids: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        source_positions: Optional[Tensor] = None,
        source_segments: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        labels: Optional[Tensor] = None,
    ) -> Tensor:
        """`ids` are the decoder's. Each attends to the source with its row and segment."""
        if not self.config.encoder:
            raise ValueError(f"A {self.config.family.name} has no encoder. Use GPTJLMHeadModelTP.")
        rows = [t.nelms // t.shape[-1] for t in (ids, source_ids)]
        if rows[0] != rows[1]:
            raise ValueError(f"There are {rows[0]} rows of ids, but {rows[1]} of source_ids.")
        check_both_segments(segments, source_segments)
        _check_labels(ids, labels)
        inputs = {
            **self._token_fields(ids, positions, segments),
            **self._token_fields(source_ids, source_positions, source_segments, SOURCE),
            "labels": labels,
        }
        return self._run_stages(inputs, seed)


def _check_labels(ids: Tensor, labels: Optional[Tensor]) -> None:
    if labels is None:
        return
    if labels.shape not in (ids.shape, (ids.nelms,)) or labels.dtype.is_floating_point:
        raise ValueError(
            f"Ids of shape {ids.shape} need integer labels of that shape, not {labels.dtype} of "
            f"shape {labels.shape}. Give a place that predicts nothing a negative one."
        )
