"""Build a split layer from a PyTorch module, as the layer's `splits` declare."""

import functools
import inspect
from dataclasses import replace
from typing import Any, Callable, Dict, Iterator, Set, Tuple, Union

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl import Tensor, ops
from torch import nn

from .arguments import check_fusing
from .embedding import VocabParallelEmbedding
from .group import Group, Replicas
from .linear import ColumnParallelLinear, RowParallelLinear
from .module import TPModule
from .parameter import Parameter, Shape
from .splits import Columns, Rows, Rule, Summed, Vocabulary, check_patterns, matches, rule_for
from .transfer import StateReader, Transfer, is_conv1d, numpy_of

_LAYERS = {
    Columns: ColumnParallelLinear,
    Rows: RowParallelLinear,
    Vocabulary: VocabParallelEmbedding,
}
#: The options of `import_module` that go to every part that takes them.
_COMMON = ("sequence_parallel", "fuse_sequence_parallel", "dtype")
_ACTIVATIONS: Dict[type, Callable[[Tensor], Tensor]] = {
    nn.Identity: lambda x: x,
    nn.ReLU: ops.relu,
    nn.SiLU: ops.swish,
    nn.Tanh: ops.tanh,
}


def import_module(kind: Any, module: Any, replicas: Replicas, options: Dict[str, Any]) -> Any:
    if isinstance(module, (list, tuple)):
        module = nn.ModuleList(module)
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"import_module takes a PyTorch module, not a {type(module).__name__}. "
            "A state dictionary goes to import_weights."
        )
    common = {name: options.pop(name) for name in _COMMON if name in options}
    builder = _Builder(Group(replicas), common)
    layer = builder.make(kind, module, options)
    if issubclass(kind, ColumnParallelLinear) and isinstance(module, nn.ModuleList):
        layer.splits = {"": Columns(*map(str, range(len(module))))}
    builder.complete(layer, module)
    _take_weights(layer, module)
    return layer


class _Builder:
    def __init__(self, group: Group, common: Dict[str, Any]) -> None:
        self._group, self._common = group, common
        # On shares of the tokens, every whole parameter sees other data on each replica.
        self._on_shares = common.get("sequence_parallel", False)
        check_fusing(self._on_shares, common.get("fuse_sequence_parallel", False))
        self._rules: Dict[str, Any] = {}
        self._names: Set[str] = set()

    def make(self, kind: Any, module: nn.Module, options: Dict[str, Any]) -> Any:
        taken = inspect.signature(kind.__init__).parameters
        common = {name: value for name, value in self._common.items() if name in taken}
        return kind._shaped_like(module, self._group.replicas, **{**common, **options})

    def complete(self, layer: TPModule, module: nn.Module) -> None:
        self._fill(layer, module, "", self._on_shares)
        check_patterns(self._rules, self._names, type(module).__name__)

    def _fill(self, layer: Any, module: nn.Module, prefix: str, summed: bool) -> None:
        """Give the layer each child and parameter of `module` that it lacks."""
        if isinstance(layer, TPModule):
            layer.original = module
        if isinstance(layer, (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding)):
            for name in layer._declared:
                if prefix and rule_for(prefix + name, self._rules):
                    raise ValueError(f"splits names {prefix}{name}. Name its layer, {prefix[:-1]}.")
            if any(map(is_conv1d, module.modules())):
                layer.declare("weight", replace(layer._declared["weight"], transposed=False))
            return
        if isinstance(layer, TPModule):
            self._rules.update({prefix + name: rule for name, rule in layer.splits.items()})
            for name, tensor in _own_tensors(module):
                self._names.add(prefix + name)
                if name not in layer._declared:
                    layer.declare(name, self._parameter(prefix + name, tensor, summed))
        for name, child in self._children(module, prefix).items():
            self._names.add(prefix + name)
            rule = rule_for(prefix + name, self._rules)
            sums = summed or isinstance(rule, Summed)
            if not isinstance(getattr(layer, name, None), addons.Module):
                if hasattr(layer, name):
                    raise ValueError(f"{prefix}{name} has the name of an attribute of TPModule.")
                setattr(layer, name, self._child(prefix + name, child, rule, sums))
            self._fill(getattr(layer, name), child, f"{prefix}{name}.", sums)

    def _children(self, module: nn.Module, prefix: str) -> Dict[str, nn.Module]:
        """Return the module's children, with those that `Columns` fuses as one `ModuleList`."""
        children = {name: child for name, child in module._modules.items() if child is not None}
        for pattern, rule in self._rules.items():
            name = pattern.rpartition(".")[2]
            if isinstance(rule, Columns) and rule.sources and matches(pattern, prefix + name):
                for source in rule.sources:
                    if source not in children:
                        raise ValueError(f"splits joins {prefix}{source}, but there is none.")
                joined = [children.pop(source) for source in rule.sources]
                children[name] = nn.ModuleList(joined) if len(joined) > 1 else joined[0]
        return children

    def _child(self, name: str, module: nn.Module, rule: Any, summed: bool) -> TPModule:
        if rule is None or isinstance(rule, Summed):
            return self._unsplit(module, summed)
        is_layer = isinstance(rule, type) and issubclass(rule, TPModule)
        if not is_layer and type(rule) not in _LAYERS:
            raise ValueError(
                f"splits gives {name} {rule!r}. It takes Columns(), Rows(), Vocabulary(), "
                "Summed() or a subclass of TPModule."
            )
        try:
            if is_layer:
                return self.make(rule, module, {})
            return self.make(_LAYERS[type(rule)], module, rule.options)
        except (TypeError, ValueError) as error:  # the first for an option that the layer lacks
            raise ValueError(f"{name}: {error}") from error

    def _unsplit(self, module: nn.Module, summed: bool) -> TPModule:
        """Copy a module to every replica. A linear or embedding is a split layer of one shard."""
        layer: TPModule
        if type(module) is nn.Linear or is_conv1d(module):
            layer = ColumnParallelLinear._shaped_like(module, 1)
        elif type(module) is nn.Embedding:
            options = {name: value for name, value in self._common.items() if name == "dtype"}
            layer = VocabParallelEmbedding._shaped_like(module, 1, **options)
        else:
            return _Unsplit(self._group.replicas)
        layer._summed_over = self._group
        for name, parameter in layer.parameters().items():
            layer.declare(name, replace(parameter, split=None, summed=summed))
        return layer

    def _parameter(self, name: str, tensor: torch.Tensor, summed: bool) -> Parameter:
        rule, shape = rule_for(name, self._rules), tuple(tensor.shape)
        if rule is None or isinstance(rule, Summed):
            return Parameter(shape, summed=tensor.is_floating_point() and (summed or bool(rule)))
        try:
            if not isinstance(rule, Rule):
                raise ValueError(f"It takes Columns(), Rows(), Vocabulary() or Summed(): {rule!r}.")
            return Parameter(shape, rule.split(len(shape), self._group.size))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


