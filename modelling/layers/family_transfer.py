"""Import and export a layer's weights, under the names and layouts of its family's checkpoints."""

from dataclasses import replace
from typing import Any, Collection, Dict, Mapping

import numpy as np
import popxl
import torch
from popxl_addons import NamedTensors

from ..families.family import Family, Stored
from ..lora import is_adapter
from ..parallel.transfer import State, StateReader, from_host, to_host


class FamilyTransfer:
    """Replaces `parallel.transfer.Transfer` for the layers that are made from a config."""

    def __init__(self, layer: Any, family: Family) -> None:
        self._layer, self._family, self._declared = layer, family, layer.parameters()

    def host_arrays(self, variables: NamedTensors, module: State) -> Dict[popxl.Tensor, np.ndarray]:
        state, arrays = StateReader(module).state, {}
        if self._layer.scope in ("", "model"):
            (beyond,) = self._stored(f"blocks.{self._layer.config.layers}.norm.weight", state).names
            if beyond in state:
                raise ValueError(f"The module has {beyond}, beyond the config's number of layers.")
        for name, declared in self._declared.items():
            variable, whole = variables[name], self._read(name, state, self._layer.resizable)
            parameter = replace(declared, shape=tuple(whole.shape))
            if whole.dim() != len(declared.shape) or parameter.shard_shape != variable.shape:
                raise ValueError(
                    f"{' + '.join(self._stored(name, state).names)} does not fit {name}: split "
                    f"{parameter.shards} ways it must give {variable.shape}, and it comes to "
                    f"{parameter.shape}."
                )
            arrays[variable] = to_host(name, whole, parameter, variable)
        return arrays

    def shard(self, module: State, index: int) -> Dict[str, torch.Tensor]:
        state = StateReader(module).state
        return {name: p.shard(self._read(name, state), index) for name, p in self._declared.items()}

    def state_dict(self, variables: NamedTensors, data: Any) -> Dict[str, torch.Tensor]:
        named = variables.to_dict().items()
        return self.export({name: data[variable] for name, variable in named if variable in data})

    def export(self, data: Any, module: Any = None) -> Dict[str, torch.Tensor]:
        """Return a state dictionary, with the names and sizes of `module` if one is given."""
        state, like = {}, {} if module is None else StateReader(module).state
        arrays = _arrays_by_parameter(data, self._declared)
        for name, parameter in self._declared.items():
            if module is not None:
                parameter = replace(parameter, shape=tuple(self._read(name, like, True).shape))
            whole = from_host(name, arrays[name], parameter, parameter.shards)
            state.update(self._stored(name, like).take_apart(whole))
        return {name: tensor.contiguous() for name, tensor in state.items()}

    def _stored(self, name: str, state: Mapping[str, Any]) -> Stored:
        """Return where `state` keeps a parameter: under a checkpoint's or a live module's names."""
        scope, family = self._layer.scope, self._family
        whole_name = name if scope in ("", "model") else f"{scope}.{name}"
        stored = (self._layer.config if is_adapter(name) else family).stored(whole_name, scope)
        live = {own: other for own, other in family.live_names.items() if other in state}
        return replace(stored, names=tuple(live.get(own, own) for own in stored.names))

    def _read(self, name: str, state: Mapping[str, Any], any_size: bool = False) -> torch.Tensor:
        stored, expected = self._stored(name, state), self._declared[name].shape
        missing = [own for own in stored.names if own not in state]
        if missing:
            raise ValueError(
                f"The module has no {missing[0]}. Its first names are {list(state)[:4]}."
            )
        whole = stored.assemble([torch.as_tensor(state[own]).detach() for own in stored.names])
        if not any_size and whole.shape != expected:
            raise ValueError(
                f"{' + '.join(stored.names)} does not fit the config: it gives {name} the "
                f"shape {tuple(whole.shape)}, not {expected}."
            )
        return whole


def _arrays_by_parameter(data: Any, names: Collection[str]) -> Dict[str, np.ndarray]:
    """Match arrays to parameters. PopXL may have given a name a prefix, or a `__t` suffix."""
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
