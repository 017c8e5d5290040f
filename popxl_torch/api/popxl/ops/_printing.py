"""Printing tensors while a program runs."""

from typing import Optional

from popxl_torch.engine.ops import printing as engine

from ..tensor import Tensor, _local_value
from ._record import apply


def print_tensor(
    t: Tensor,
    title: Optional[str] = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Write `t` to standard error on each execution. Only the result's gradient is printed."""
    if float_format not in engine.FLOAT_FORMATS:
        raise ValueError(f"float_format is one of {list(engine.FLOAT_FORMATS)}: {float_format!r}.")
    style = engine.Style(
        _local_value(t).dtype,
        summarise_threshold,
        edge_items,
        max_line_width,
        digits,
        float_format,
        separator,
        open_bracket + close_bracket,
    )
    if any(len(mark) != 1 for mark in (separator, open_bracket, close_bracket)):
        raise ValueError("separator, open_bracket and close_bracket are one character each.")
    title = title or f"print_{t.name}"
    return apply(engine.PRINT, t, title=title, style=style, value=print_self, grad=print_gradient)
