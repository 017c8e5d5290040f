"""What all of the model's layers share: the base class, and the handling of their inputs."""

from typing import Any, Dict, NoReturn, Optional, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, ops
from popxl_addons import NamedTensors

from ..config import ModelConfig
from ..families import FINETUNEANON
from ..parallel.module import TPModule
from ..parallel.parameter import InitMethod, Parameter
from .family_transfer import FamilyTransfer


class Layer(TPModule):
    """A split layer that is made from a `ModelConfig`, and whose weights a family names."""

    #: The layer's path in the whole model: a key of its family's `scopes`.
    scope = ""
    #: Whether the layer may be made with other sizes than the config's.
    resizable = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.execution.tensor_parallel)
        self.config = config

    def open_region(self, x: Tensor, per_token: Optional[Tensor] = None) -> Tensor:
        """Open a split region: return all tokens' rows, and all-reduce their gradient.

        With sequence parallelism `x` is a share, which may be padded. `per_token`, any tensor with
        one element for each token, then gives the real count.
        """
        execution = self.config.execution
        if not execution.sequence_parallel:
            return self.group.open(x)
        tokens = x.shape[0] * self.group.size if per_token is None else per_token.nelms
        return self.group.open_tokens(x, tokens, execution.fuse_sequence_parallel)

    def close_region(self, partial: Tensor) -> Tensor:
        """Close a split region: all-reduce the partial sums, and return the local tokens' rows."""
        execution = self.config.execution
        if not execution.sequence_parallel:
            return self.group.close(partial)
        return self.group.close_tokens(partial, execution.fuse_sequence_parallel)

    def local_tokens(self, whole: Tensor) -> Tensor:
        """Return the rows that this shard holds outside a region: all of them, or its share."""
        return self.group.share_of(whole) if self.config.execution.sequence_parallel else whole

    def declare_unsplit(self, name: str, init: InitMethod = np.zeros) -> None:
        """Declare a vector of `hidden_size` that is applied outside a region.

        With sequence parallelism each shard applies it to other tokens, so its gradient is summed.
        """
        summed = self.config.execution.sequence_parallel
        self.declare(name, Parameter((self.config.hidden_size,), init=init, summed=summed))

    def optional(self, name: str, dtype: popxl.dtype) -> Optional[Tensor]:
        """Return a parameter, or None if this config has no such thing."""
        return self.parameter(name, dtype) if name in self._declared else None

    def check_hidden_states(self, x: Tensor) -> None:
        if x.shape[1:] != (self.config.hidden_size,):
            raise ValueError(
                f"{type(self).__name__} takes (tokens, {self.config.hidden_size}), not {x.shape}. "
                "A batch's rows follow each other, and `positions` gives its shape."
            )

    def dropout(self, x: Tensor, tokens: int, seed: Optional[Tensor], rate: float) -> Tensor:
        """Apply dropout outside a region. Sequence parallelism does not change the mask."""
        if seed is None or not rate:
            return x
        if not self.config.execution.sequence_parallel:
            return ops.dropout(x, seed, rate)
        return x * self.group.share_of(dropout_mask((tokens, x.shape[1]), x.dtype, seed, rate))

    def sharded_dropout(
        self, seed: Optional[Tensor], rate: float
    ) -> Optional[Tuple[Tensor, float]]:
        """Return this shard's seed and the rate for a sharded tensor, or None for no dropout."""
        return None if seed is None or not rate else (self.group.own_seed(seed), rate)

    @classmethod
    def hf_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """Return each variable's host array, for `Session.write_variables_data`.

        `module` is the matching Transformers module, or its state dictionary.
        """
        return cls(config).import_weights(variables, module)

    @classmethod
    def finetuneanon_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """Like `hf_mapping`, for a module with the names of finetuneanon's fork."""
        return FamilyTransfer(cls(config), FINETUNEANON).host_arrays(variables, module)

    @classmethod
    def to_hf(
        cls, config: ModelConfig, variables_data: Any, module: Any = None
    ) -> Dict[str, torch.Tensor]:
        """Return a state dictionary from the variables' host arrays: the inverse of `hf_mapping`.

        `variables_data` is a tree, or a dictionary by variable or by name. The result has a
        checkpoint's names and the config's sizes, unless `module` has others.
        """
        return cls(config)._transfer().export(variables_data, module)

    @classmethod
    def _shaped_like(cls, module: Any, replicas: Any, **options: Any) -> NoReturn:
        raise ValueError(
            f"A {cls.__name__} is made from a ModelConfig, and then filled by import_weights."
        )

    def _transfer(self) -> FamilyTransfer:
        return FamilyTransfer(self, self.config.family)


def split_seed(seed: Optional[Tensor], count: int) -> Sequence[Optional[Tensor]]:
    return [None] * count if seed is None else ops.split_random_seed(seed, count)


def dropout_mask(shape: Tuple[int, ...], dtype: popxl.dtype, seed: Tensor, rate: float) -> Tensor:
    """Return the factors by which dropout multiplies a tensor of this shape."""
    return ops.dropout(ops.init(shape, dtype) + 1, seed, rate)


def resolve_segments(
    tokens: int, positions: Optional[Tensor], segments: Optional[Tensor], prefix: str = ""
) -> Tensor:
    """Check both tensors, and return the (batch, length) segments: by default, one for each row.

    Attention infers the number of heads when it reshapes, so a wrong shape would go unnoticed.
    `prefix` starts the arguments' names in messages.
    """
    shape: Tuple[int, ...] = (1, tokens)
    for name, t in (("positions", positions), ("segments", segments)):
        if t is None:
            continue
        if t.rank != 2 or t.nelms != tokens or t.dtype.is_floating_point:
            raise ValueError(
                f"{prefix}{name} must be integers of shape (batch, length), one for each of the "
                f"{tokens} tokens, not {t.dtype} of shape {t.shape}."
            )
        if positions is not None and t.shape != positions.shape:
            raise ValueError(
                f"{prefix}segments has shape {t.shape}, but {prefix}positions {positions.shape}."
            )
        shape = t.shape
    return ops.init(shape, popxl.int32) if segments is None else segments


def check_segments_have_positions(positions: Optional[Tensor], segments: Optional[Tensor]) -> None:
    if positions is None and segments is not None:
        raise ValueError("Segments need positions, which start again in each of them.")


def check_both_segments(segments: Optional[Tensor], source_segments: Optional[Tensor]) -> None:
    """Raise if only one is given: the other's default, 0, is what an attention mask pads with."""
    if (segments is None) != (source_segments is None):
        raise ValueError(
            "Give both segments and source_segments, or neither: "
            "a token sees the source that has its own segment."
        )
