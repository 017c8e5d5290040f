"""Reuse of one graph for calls with like arguments."""

import functools
import inspect
import weakref
from typing import Any, Callable, Dict, Hashable, List, Tuple, Union

import numpy as np
import popxl
from popxl import ops

from popxl_torch.engine.ir.notices import warn

Traceable = Union[Callable[..., Any], popxl.Module]


class GraphCache:
    """Traces a function once for each combination of tensor types and other arguments.

    Modules of one class share a graph if their hashes are equal.
    """

    def __init__(self) -> None:
        # Weak, so that a long-lived cache does not keep every Ir and its weights alive.
        self._graphs: weakref.WeakValueDictionary[Hashable, popxl.Graph] = (
            weakref.WeakValueDictionary()
        )

    def create_graph(self, fn: Traceable, *args: Any, **kwargs: Any) -> popxl.Graph:
        ir = popxl.gir()
        key = (ir.id, _call_fingerprint(fn, args, kwargs))
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = ir.create_graph(fn, *args, **kwargs)
        return graph


def function(fn: Callable[..., Any]) -> Callable[..., Tuple[popxl.Tensor, ...]]:
    """Make each use of a function a call of a shared graph, which returns a tuple."""
    cache = GraphCache()

    @functools.wraps(fn)
    def outlined(*args: Any, **kwargs: Any) -> Tuple[popxl.Tensor, ...]:
        graph = cache.create_graph(fn, *args, **kwargs)
        return ops.call(graph, *_tensor_arguments(fn, *args, **kwargs))

    return outlined


def bound_arguments(fn: Traceable, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Match arguments to the parameters of a function, or of a module's `build`."""
    signature = inspect.signature(fn.build if isinstance(fn, popxl.Module) else fn)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"The arguments do not fit {signature}: {error}.") from None


def tensor_hash(t: Union[popxl.Tensor, popxl.TensorSpec]) -> int:
    """A hash of the shape, dtype and meta shape."""
    return hash(_fingerprint(t))


def argument_hash(arg: Any) -> int:
    """A hash that is equal for arguments with which one graph can be reused."""
    return hash(_fingerprint(arg))


def get_function_hash(fn: Traceable, *args: Any, **kwargs: Any) -> int:
    """A hash that is equal for calls that can share one graph."""
    return hash(_call_fingerprint(fn, args, kwargs))


def _call_fingerprint(fn: Traceable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Hashable:
    bound = bound_arguments(fn, *args, **kwargs)
    bound.apply_defaults()
    return _fingerprint(fn), _fingerprint(dict(bound.arguments))


def _tensor_arguments(fn: Traceable, *args: Any, **kwargs: Any) -> List[popxl.Tensor]:
    """The arguments that become graph inputs, in the order of those inputs."""
    bound = bound_arguments(fn, *args, **kwargs)
    values: List[Any] = []
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            values.extend(value.values())
        else:
            values.extend(value if isinstance(value, (list, tuple)) else [value])
    return [value for value in values if isinstance(value, popxl.Tensor)]


class _ModuleHash:
    """Equal for modules whose hashes are, as in the SDK, which never asks `==`."""

    def __init__(self, module: popxl.Module) -> None:
        self._module = module  # kept, or another could get its address and hash
        self._hash = hash(module)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ModuleHash) or self._hash != other._hash:
            return False
        kind = type(self._module)
        if kind.__eq__ is not object.__eq__ and self._module != other._module:
            # Sharing their graph would give one of them the other's results.
            warn(
                f"Two unequal {kind.__name__} modules have one hash, so the SDK would give them "
                "one graph. Make __hash__ tell them apart."
            )
            return False
        return True


def _fingerprint(value: Any) -> Tuple[Any, ...]:
    if isinstance(value, (popxl.Tensor, popxl.TensorSpec)):
        return popxl.Tensor, tuple(value.shape), value.dtype, tuple(value.meta_shape or ())
    if isinstance(value, popxl.ReplicaGrouping):
        return popxl.ReplicaGrouping, tuple(value.assignment)
    if isinstance(value, np.ndarray):
        return np.ndarray, value.shape, value.dtype, value.tobytes()
    if isinstance(value, dict):
        return dict, tuple((key, _fingerprint(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return list, tuple(map(_fingerprint, value))
    if not isinstance(value, Hashable):
        raise TypeError(
            f"A cached graph's arguments must be hashable, unlike {type(value).__name__}. "
            "Give it to the module's constructor instead."
        )
    if isinstance(value, popxl.Module):
        return type(value), _ModuleHash(value)
    return type(value), value
