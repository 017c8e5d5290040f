"""Add a product in half precision to a float32 total, without rounding it first."""

from typing import List

import torch
from torch import Tensor

from ...ops.products import MATMUL_INTO
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .launch import HALVES
from .trial import Candidate, Case


def candidates() -> List[Candidate]:
    def widens(total: Operand, a: Operand, b: Operand) -> bool:
        return total.dtype is torch.float32 and a.dtype is b.dtype in HALVES

    return [Candidate(Kernel("unrounded", MATMUL_INTO, add_product, widens), _case)]


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is total.dtype:
        return total.addmm_(a, b)
    return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def _case(sample: Sample, total: Operand, a: Operand, b: Operand) -> Case:
    factors = sample.normal(a.dtype, 8, 24).T, sample.normal(b.dtype, 8, 40)
    return Case([sample.normal(total.dtype, 24, 40), *factors], {})
