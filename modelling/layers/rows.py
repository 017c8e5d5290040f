"""Positions and segments, which say how a flat list of tokens makes up a batch's rows."""

from typing import Optional, Tuple

import popxl
from popxl import Tensor, ops


def segments_of(
    tokens: int, positions: Optional[Tensor], segments: Optional[Tensor], prefix: str = ""
) -> Tensor:
    """(batch, length), and by default one segment a row. `prefix` starts the arguments' names.

    Heads are counted from what the rows leave over, so a wrong shape would otherwise go unnoticed.
    """
    shape: Tuple[int, ...] = (1, tokens)
    for name, t in (("positions", positions), ("segments", segments)):
        if t is None:
            continue
        if t.rank != 2 or t.nelms != tokens or t.dtype.is_floating_point:
            raise ValueError(
                f"{prefix}{name} must be integers of shape (batch, length), one for each of the "
                f"{tokens} tokens, not {t.dtype} of shape {t.shape}."
            )
        if positions is not None and t.shape != positions.shape:
            raise ValueError(
                f"{prefix}segments has shape {t.shape}, but {prefix}positions {positions.shape}."
            )
        shape = t.shape
    return ops.init(shape, popxl.int32) if segments is None else segments


def check_positioned(positions: Optional[Tensor], segments: Optional[Tensor]) -> None:
    if positions is None and segments is not None:
        raise ValueError("Segments need positions, which start again in each of them.")


def check_paired(segments: Optional[Tensor], source_segments: Optional[Tensor]) -> None:
    """Beside a default of 0, an attention mask as segments would show a token only the padding."""
    if (segments is None) != (source_segments is None):
        raise ValueError(
            "Give both segments and source_segments, or neither: "
            "a token sees the source that has its own segment."
        )
