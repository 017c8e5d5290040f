"""Turns neighbouring pairs of features by angles that grow with the position."""

from typing import Any, Optional, Tuple

import numpy as np
import popxl
import torch
from popxl.ops._record import apply

from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ops.products import ROTATE

_ROUNDING = 0.01  # above what rounding a right table to float16 does to one step


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: Any = "float32"
) -> Tuple[np.ndarray, np.ndarray]:
    """The sines and cosines, each (seq_len, rotary_dim / 2)."""
    if rotary_dim % 2:
        raise ValueError(f"rotary_dim must be even, not {rotary_dim}.")
    angles = np.outer(
        np.arange(seq_len), float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    )
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: popxl.dtype = popxl.float32
) -> Tuple[popxl.Tensor, popxl.Tensor]:
    sin, cos = trig_tables(seq_len, rotary_dim, base)
    return popxl.constant(sin, dtype, "sin"), popxl.constant(cos, dtype, "cos")


def rotary_pos_embed(
    t: popxl.Tensor, sin: popxl.Tensor, cos: popxl.Tensor, rotary_dim: Optional[int] = None
) -> popxl.Tensor:
    """`t` is (batch, seq, heads, features). Features from `rotary_dim` onward are copied."""
    if t.rank != 4:
        raise ValueError(f"Expected (batch, seq, heads, features), not {t!r}.")
    batch, length, _, features = t.shape
    width = rotary_dim or features
    if width % 2 or width > features:
        raise ValueError(f"rotary_dim must be even and at most {features}, not {width}.")
    table = (length, width // 2)
    if sin.shape != cos.shape or sin.shape not in (table, (1, *table), (batch, *table)):
        raise ValueError(f"The tables must be {table}, or that for each of the batch, not {sin!r}.")
    rotated = apply(ROTATE, t, sin, cos)
    _warn_of_rounded_angles(sin, cos)
    return rotated


def _warn_of_rounded_angles(sin: popxl.Tensor, cos: popxl.Tensor) -> None:
    """Each row of a constant table should turn as far from the last as the second from the first.

    Float16 angles do so only in the first column, where they are whole numbers.
    """
    sines, cosines = sin._value.data, cos._value.data
    is_exact_enough = sin.dtype in (popxl.float16, popxl.float32)
    if sines is None or cosines is None or sin.rank != 2 or len(sin) < 3 or not is_exact_enough:
        return
    turns = torch.complex(cosines.float(), sines.float())
    steps = turns[1:] * turns[:-1].conj()
    errors = (steps - steps[0]).abs().amax(0)
    if errors[0] <= _ROUNDING < errors.max():
        warn(
            f"The angles of these tables are off by up to {errors.max():.2f}, as if computed in "
            "float16. Compute them in float32 or wider and then cast, as trig_tables does."
        )
