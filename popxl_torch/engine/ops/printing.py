"""An op that prints its operand, or its gradient, to standard error."""

import sys
from typing import Any, List, NamedTuple

import numpy as np
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Node, Op, Result, Value
from .specs import like_first

FLOAT_FORMATS = {"auto": "g", "none": "g", "fixed": "f", "scientific": "e"}


class Style(NamedTuple):
    dtype: dtypes.dtype
    threshold: int  # more elements than this are summarised; 0 for never
    edge_items: int
    line_width: int  # 0 for no limit
    digits: int
    float_format: str
    separator: str
    brackets: str

    def text(self, t: Tensor) -> str:
        number = f"{{:.{self.digits}{FLOAT_FORMATS[self.float_format]}}}"
        text = np.array2string(
            dtypes.to_host(t, self.dtype),
            max_line_width=self.line_width or sys.maxsize,
            separator=self.separator,
            formatter={"float_kind": number.format},
            threshold=self.threshold or sys.maxsize,
            edgeitems=self.edge_items,
        )
        return text.translate(str.maketrans("[]", self.brackets))


def _print(t: Tensor, title: str, style: Style, value: bool, grad: bool) -> Tensor:
    if value:
        print(f"{title}: {style.text(t)}", file=sys.stderr, flush=True)
    return t


def _print_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    if not node.attrs["grad"]:
        return [grad]
    title, style = f"{node.attrs['title']}_gradient", node.attrs["style"]
    return [tape(PRINT, grad, title=title, style=style, value=True, grad=False)]


PRINT: Op = Op("print_tensor", _print, _print_gradient, like_first, Result.VIEW, has_effects=True)
