"""Packs four codes into each uint16, the first in the top bits, and unpacks them again."""

from typing import Tuple

import numpy as np
import popxl
import torch
from popxl.ops._record import apply
from popxl.tensor import _local_value

from popxl_torch.engine.ir.graph import Op, Spec
from popxl_torch.engine.ir.notices import warn

_SHIFTS = (12, 8, 4, 0)
_LARGEST_CODE = 15


def group_quantize_compress_numpy(
    t: np.ndarray, group_size: int, dim: int
) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move `dim` last and cut it into groups. Returns the packed codes, scales and biases.

    They are shaped (..., groups, group_size / 4) and twice (..., groups, 1).
    """
    moved = np.moveaxis(np.asarray(t), dim, -1)
    groups = moved.reshape(*moved.shape[:-1], _group_count(moved.shape[-1], group_size), group_size)
    with np.errstate(all="ignore"):
        bias, top = (f(groups, -1, keepdims=True).astype(np.float16) for f in (np.min, np.max))
        scale = (top - bias) / np.float16(_LARGEST_CODE)
        if not np.isfinite(scale).all():
            raise ValueError("Only finite values, whose range float16 holds, can be quantised.")
        codes = np.where(scale == 0, 0, np.round((groups - bias) / scale)).astype(np.int32)
    if codes.size and not 0 <= codes.min() <= codes.max() <= _LARGEST_CODE:
        warn(
            "A group is too narrow for its float16 scale and bias, so a code overflows into its "
            "neighbours. Convert the weights to float16 first, or use larger groups."
        )
    quartets = codes.reshape(*codes.shape[:-1], group_size // 4, 4)
    return (quartets << np.array(_SHIFTS)).sum(-1).astype(np.uint16), scale, bias


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int
) -> np.ndarray:
    """`code * scale + bias` in float16, with the groups merged and moved back to `dim`."""
    operands = (np.array(t, np.int32), np.array(group_scale), np.array(group_bias))
    return _decompress(*map(torch.from_numpy, operands), dim=dim).numpy()


def group_quantize_decompress(
    t: popxl.Tensor, group_scale: popxl.Tensor, group_bias: popxl.Tensor, dim: int = -1
) -> popxl.Tensor:
    """The float16 matrix that uint16 `(rows, groups, group_size / 4)` holds. Has no gradient."""
    if len(_local_value(t).shape) != 3 or t.dtype is not popxl.uint16:
        raise ValueError(f"Packed data is uint16 (rows, groups, group_size / 4), unlike {t!r}.")
    for factor in (group_scale, group_bias):
        if _local_value(factor).shape not in (t.shape[:2], (*t.shape[:2], 1)):
            raise ValueError(f"{factor!r} needs one value for each of the groups, {t.shape[:2]}.")
    if dim not in (-2, -1, 0, 1):
        raise ValueError(f"The result is a matrix, so dim cannot be {dim}.")
    if {group_scale.dtype, group_bias.dtype} != {popxl.float16}:
        warn(
            "The SDK probably cannot run four-bit weights in float32: its kernel unpacks to "
            "float16. Use float16 as the model's precision, and so for the scales and biases."
        )
    return apply(_DECOMPRESS, t, group_scale, group_bias, dim=dim)


def _group_count(length: int, group_size: int) -> int:
    if group_size < 4 or group_size % 4 or length % group_size:
        raise ValueError(
            f"group_size must be a positive multiple of 4 that divides {length}, not {group_size}."
        )
    return length // group_size


def _decompress(
    packed: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, *, dim: int
) -> torch.Tensor:
    codes = torch.stack([(packed >> shift) & _LARGEST_CODE for shift in _SHIFTS], -1).flatten(-2)
    scale, bias = (factor.half().reshape(*packed.shape[:-1], 1) for factor in (scale, bias))
    return (codes.half() * scale + bias).flatten(-2).movedim(-1, dim).contiguous()


def _matrix(packed: Spec, *factors: Spec, dim: int) -> Tuple[Spec]:
    rows, groups, words = packed.shape
    shape = (rows, groups * words * 4)
    return (Spec(shape if dim % 2 else shape[::-1], popxl.float16),)


_DECOMPRESS = Op("group_quantize_decompress", _decompress, infer=_matrix, needs_hardware=True)
