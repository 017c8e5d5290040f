"""Products with int8 and int4 weights. A few rows read the codes as they are stored.

For many rows, arithmetic takes longer than reading, so the weights are decoded for PyTorch.
"""

from typing import Any, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir import dtypes
from ...ops.quantized import DEQUANTIZE, GROUP, QUANTIZED_MATMUL
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .launch import are_floats, blocks, launch
from .trial import Candidate, Case

_FEW_ROWS = 64
_DECODED_AT_ONCE = 1 << 26  # weights
_TILE = {"ROWS": 16, "OUTPUTS": 16, "GROUPS": 4}


def candidates() -> List[Candidate]:
    def has_rows(x: Operand, codes: Operand, *others: Operand) -> bool:
        return are_floats(x) and all(codes.shape)

    def has_few_rows(x: Operand, *others: Operand) -> bool:
        return has_rows(x, *others) and x.shape[0] <= _FEW_ROWS

    def gives_floats(codes: Operand, *others: Operand, to: dtypes.dtype = dtypes.float32) -> bool:
        return are_floats(Operand(codes.shape, to.storage))

    fused = Kernel("triton", QUANTIZED_MATMUL, _multiply, has_few_rows, capturable=True)
    decoding = Kernel("decoded", QUANTIZED_MATMUL, _decode_and_multiply, has_rows, capturable=True)
    return [
        Candidate(fused, _product_case),
        Candidate(decoding, _product_case),
        Candidate(Kernel("triton", DEQUANTIZE, _decode, gives_floats, capturable=True), _case),
    ]


def _multiply(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bias: Optional[Tensor] = None
) -> Tensor:
    out = x.new_empty((len(x), len(codes)))
    grid = [blocks(len(x), _TILE["ROWS"]) * blocks(len(codes), _TILE["OUTPUTS"])]
    grouped = x.unflatten(1, (-1, GROUP))
    launch("quantized.multiply", grid, grouped, codes, scales, offsets, bias, out, **_TILE)
    return out


def _decode(codes: Tensor, *factors: Tensor, to: dtypes.dtype = dtypes.float32) -> Tensor:
    outputs, groups, _ = codes.shape
    out = codes.new_empty((outputs, groups, GROUP), dtype=to.storage)
    grid = blocks(outputs, 8), blocks(groups, 8)
    launch("quantized.decode", grid, codes, *factors, out, OUTPUTS=8, GROUPS=8)
    return out.flatten(1)


def _decode_and_multiply(x: Tensor, *others: Tensor) -> Tensor:
    step, to = max(64, _DECODED_AT_ONCE // x.shape[1] // 64 * 64), dtypes.float_type(x)
    pieces = zip(*(t.split(step) for t in others))
    found = [F.linear(x, _decode(*piece[:3], to=to), *piece[3:]) for piece in pieces]
    return torch.cat(found, 1) if found[1:] else found[0]


def _case(sample: Sample, codes: Operand, *others: Operand, **attrs: Any) -> Case:
    limits, shape = torch.iinfo(codes.dtype), (19, 5)
    words = sample.integers(limits.min, limits.max + 1, *shape, codes.shape[2]).to(codes.dtype)
    return Case([words, *(sample.normal(torch.float16, *shape, 1) / n for n in (16, 2))], attrs)


def _product_case(sample: Sample, x: Operand, codes: Operand, *others: Operand) -> Case:
    matrix = _case(sample, codes).operands
    outputs, groups, _ = matrix[0].shape
    bias = [30 * sample.normal(x.dtype, outputs) for _ in others[2:]]
    return Case([sample.normal(x.dtype, 3, groups * GROUP), *matrix, *bias], {})
