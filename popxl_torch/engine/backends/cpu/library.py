"""Calls into the compiled C kernels. Each entry point is `int f(const int64_t *args)`."""

import ctypes
import struct
from contextvars import ContextVar
from typing import Any, List, NamedTuple, Optional, Sequence, Union

import torch
from torch import Tensor

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as vectors.h numbers them

#: A tensor stands for its address, and None for a null pointer.
Argument = Union[Tensor, int, None]


class Sizes(NamedTuple):
    """The constants of vectors.h and of the instruction set's header."""

    lanes: int
    tile_rows: int
    tile_columns: int
    block_depth: int
    panel_width: int
    most_features: int
    query_block: int


class Call(NamedTuple):
    name: str
    arguments: Sequence[Argument]


#: While it holds a list, each call that this thread makes is appended to it.
recorded_calls: ContextVar[Optional[List[Call]]] = ContextVar("recorded_calls", default=None)


class Library:
    def __init__(self, functions: Any) -> None:
        self._functions = functions
        sizes = torch.empty(len(Sizes._fields), dtype=torch.int64, device="cpu")
        self.call("sizes", sizes)
        self.sizes = Sizes(*sizes.tolist())

    def call(self, name: str, *arguments: Argument) -> int:
        """Call an entry point with the thread count and `arguments`. It returns 0 on success."""
        calls = recorded_calls.get()
        if calls is not None:
            calls.append(Call(name, arguments))
        packed = struct.pack(f"{len(arguments) + 1}q", torch.get_num_threads(), *words(arguments))
        return getattr(self._functions, name)(packed)

    def has(self, name: str) -> bool:
        return hasattr(self._functions, name)

    def address(self, name: str) -> int:
        return ctypes.cast(getattr(self._functions, name), ctypes.c_void_p).value or 0

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        """Do `target.copy_(source)` for one shape and type, in a way that can be recorded."""
        size = source.element_size()
        axes = zip(source.shape, source.stride(), target.stride())
        numbers = [n for length, old, new in axes for n in (length, old * size, new * size)]
        self.call("copy", source, target, size, source.dim(), *numbers)
        return target

    def contiguous(self, t: Tensor) -> Tensor:
        """Return `t.contiguous()`, in a way that can be recorded."""
        return t if t.is_contiguous() else self.copy(t, t.new_empty(t.shape))

    def contiguous_tokens(self, t: Tensor) -> Tensor:
        """Make each token contiguous, in (tokens, heads, features)."""
        return t if t.stride()[1:] == (t.shape[2], 1) else self.contiguous(t)


def words(arguments: Sequence[Any]) -> List[int]:
    return [a if type(a) is int else 0 if a is None else a.data_ptr() for a in arguments]


def double(value: float) -> int:
    """Return the word that C reads as this double."""
    return struct.unpack("q", struct.pack("d", value))[0]
