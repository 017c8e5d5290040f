"""The trial of PyTorch's fused AdamW, whose private op may change with any release."""

from typing import Any, List

import torch

from .. import adamw
from ..comparing import Sample
from ..protocol import Operand
from .trial import Candidate, Case


def candidates() -> List[Candidate]:
    return [Candidate(kernel, _case) for kernel in adamw.kernels()]


def _case(sample: Sample, *operands: Operand, **attrs: Any) -> Case:
    """An early step at a large rate, so that the update and the decay show in the weights."""
    weight, grad, first, root = (sample.normal(x.dtype, 5, 37) for x in operands[:4])
    rate_number_and_divisor = (
        torch.full(x.shape, value, dtype=x.dtype) for x, value in zip(operands[4:], (0.5, 3, 2))
    )
    state = weight, grad, first, 0.01 + root.square() / 100
    settings = {"betas": (0.8, 0.9), "eps": 0.1, "decay": 0.3}  # No code is compiled for these.
    return Case([*state, *rate_number_and_divisor], settings)
