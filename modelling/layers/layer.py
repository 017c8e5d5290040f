"""The base of the model's layers: their split regions, and their weights' place in checkpoints."""

from dataclasses import replace
from typing import Any, Collection, Dict, Mapping, Optional

import numpy as np
import popxl
import torch
from popxl import Tensor, ops
from popxl.utils import to_numpy
from popxl_addons import NamedTensors

from ..config import ModelConfig
from ..families import FINETUNEANON, Family
from ..families.family import Stored
from ..lora import is_adapter
from ..parallel.module import TPModule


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

    def unsplit(self, name: str, dtype: popxl.dtype) -> Tensor:
        """A parameter that works on the residual stream, so each share adds to its gradient."""
        parameter = self.parameter(name, dtype)
        return self.group.open(parameter) if self.config.execution.sequence_parallel else parameter

    def dropout(self, x: Tensor, tokens: int, seed: Optional[Tensor], rate: float) -> Tensor:
        """On the residual stream, with a mask that does not depend on how tokens are shared out."""
        if seed is None or not rate:
            return x
        if not self.config.execution.sequence_parallel:
            return ops.dropout(x, seed, rate)
        mask = ops.dropout(ops.init((tokens, x.shape[1]), x.dtype) + 1, seed, rate)
        return x * self.group.share_of(mask)

    def own_seed(self, seed: Tensor) -> Tensor:
        """For a tensor that is split, each of whose shards needs a mask of its own."""
        return seed + ops.cast(self.group.shard_index(), popxl.uint32)

    @classmethod
    def hf_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """Each variable's host array, for `Session.write_variables_data`."""
        return cls(config)._mapping(config.family, variables, module)

    @classmethod
    def finetuneanon_mapping(
        cls, config: ModelConfig, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """The same, from a module with the names of finetuneanon's fork."""
        return cls(config)._mapping(FINETUNEANON, variables, module)

    @classmethod
    def to_hf(
        cls, config: ModelConfig, variables_data: Any, module: Any = None
    ) -> Dict[str, torch.Tensor]:
        """The inverse of `hf_mapping`: a state dictionary, from the variables' host arrays.

        `variables_data` is a tree, or a dictionary by variable or by name. The result's names are a
        checkpoint's, unless `module` has others. That is also needed when the layer was made with
        other sizes than the config's.
        """
        layer, state, like = cls(config), {}, {} if module is None else _state_of(module)
        arrays = _by_name(variables_data, layer.parameters())
        for name, parameter in layer.parameters().items():
            stored = layer._stored(config.family, name, like)
            if module is not None:
                parameter = replace(parameter, shape=tuple(_read(like, stored).shape))
            expected = (parameter.shards,) * (parameter.shards > 1) + parameter.shard_shape
            if arrays[name].shape != expected:
                raise ValueError(f"{name} should have shape {expected}, not {arrays[name].shape}.")
            shards = torch.tensor(arrays[name]).reshape(-1, *parameter.shard_shape)
            state.update(stored.take_apart(parameter.join(list(shards))))
        return {name: tensor.contiguous() for name, tensor in state.items()}

    def _stored(self, family: Family, name: str, state: Mapping[str, Any]) -> Stored:
        """With a live module's names, where those are what `state` has."""
        whole_name = name if self.scope in ("", "model") else f"{self.scope}.{name}"
        stored = (self.config if is_adapter(name) else family).stored(whole_name, self.scope)
        live = {own: other for own, other in family.live_names.items() if other in state}
        return replace(stored, names=tuple(live.get(own, own) for own in stored.names))

    def _mapping(
        self, family: Family, variables: NamedTensors, module: Any
    ) -> Dict[popxl.Tensor, np.ndarray]:
        state, weights = _state_of(module), {}
        if self.scope in ("", "model"):
            (beyond,) = self._stored(
                family, f"blocks.{self.config.layers}.norm.weight", state
            ).names
            if beyond in state:
                raise ValueError(f"The module has {beyond}, beyond the config's number of layers.")
        for name, declared in self.parameters().items():
            variable, stored = variables[name], self._stored(family, name, state)
            whole = _read(state, stored)
            parameter = replace(declared, shape=tuple(whole.shape))
            if not self.resizable and parameter.shape != declared.shape:
                raise ValueError(
                    f"{' + '.join(stored.names)} does not fit the config: it gives {name} the "
                    f"shape {parameter.shape}, not {declared.shape}."
                )
            if whole.dim() != len(declared.shape) or parameter.shard_shape != variable.shape:
                raise ValueError(
                    f"{' + '.join(stored.names)} does not fit {name}: split {parameter.shards} "
                    f"ways it must give {variable.shape}, and it comes to {parameter.shape}."
                )
            shards = [parameter.shard(whole, index) for index in range(parameter.shards)]
            stacked = torch.stack(shards) if len(shards) > 1 else shards[0]
            weights[variable] = to_numpy(stacked, variable.dtype)
        return weights


def _by_name(data: Any, names: Collection[str]) -> Dict[str, np.ndarray]:
    """A variable's own name is its parameter's, after any prefix and before a mark of a clash."""
    arrays = {}
    for key, array in (data if isinstance(data, Mapping) else data.to_dict()).items():
        own = key if isinstance(key, str) else key.name.partition("__t")[0].rpartition("/")[2]
        name = max((n for n in names if f".{own}".endswith(f".{n}")), key=len, default=None)
        if name in arrays:
            raise ValueError(f"Two arrays stand for {name}. Pass only one layer's variables.")
        if name is not None:
            arrays[name] = array
    missing = [name for name in names if name not in arrays]
    if missing:
        raise ValueError(f"There is no array for the variable {missing[0]}.")
    return arrays


def _state_of(module: Any) -> Mapping[str, Any]:
    return module if isinstance(module, Mapping) else module.state_dict()


def _read(state: Mapping[str, Any], stored: Stored) -> torch.Tensor:
    missing = [name for name in stored.names if name not in state]
    if missing:
        raise ValueError(f"The module has no {missing[0]}. Its first names are {list(state)[:4]}.")
    return stored.assemble([torch.as_tensor(state[name]).detach().cpu() for name in stored.names])
