"""Element types, and how each is held on the host and in PyTorch."""

import builtins
from typing import Any, ClassVar, Dict, Optional

import numpy as np
import torch


class dtype:
    """An element type. Instances are singletons."""

    _by_name: ClassVar[Dict[str, "dtype"]] = {}

    def __init__(self, name: str, storage: Optional[torch.dtype], host: str = "") -> None:
        self._name, self._storage, self._host = name, storage, np.dtype(host or name)
        self._by_name[name] = self

    @property
    def name(self) -> str:
        return self._name

    @property
    def storage(self) -> torch.dtype:
        if self._storage is None:
            raise self._unsupported()
        return self._storage

    @property
    def is_int(self) -> builtins.bool:
        return self._host.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        return self._host.kind == "f"

    @property
    def is_complex(self) -> builtins.bool:
        return self._host.kind == "c"

    @property
    def is_signed(self) -> builtins.bool:
        return self._host.kind in "ifc"

    @classmethod
    def from_name(cls, name: str) -> "dtype":
        name = {"half": "float16", "float": "float32", "double": "float64"}.get(name, name)
        if name == "bfloat16":
            raise ValueError("PopXL has no dtype for bfloat16. Convert to float16 or float32.")
        if name not in cls._by_name:
            raise ValueError(f"PopXL has no dtype for {name}.")
        return cls._by_name[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> "dtype":
        if isinstance(type_value, cls):
            return type_value
        if isinstance(type_value, (np.ndarray, np.generic, torch.Tensor)):
            type_value = type_value.dtype
        if type_value is float:
            return float32
        if isinstance(type_value, torch.dtype):
            return cls.from_name(str(type_value).split(".")[1])
        if isinstance(type_value, str):
            return cls.from_name(type_value)
        is_numpy_type = isinstance(type_value, type) and issubclass(type_value, np.generic)
        if is_numpy_type or isinstance(type_value, np.dtype) or type_value is builtins.bool:
            return cls.from_name(np.dtype(type_value).name)
        raise ValueError(f"PopXL has no dtype for {type_value!r}.")

    def as_numpy(self) -> Any:
        if self._storage is None:
            raise self._unsupported()
        return self._host.type

    def as_torch(self) -> torch.dtype:
        if self in (uint16, uint32, uint64, float8_143, float8_152):
            raise TypeError(f"PyTorch cannot compute with {self.name}.")
        return self.storage

    def _unsupported(self) -> Exception:
        return NotImplementedError(f"{self.name} needs Graphcore's SDK. Here, use float16.")

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = dtype("bool", torch.bool)
int8 = dtype("int8", torch.int8)
int16 = dtype("int16", torch.int16)
int32 = dtype("int32", torch.int32)
int64 = dtype("int64", torch.int64)
uint8 = dtype("uint8", torch.uint8)
# PyTorch cannot add, compare or index with its wider unsigned types.
uint16 = dtype("uint16", torch.int32)
uint32 = dtype("uint32", torch.int64)
uint64 = dtype("uint64", torch.int64)
# These two can be named, but nothing here holds or computes with them.
float8_143 = dtype("float8_143", None, host="float16")
float8_152 = dtype("float8_152", None, host="float16")
float16 = dtype("float16", torch.float16)
float32 = dtype("float32", torch.float32)
float64 = dtype("float64", torch.float64)
complex64 = dtype("complex64", torch.complex64)
complex128 = dtype("complex128", torch.complex128)
# Not in the SDK, so fast mode only. NumPy has no such type, so its host arrays are float32.
bfloat16 = dtype("bfloat16", torch.bfloat16, host="float32")


def float_type(tensor: torch.Tensor) -> dtype:
    """Return the element type of a floating-point tensor, which may be bfloat16."""
    return bfloat16 if tensor.dtype is torch.bfloat16 else dtype.as_dtype(tensor)


def is_uniform(array: np.ndarray) -> builtins.bool:
    """Return whether `array` is one broadcast element, which stands for unallocated data."""
    return array.size > 1 and all(s == 0 or n == 1 for s, n in zip(array.strides, array.shape))


def from_host(array: np.ndarray, element: dtype) -> torch.Tensor:
    """Copy a host array into a tensor. A uniform array stays unallocated."""
    if is_uniform(array):
        return from_host(np.asarray(array.flat[0]), element).expand(array.shape)
    unsigned = array.dtype.kind == "u"
    copy = np.array(array, dtype=np.int64 if unsigned else None, order="C")
    return torch.from_numpy(copy).to(element.storage)


def to_host(tensor: torch.Tensor, element: dtype) -> np.ndarray:
    """Return a tensor as a host array, which may share its memory."""
    tensor = tensor.float() if element is bfloat16 else tensor
    return tensor.cpu().numpy().astype(element.as_numpy(), copy=False)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Convert to a floating-point type of 32 bits or more that holds the tensor's values."""
    least = torch.float32 if tensor.is_floating_point() else torch.float64
    return tensor.to(torch.promote_types(tensor.dtype, least))


def poison(element: dtype) -> torch.Tensor:
    """Return a scalar that makes a read of undefined memory show in the results."""
    if element.is_floating_point:
        return torch.tensor(float("nan"), dtype=element.storage)
    value = np.iinfo(element.as_numpy()).max // 3 if element.is_int else 1
    return torch.tensor(value, dtype=element.storage)
