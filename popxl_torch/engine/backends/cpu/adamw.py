"""One AdamW step, in one pass over memory."""

import functools
from typing import List, Tuple

import torch
from torch import Tensor


@functools.lru_cache(maxsize=None)
def has_fused_kernel() -> bool:
    try:
        state = [torch.ones(1) for _ in range(4)]
        _fused(state, torch.ones(()), torch.ones(()), 1.0, (0.9, 0.9), 1.0, 0.0)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def _fused(
    state: List[Tensor],
    number: Tensor,
    divisor: Tensor,
    rate: float,
    betas: Tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    weights, grads, firsts, seconds = ([tensor] for tensor in state)
    torch._fused_adamw_(
        weights,
        grads,
        firsts,
        seconds,
        [],
        [number],
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def step(
    weight: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    rate: Tensor,
    number: Tensor,
    divisor: Tensor,
    *,
    betas: Tuple[float, float],
    eps: float,
    decay: float,
) -> Tuple[Tensor, ...]:
    """Apply `grad / divisor` as step `number`, counted from 1, and leave `grad` zero."""
    state = [weight, grad, first, second]
    if has_fused_kernel() and all(tensor.is_contiguous() for tensor in state):
        _fused(state, number, divisor, float(rate), betas, eps, decay)
    else:
        first.lerp_(grad.div_(divisor), 1 - betas[0])
        second.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        first_bias, second_bias = (1 - beta ** float(number) for beta in betas)
        spread = torch.div(second, second_bias, out=grad).sqrt_().add_(eps)
        weight.mul_(1 - float(rate) * decay).addcdiv_(
            first, spread, value=-float(rate) / first_bias
        )
    grad.zero_()
    return tuple(state)
