"""Ops on a few rows as single calls into small.c, which can be recorded and repeated.

Each gives None if its operands do not suit it.
"""

import functools
from typing import Any, List, Optional

import torch
from torch import Tensor

from . import compiled, rows


def _run(name: str, like: Tensor, operands: List[Tensor], *sizes: int) -> Optional[Tensor]:
    kernel = compiled.kernel("small", name)
    if not kernel or not all(t.dtype is torch.float32 and t.numel() for t in operands):
        return None
    out = like.new_empty(like.shape)
    kernel(*operands, out, *sizes)
    return out


def _by_rows(name: str, a: Tensor, b: Tensor) -> Optional[Tensor]:
    fits = a.is_contiguous() and b.is_contiguous() and a.shape[a.dim() - b.dim() :] == b.shape
    return _run(name, a, [a, b], a.numel(), b.numel()) if fits else None


add = functools.partial(_by_rows, "add")
multiply = functools.partial(_by_rows, "multiply")


def all_reduce(members: List[Tensor], group: Any, how: str = "add") -> Optional[Tensor]:
    total: Optional[Tensor] = members[0] if how == "add" and len(members) > 1 else None
    for member in members[1:]:
        total = None if total is None else add(total, member)
    return total


def gelu(x: Tensor, approximate: str = "none") -> Optional[Tensor]:
    if approximate == "tanh":
        return rows.gelu(x, approximate)
    return _run("exact_gelu", x, [x], x.numel()) if x.is_contiguous() else None


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Optional[Tensor]:
    fits = all(t.is_contiguous() for t in (x, weight, bias))
    return _run("layer_norm", x, [x, weight, bias, x.new_tensor(eps)], *x.shape) if fits else None


def rotate(x: Tensor, sin: Tensor, cos: Tensor) -> Optional[Tensor]:
    """For one token of each sequence."""
    (batch, length, heads, features), pairs = x.shape, sin.shape[-1]
    has_tables = all(t.is_contiguous() and t.shape == (batch, 1, pairs) for t in (sin, cos))
    if length > 1 or x.stride()[2:] != (features, 1) or not has_tables:
        return None
    return _run("rotate", x, [x, sin, cos], batch, heads, features, pairs, x.stride(0))
