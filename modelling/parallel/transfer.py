"""Import and export a split layer's weights as PyTorch state dictionaries."""

import difflib
from dataclasses import replace
from operator import eq
from typing import Any, Dict, Iterator, List, Mapping, Optional, Tuple, Union

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl.utils import to_numpy
from popxl_addons.layers import Linear

from .parameter import Parameter, Shape
from .splits import Columns, Rows, Rule, check_patterns, rule_for

State = Union[torch.nn.Module, Mapping[str, Any]]


def modules_of(module: addons.Module, prefix: str = "") -> Iterator[Tuple[str, Any]]:
    """Yield a module and its descendants, children first, each with its variables' prefix."""
    for name, child in {**vars(module), **getattr(module, "_adopted", {})}.items():
        if isinstance(child, addons.Module):
            yield from modules_of(child, f"{prefix}{name}.")
    yield prefix, module


def ties_of(layer: addons.Module) -> Dict[str, str]:
    """Map each tied parameter's name to its owner's."""
    modules, ties = dict(modules_of(layer)), {}
    for prefix, module in modules.items():
        for name, (owner, owners_name) in getattr(module, "_ties", {}).items():
            places = [place for place, other in modules.items() if other is owner]
            if not places:
                raise ValueError(
                    f"{prefix}{name} is tied to a {type(owner).__name__} outside this "
                    f"{type(layer).__name__}. Make both layers children of one TPModule."
                )
            # A graph that was adopted several times has an owner in each.
            path = prefix.split(".")
            nearest = max(places, key=lambda place: sum(map(eq, place.split("."), path)))
            ties[prefix + name] = nearest + owners_name
    return ties


def is_conv1d(module: Any) -> bool:
    """Return whether it is Transformers' linear layer for GPT-2, whose weight is (in, out)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


class StateReader:
    """Reads tensors from a PyTorch module or a state dictionary."""

    def __init__(self, module: State) -> None:
        if isinstance(module, torch.nn.Module):
            self.state: Mapping[str, Any] = module.state_dict()
            named = module.named_modules(remove_duplicate=False)
            self._in_out = {f"{name}.weight".lstrip(".") for name, m in named if is_conv1d(m)}
        elif isinstance(module, Mapping):
            self.state, self._in_out = module, set()
        else:
            raise TypeError(
                f"Weights come from a PyTorch module or its state dictionary, "
                f"not from a {type(module).__name__}."
            )

    def read(self, names: List[str], parameter: Parameter) -> torch.Tensor:
        """Return a parameter in PopXL's layout. Several names are joined along the last axis."""
        pieces = []
        for name, shape in zip(names, _section_shapes(names, parameter)):
            if name not in self.state:
                nearest = difflib.get_close_matches(name, list(self.state), 1)
                hint = f" The nearest name is {nearest[0]}." if nearest else ""
                raise ValueError(f"The weights have no {name}.{hint}")
            piece = torch.as_tensor(self.state[name]).detach()
            flipped = parameter.transposed and name not in self._in_out
            expected = shape[::-1] if flipped else shape
            if piece.shape != expected:
                raise ValueError(f"{name} should have shape {expected}, not {tuple(piece.shape)}.")
            pieces.append(piece.T if flipped else piece)
        return torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]


