"""The base of the model's layers: their split regions, and their weights' place in checkpoints."""

from typing import Any, Dict, NoReturn, Optional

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
    """Each `module` below is the matching PyTorch module, or its state dictionary."""

    #: Where such a layer stands in the whole model, as a family's `scopes` name it.
    scope = ""
    #: Whether the layer may have been made with other sizes than the config's.
    resizable = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.execution.tensor_parallel)
        self.config = config

    def enter(self, x: Tensor, per_token: Optional[Tensor] = None) -> Tensor:
        """Open a split region on the residual stream. The result has a row for every token.

        A share may be padded, so `per_token`, which has an element for each, tells their number.
        """
        execution = self.config.execution
        if not execution.sequence_parallel:
            return self.group.open(x)
        tokens = x.shape[0] * self.group.size if per_token is None else per_token.nelms
        return self.group.open_tokens(x, tokens, execution.fuse_sequence_parallel)

    def leave(self, partial: Tensor) -> Tensor:
        """Close a split region. The result has the rows that the residual stream has here."""
        execution = self.config.execution
        if not execution.sequence_parallel:
            return self.group.close(partial)
        return self.group.close_tokens(partial, execution.fuse_sequence_parallel)

    def own_tokens(self, whole: Tensor) -> Tensor:
        """Those rows, of a tensor that is equal on every shard."""
        return self.group.share_of(whole) if self.config.execution.sequence_parallel else whole

    def declare_on_stream(self, name: str, init: InitMethod = np.zeros) -> None:
        """A whole vector that works on the residual stream, so each share adds to its gradient."""
        summed = self.config.execution.sequence_parallel
        self.declare(name, Parameter((self.config.hidden_size,), init=init, summed=summed))

    def check_stream(self, x: Tensor) -> None:
        if x.shape[1:] != (self.config.hidden_size,):
            raise ValueError(
                f"{type(self).__name__} takes (tokens, {self.config.hidden_size}), not {x.shape}. "
                "A batch's rows follow each other, and `positions` gives its shape."
            )

    def dropout(self, x: Tensor, tokens: int, seed: Optional[Tensor], rate: float) -> Tensor:
        """On the residual stream, with a mask that does not depend on how tokens are shared out."""
        if seed is None or not rate:
            return x
        if not self.config.execution.sequence_parallel:
            return ops.dropout(x, seed, rate)
        mask = ops.dropout(ops.init((tokens, x.shape[1]), x.dtype) + 1, seed, rate)
        return x * self.group.share_of(mask)

    @classmethod
    def hf_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """Each variable's host array, for `Session.write_variables_data`."""
        return cls(config).import_weights(variables, module)

    @classmethod
    def finetuneanon_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """The same, from a module with the names of finetuneanon's fork."""
        return FamilyTransfer(cls(config), FINETUNEANON).host_arrays(variables, module)

    @classmethod
    def to_hf(
        cls, config: ModelConfig, variables_data: Any, module: Any = None
    ) -> Dict[str, torch.Tensor]:
        """The inverse of `hf_mapping`: a state dictionary, from the variables' host arrays.

        `variables_data` is a tree, or a dictionary by variable or by name. The result's names are a
        checkpoint's, unless `module` has others. That is also needed when the layer was made with
        other sizes than the config's.
        """
        return cls(config)._transfer().exported(variables_data, module)

    @classmethod
    def _like(cls, module: Any, replicas: Any, **options: Any) -> NoReturn:
        raise ValueError(
            f"A {cls.__name__} is made from a ModelConfig, and then filled by import_weights."
        )

    def _transfer(self) -> FamilyTransfer:
        return FamilyTransfer(self, self.config.family)