class _Unsplit(TPModule):
    """A copy of a module that `splits` does not name. Only common kinds can be called."""

    def __getitem__(self, key: Union[int, slice, str]) -> Any:
        return getattr(self, key) if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (child for child in vars(self).values() if isinstance(child, TPModule))

    def build(self, x: Tensor) -> Tensor:
        kind = type(self.original)
        if kind is nn.Sequential:
            for child in self:
                x = child(x)
            return x
        if kind is nn.LayerNorm:
            return self._layer_norm(x)
        if kind is nn.GELU:
            return ops.gelu(x) if self.original.approximate == "tanh" else ops.geluerf(x)
        if kind is nn.Dropout:
            if self.original.training and self.original.p:
                raise ValueError(
                    f"A Dropout of {self.original.p} needs a seed. Call popxl.ops.dropout in its "
                    "place, or import the module after eval() to leave it out."
                )
            return x
        if kind not in _ACTIVATIONS:
            raise ValueError(
                f"An imported {kind.__name__} has no forward pass. Compute it from "
                ".parameter(name, dtype), or give it a subclass of TPModule in splits."
            )
        return _ACTIVATIONS[kind](x)

    def _layer_norm(self, x: Tensor) -> Tensor:
        shape = tuple(self.original.normalized_shape)
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"A LayerNorm over {shape} cannot take the shape {x.shape}.")
        weight, bias = (
            self.parameter(name, x.dtype)
            if name in self._declared
            else ops.init(shape, x.dtype) + popxl.constant(absent, x.dtype)
            for name, absent in (("weight", 1), ("bias", 0))
        )
        rows = x.reshape((-1, weight.nelms))
        normed = ops.layer_norm(rows, weight.flatten(), bias.flatten(), self.original.eps)
        return normed.reshape(x.shape)


def _own_tensors(module: nn.Module) -> Iterator[Tuple[str, torch.Tensor]]:
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def _take_weights(layer: TPModule, module: nn.Module) -> None:
    """Take the module's weights as initial values, and tie those that it ties."""
    transfer, source = Transfer(layer), StateReader(module)
    live = module.state_dict(keep_vars=True)
    owners: Dict[Tuple[int, ...], Tuple[str, TPModule, str]] = {}
    unplaced = {name for name, value in live.items() if isinstance(value, torch.Tensor)}
    parts = [(prefix, m) for prefix, m in transfer.modules.items() if isinstance(m, TPModule)]
    # An embedding owns what it shares with a head.
    for prefix, part in sorted(parts, key=lambda it: not isinstance(it[1], VocabParallelEmbedding)):
        for name, parameter in list(part._declared.items()):
            names = transfer.pytorch_names(prefix + name)
            unplaced.difference_update(names)
            read = functools.partial(source.read, names, parameter)
            if read().is_meta:
                part.skip_initialisation()
            part.declare(name, replace(parameter, init=functools.partial(_values, read)))
            tensors = tuple(id(live[own]) for own in names)
            owner_prefix, owner, owners_name = owners.setdefault(tensors, (prefix, part, name))
            if (owner_prefix, owners_name) != (prefix, name):
                try:
                    part.tie(name, owner, owners_name)
                except ValueError as error:
                    raise ValueError(
                        f"{prefix}{name} is {owner_prefix}{owners_name}. {error}"
                    ) from None
    if unplaced:
        raise ValueError(
            f"{type(layer).__name__} has no declared parameter to take {min(unplaced)}. "
            "Variables that plain PopXL makes are filled by import_weights."
        )


def _values(read: Callable[[], torch.Tensor], shape: Shape) -> np.ndarray:
    return numpy_of(read())


TPModule._importer = import_module
