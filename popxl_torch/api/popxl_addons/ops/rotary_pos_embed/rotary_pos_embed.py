"""Turns neighbouring pairs of features by angles that grow with the position."""

from typing import Any, Optional, Tuple

import numpy as np
import popxl
from popxl.ops._record import apply

from popxl_torch.engine.ops.products import ROTATE


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: Any = "float32"
) -> Tuple[np.ndarray, np.ndarray]:
    """The sines and cosines, each (seq_len, rotary_dim / 2)."""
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
    return apply(ROTATE, t, sin, cos)
