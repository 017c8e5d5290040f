"""Tensors: typed values of a graph, and their operators."""

import math
import operator
from dataclasses import dataclass
from types import ModuleType
from typing import (
    TYPE_CHECKING,
    Any,
    Dict,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Optional,
    Tuple,
    Union,
)

import numpy as np
import torch

from popxl_torch.engine.ir import state
from popxl_torch.engine.ir.dtypes import from_host
from popxl_torch.engine.ir.graph import Shape, Spec, Value

from . import dtypes
from ._habits import TorchHabits, one_sequence
from .context import _scoped, get_current_graph
from .utils import _as_dtype, _snapshot

if TYPE_CHECKING:
    from .graph import Graph
    from .ir import Ir
    from .replica_grouping import ReplicaGrouping

HostTensor = Union[np.ndarray, torch.Tensor, Iterable[Any], int, float, bool]
_DType = dtypes.dtype


def _ops() -> ModuleType:
    from . import ops  # the ops are built on this module

    return ops


def _as_shape(shape: Optional[Iterable[int]]) -> Shape:
    if shape is not None and not isinstance(shape, Iterable):
        raise TypeError(f"Expected a tuple or a list, such as ({shape!r},), not {shape!r}.")
    return () if shape is None else tuple(map(_as_size, shape))


def _as_size(size: Any) -> int:
    return int(size) if isinstance(size, float) and size.is_integer() else operator.index(size)


def _as_spec(shape: Iterable[int], dtype: Any, meta_shape: Optional[Iterable[int]] = None) -> Spec:
    spec = Spec(_as_shape(shape), _as_dtype(dtype), _as_shape(meta_shape))
    if min(spec.shape, default=0) < 0:
        raise ValueError(f"Every size is fixed in PopXL, so a shape cannot be {spec.shape}.")
    return spec


@dataclass(frozen=True)
class TensorSpec(Mapping[str, Any]):
    shape: Shape
    dtype: _DType
    meta_shape: Shape = ()

    def __post_init__(self) -> None:
        for name in ("shape", "meta_shape"):
            object.__setattr__(self, name, _as_shape(getattr(self, name)))

    def to_dict(self) -> Dict[str, Any]:
        return dict(vars(self))

    def to_tuple(self) -> Tuple[Shape, _DType, Shape]:
        return self.shape, self.dtype, self.meta_shape

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def _operator(name: str, reflected: bool = False) -> Any:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        operands = (self, _as_tensor(other, self.dtype))
        return getattr(_ops(), name)(*(operands[::-1] if reflected else operands))

    return apply


def _add_in_place(self: "Tensor", other: Any) -> "Tensor":
    _ops().add_(self, _as_tensor(other, self.dtype))
    return self


class _LocationInfo(NamedTuple):
    remote: bool
    sharded: bool

    def isRemote(self) -> bool:
        return self.remote

    def isSharded(self) -> bool:
        return self.sharded


class Tensor(TorchHabits):
    """Made by ops, `constant`, `variable` and `graph_input`. Compares by identity."""

    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(self, value: Value) -> None:
        self._value, value.handle = value, self
        taken = value.graph.handle._tensors
        while value.name in taken:
            value.name += f"__t{len(taken)}"
        taken[value.name] = self

    @staticmethod
    def _of(value: Value) -> "Tensor":
        if value.handle is None:
            (Tensor if value.data is None else Constant)(value)
        return value.handle

    @property
    def name(self) -> str:
        return self._value.name

    @property
    def scope(self) -> str:
        return self._value.graph.name

    @property
    def id(self) -> str:
        return f"{self.scope}/{self.name}" if self.scope else self.name

    @property
    def ir(self) -> "Ir":
        return self._value.graph.handle.ir

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> _DType:
        return self._value.dtype

    @property
    def meta_shape(self) -> Shape:
        return self._value.spec.meta_shape

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.meta_shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    @property
    def ipu(self) -> int:
        """Known once an op has made or used the tensor."""
        if self._value.place is None:
            raise ValueError(f"{self!r} is on no IPU yet, since no op has made or used it.")
        return self._value.place.ipu

    @property
    def tile_set(self) -> str:
        place = self._value.place
        return "Undefined" if place is None else "IO" if place.io else "Compute"

    @property
    def location_info(self) -> _LocationInfo:
        return _LocationInfo(remote=False, sharded=bool(self.meta_shape))

    @property
    def in_sync_with_ipu(self) -> bool:
        """False for a variable from a run until the next download."""
        return not (isinstance(self, Variable) and self.ir._host_is_stale)

    def strides(self, shape: Optional[Iterable[int]] = None) -> Shape:
        """In elements, for this shape or another, with the last axis contiguous."""
        sizes = self.shape if shape is None else _as_shape(shape)
        return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def T_(self) -> "Tensor":
        return self.transpose_()

    @one_sequence
    def transpose(self, permutation: Optional[Iterable[int]] = None) -> "Tensor":
        return _ops().transpose(self, permutation)

    @one_sequence
    def transpose_(self, permutation: Optional[Iterable[int]] = None) -> "Tensor":
        return _ops().transpose_(self, permutation)

    @one_sequence
    def reshape(self, shape: Iterable[int]) -> "Tensor":
        return _ops().reshape(self, shape)

    @one_sequence
    def reshape_(self, shape: Iterable[int]) -> "Tensor":
        return _ops().reshape_(self, shape)

    def flatten(self) -> "Tensor":
        return _ops().flatten(self)

    def flatten_(self) -> "Tensor":
        return _ops().flatten_(self)

    def detach(self) -> "Tensor":
        return _ops().detach(self)

    def detach_(self) -> "Tensor":
        return _ops().detach_(self)

    def diag(self) -> "Tensor":
        """The main diagonal of a matrix."""
        if self.rank != 2:
            raise ValueError(f"Only a matrix has a diagonal, and {self!r} is none.")
        stride = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * stride : stride]

    def copy_to_ipu(self, destination: int, source: Optional[int] = None) -> "Tensor":
        return _ops().ipu_copy(self, destination, source)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("fmod"), _operator("fmod", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)

    __iadd__: Any = _add_in_place

    def __pow__(self, exponent: Any) -> "Tensor":
        return _ops().pow(self, exponent)

    def __neg__(self) -> "Tensor":
        return _ops().negate(self)

    def __invert__(self) -> "Tensor":
        return _ops().logical_not(self)

    def __getitem__(self, key: Any) -> "Tensor":
        return _ops()._indexing.index(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self!r} is a scalar, with no length. Branch by ops.conditional.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self._value.spec}]"