class Transfer:
    """Imports and exports the weights of a layer whose variables have PyTorch's names."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._declared = layer, layer.parameters()
        self.modules, self._ties = dict(modules_of(layer)), ties_of(layer)
        self._rules = {
            prefix + pattern: rule
            for prefix, module in self.modules.items()
            for pattern, rule in getattr(module, "splits", {}).items()
        }

    def pytorch_names(self, name: str) -> List[str]:
        """Return the names of the PyTorch tensors that make up a variable."""
        child, _, own = name.rpartition(".")
        rule = rule_for(child, self._rules)
        if not (isinstance(rule, Columns) and rule.sources):
            return [name]
        parent = child[: child.rfind(".") + 1]
        return [f"{parent}{source}.{own}" for source in rule.sources]

    def shard(self, module: State, index: int) -> Dict[str, torch.Tensor]:
        source = StateReader(module)
        return {
            name: p.shard(self.read(source, name, p), index % p.shards)
            for name, p in self._declared.items()
        }

    def read(self, source: StateReader, name: str, parameter: Parameter) -> torch.Tensor:
        names = self.pytorch_names(name)
        if names[0] not in source.state:  # a file keeps a tied tensor under just one of its names
            others = [other for other, owner in self._ties.items() if owner == name]
            names = [other for other in others if other in source.state][:1] or names
        return source.read(names, parameter)

    def host_arrays(
        self, variables: addons.NamedTensors, module: State
    ) -> Dict[popxl.Tensor, np.ndarray]:
        source, arrays = StateReader(module), {}
        for name, variable, parameter in self._with_parameters(variables):
            whole = self.read(source, name, parameter)
            arrays[variable] = to_host(name, whole, parameter, variable)
        return arrays

    def state_dict(
        self, variables: addons.NamedTensors, data: Mapping[popxl.Tensor, np.ndarray]
    ) -> Dict[str, torch.Tensor]:
        # Tensors that no graph uses, such as buffers, are exported unchanged.
        original = self._layer.original
        state = dict(original.state_dict()) if isinstance(original, torch.nn.Module) else {}
        for name, variable, parameter in self._with_parameters(variables):
            if variable not in data:
                raise ValueError(f"There is no array for the variable {name}.")
            whole = from_host(name, data[variable], parameter, _groups(variable))
            names = self.pytorch_names(name)
            pieces = [whole]
            if len(names) > 1:
                pieces = list(whole.split([s[-1] for s in _section_shapes(names, parameter)], -1))
            for own, piece in zip(names, pieces):
                state[own] = (piece.T if parameter.transposed else piece).contiguous()
        state.update({name: state[owner] for name, owner in self._ties.items() if owner in state})
        return state

    def _with_parameters(
        self, variables: addons.NamedTensors
    ) -> Iterator[Tuple[str, Any, Parameter]]:
        self._check_rules(variables)
        for name, variable in variables.to_dict().items():
            groups = _groups(variable)
            shape = _host_shape(variable)[groups > 1 :]
            parameter = self._declared.get(name) or self._undeclared(name, shape)
            if parameter.split and groups != parameter.shards:
                raise ValueError(
                    f"{name} is split {parameter.shards} ways, but its variable's replica_grouping "
                    f"has {groups} groups. It must be the transpose of the layer's."
                )
            if shape != parameter.shard_shape:
                raise ValueError(
                    f"The variable {name} has shape {shape}, not {parameter.shard_shape}, "
                    "so it belongs to another layer."
                )
            yield name, variable, parameter

    def _check_rules(self, variables: addons.NamedTensors) -> None:
        paths = [*self.modules, *self._declared, *self._ties, *variables.to_dict()]
        names = {path.rsplit(".", n)[0] for path in paths for n in range(path.count(".") + 1)}
        check_patterns(self._rules, names, type(self._layer).__name__)

    def _undeclared(self, name: str, shape: Shape) -> Parameter:
        """Describe a variable that plain PopXL made. If `splits` names it, `shape` is a shard's."""
        child, _, own = name.rpartition(".")
        transposed = own == "weight" and isinstance(self.modules.get(f"{child}."), Linear)
        rule: Optional[Any] = rule_for(name, self._rules)
        if rule is None:
            rule = rule_for(child, self._rules)
            if isinstance(rule, Rows) and len(shape) < 2:  # a bias, which is added once
                rule = None
        if not isinstance(rule, Rule):
            return Parameter(shape, transposed=transposed)
        split, whole = rule.split(len(shape), self._layer.group.size), list(shape)
        whole[split.axis] *= split.shards
        if isinstance(rule, Columns) and len(rule.sources) > 1 and split.sections == 1:
            split = replace(split, sections=len(rule.sources))
        return Parameter(tuple(whole), split, transposed=transposed)


def to_host(name: str, whole: torch.Tensor, parameter: Parameter, variable: Any) -> np.ndarray:
    """Return the variable's host array, which stacks the shards if there are several."""
    if whole.is_meta:
        raise ValueError(f"{name} is on PyTorch's meta device, so it has no values.")
    shards = [parameter.shard(whole, n % parameter.shards) for n in range(_groups(variable))]
    return to_numpy(numpy_of(torch.stack(shards) if len(shards) > 1 else shards[0]), variable.dtype)


def from_host(name: str, array: np.ndarray, parameter: Parameter, groups: int) -> torch.Tensor:
    """Return the unsplit tensor of a host array: the inverse of `to_host`."""
    array, expected = np.asarray(array), (groups,) * (groups > 1) + parameter.shard_shape
    if array.shape != expected:
        raise ValueError(f"{name} should have shape {expected}, not {array.shape}.")
    return parameter.join(list(torch.tensor(array).reshape(groups, *parameter.shard_shape)))


def numpy_of(t: torch.Tensor) -> np.ndarray:
    return (t.float() if t.dtype == torch.bfloat16 else t).cpu().numpy()


def _host_shape(variable: Any) -> Shape:
    return tuple(variable.shape_on_host)


def _groups(variable: Any) -> int:
    return variable.replica_grouping.num_groups


def _section_shapes(names: List[str], parameter: Parameter) -> List[Shape]:
    if len(names) == 1:
        return [parameter.shape]
    sizes = parameter.split.sizes(parameter.shape[-1]) if parameter.split else [parameter.shape[-1]]
    if len(sizes) != len(names):
        raise ValueError(f"{len(names)} tensors, {names}, cannot fill the sections {sizes}.")
    return [(*parameter.shape[:-1], size) for size in sizes]
