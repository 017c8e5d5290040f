"""PyTorch's private fused AdamW, which makes one pass over memory on any device."""

import functools
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ..ops.updates import ADAMW, adamw
from .protocol import Kernel


def kernels() -> List[Kernel]:
    fused = Kernel("fused", ADAMW, _step, host_operands=(4,))  # Only the rate is a number.
    return [fused] if _has_fused_op() else []


@functools.lru_cache(maxsize=None)
def _has_fused_op() -> bool:
    try:
        state, scalars = (torch.ones(1) for _ in range(4)), [torch.ones(())] * 3
        _step(*state, *scalars, betas=(0.9, 0.9), eps=1.0, decay=0.0)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def _step(*operands: Tensor, betas: Tuple[float, float], eps: float, decay: float) -> Any:
    state, (rate, number, divisor) = operands[:4], operands[4:]
    if not all(tensor.is_contiguous() for tensor in state):  # The fused op ignores strides.
        return adamw(*operands, betas=betas, eps=eps, decay=decay)
    weights, grads, firsts, seconds = ([tensor] for tensor in state)
    torch._fused_adamw_(
        weights,
        grads,
        firsts,
        seconds,
        [],
        [number],
        lr=float(rate),
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )
    grads[0].zero_()
    return state
