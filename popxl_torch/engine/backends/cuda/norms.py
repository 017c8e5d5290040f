"""RMSNorm and LayerNorm, and their gradients, each in one pass over the rows."""

from functools import partial
from typing import Any, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ...ops.reductions import LAYER_NORM, LAYER_NORM_GRADIENTS
from ...ops.rms_norm import RMS_NORM, RMS_NORM_GRADIENTS
from ..protocol import Kernel, Operand
from .launch import are_floats, blocks, launch, padded
from .trial import Candidate, few_rows

_WIDEST = 8192  # A row must fit in one program's registers.
_LEAST_SIZE = 1024  # elements for each program
_MOST_SUMS = 512  # partial sums of a weight's gradient


def candidates() -> List[Candidate]:
    def fits(x: Operand, *others: Operand, **attrs: float) -> bool:
        return are_floats(x, *others) and others[-1].shape == x.shape[-1:] <= (_WIDEST,)

    kernels = [
        Kernel("triton", RMS_NORM, _normalise, fits, capturable=True),
        Kernel("triton", LAYER_NORM, _normalise, fits, capturable=True),
        Kernel("triton", RMS_NORM_GRADIENTS, partial(_gradients, centred=False), fits),
        Kernel("triton", LAYER_NORM_GRADIENTS, partial(_gradients, centred=True), fits),
    ]
    return [Candidate(kernel, few_rows) for kernel in kernels]


def _sizes(features: int) -> Dict[str, Any]:
    width = padded(features)
    return {"ROWS": blocks(_LEAST_SIZE, width), "WIDTH": width, "num_warps": max(4, width // 512)}


def _normalise(
    x: Tensor, weight: Tensor, bias: Optional[Tensor] = None, *, eps: float, offset: float = 0.0
) -> Tensor:
    rows, sizes = x.reshape(-1, len(weight)), _sizes(len(weight))
    out, grid = rows.new_empty(rows.shape), [blocks(len(rows), sizes["ROWS"])]
    launch("norms.normalise", grid, rows, weight, bias, out, float(eps), float(offset), **sizes)
    return out.view(x.shape)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, *, centred: bool, eps: float, offset: float = 0.0
) -> Tuple[Tensor, ...]:
    rows, sizes = x.reshape(-1, len(weight)), _sizes(len(weight))
    programs = min(blocks(len(rows), sizes["ROWS"]), _MOST_SUMS)
    of_x = rows.new_empty(rows.shape)
    sums = rows.new_empty((1 + centred, programs, len(weight)), dtype=torch.float32)
    operands = grad.reshape(rows.shape), rows, weight, of_x, sums, float(eps), float(offset)
    launch("norms.gradients", [programs], *operands, CENTRED=centred, **sizes)
    return (of_x.view(x.shape), *(part.sum(0).to(x.dtype) for part in sums))