if TYPE_CHECKING:
    TensorByRef = Tensor
else:

    class TensorByRef(Tensor):
        """As an annotation: the caller sees what a graph writes to this input."""


class _HostMade(Tensor):
    """No op makes it, so a copy must say which IPU it starts on."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        return _ops().ipu_copy(self, dst, src)


class Constant(_HostMade):
    """Data that is fixed when the graph is built."""


class Variable(_HostMade):
    """A tensor that persists across runs, and that the host can read and write."""

    def __init__(
        self,
        value: Value,
        core: state.Variable,
        initial: np.ndarray,
        grouping: "ReplicaGrouping",
        retrieval_mode: str,
    ) -> None:
        super().__init__(value)
        self._core, self._initial = core, initial
        self._grouping, self._retrieval_mode = grouping, retrieval_mode

    @property
    def replica_grouping(self) -> "ReplicaGrouping":
        return self._grouping

    @property
    def retrieval_mode(self) -> str:
        return self._retrieval_mode

    @property
    def location_info(self) -> _LocationInfo:
        return _LocationInfo(self._core.value is not self._value, self._core.shards > 1)

    @property
    def shape_on_replica(self) -> Shape:
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        groups = self.replica_grouping.num_groups
        return self.shape if groups == 1 else (groups, *self.shape)


def constant(
    data: HostTensor,
    dtype: Optional[_DType] = None,
    name: Optional[str] = None,
    downcast: bool = True,
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> Constant:
    array = _snapshot(data, dtype, downcast, log2_scale=log2_scale, nan_on_overflow=nan_on_overflow)
    spec = Spec(array.shape, dtype or dtypes.dtype.as_dtype(array))
    graph = _open_graph()._core
    return Constant(Value(graph, spec, _scoped(name), from_host(array, spec.dtype)))


def graph_input(
    shape: Iterable[int],
    dtype: _DType,
    name: Optional[str] = None,
    by_ref: bool = False,
    meta_shape: Optional[Iterable[int]] = None,
) -> Tensor:
    graph = _open_graph()
    if graph is graph.main_graph:
        raise ValueError("The main graph has no inputs. Use a stream or a variable.")
    spec = _as_spec(shape, dtype, meta_shape)
    for call in graph._core.calls:
        call.fault = f"{graph.name} gained an input after this call. Add all its inputs first."
    value = graph._core.add_input(spec, _scoped(name))
    if by_ref:
        graph._core.by_ref.add(value)
    return Tensor(value)


def graph_output(t: Tensor) -> None:
    _open_graph()._core.add_output(_local_value(t))


def _open_graph() -> "Graph":
    graph = get_current_graph()
    graph.ir._require_open()
    return graph


def _as_tensor(value: Any, dtype: Optional[_DType] = None) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value, dtype)


def _local_value(t: Any) -> Value:
    """The value of a tensor that the current graph may use."""
    if not isinstance(t, Tensor):
        raise TypeError(f"Expected a Tensor, not {type(t).__name__}. Wrap it in popxl.constant.")
    graph = get_current_graph()
    if t not in graph:
        name = graph.name or "the main graph"
        raise ValueError(
            f"{t!r} is not in {name}. A graph takes outer tensors only as inputs: "
            "pass each as an argument, not by closure or inside a dict."
        )
    if isinstance(t, Variable) and t._core.value is not t._value:
        raise ValueError(f"{t!r} is a handle for the host. Load it from its remote buffer.")
    return t._value
