"""Accumulators and optimiser steps. Factors are scalar operands."""

from typing import Callable, List, Tuple

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Op, Spec
from .specs import floating, like_first


def _update(name: str, run: Callable[..., Tensor]) -> Op:
    return Op(name, run, infer=like_first, mutates=1)


def _blend(t: Tensor, x: Tensor, keep: Tensor, take: Tensor, square: bool) -> Tensor:
    # One rounding at the end, however narrow the accumulator is.
    x = dtypes.widened(x)
    return t.copy_(keep * dtypes.widened(t) + take * (x * x if square else x))


ACCUMULATE = _update("accumulate", Tensor.add_)
#: `keep * t + take * x`, or the same with `x` squared.
BLEND = _update("blend", _blend)
SCALE = _update("accumulator_scale", lambda t, factor: t.copy_(dtypes.widened(t) * factor))
ZERO = _update("accumulator_zero", Tensor.zero_)
ASSIGN = _update("assign", Tensor.copy_)


def _adam_direction(
    first: Tensor, second: Tensor, eps: Tensor, *correction: Tensor, root: bool
) -> Tensor:
    """Return Adam's update. `correction` is the step and each 1 - beta, which rounds less."""
    moments = [first.to(second.dtype), second]
    for index, rate in enumerate(correction[1:]):
        step = correction[0].double().reshape(())
        moments[index] = moments[index] / (1 - (1 - rate.double()) ** step)
    mean, spread = moments
    return (mean / ((spread.sqrt() if root else spread) + eps)).to(second.dtype)


ADAM_DIRECTION = Op(
    "adam_updater", _adam_direction, infer=lambda first, second, *rest, root: [second]
)


def _lamb_step(
    weight: Tensor, direction: Tensor, r1: Tensor, r2: Tensor, rate: Tensor, limit: Tensor
) -> Tensor:
    trust = r1.sqrt().minimum(limit) / r2.sqrt()
    trust = trust.masked_fill((r1 == 0) | (r2 == 0) | (limit == 0), 1)
    return weight.copy_(dtypes.widened(weight) - rate * trust * dtypes.widened(direction))


#: LAMB's step: `r1` and `r2` are the squared norms of the weight and of the direction.
LAMB_STEP = _update("adam_var_update", _lamb_step)


def adamw(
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
    first.lerp_(grad.div_(divisor), 1 - betas[0])
    second.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    first_bias, second_bias = (1 - beta ** float(number) for beta in betas)
    spread = torch.div(second, second_bias, out=grad).sqrt_().add_(eps)
    weight.mul_(1 - float(rate) * decay).addcdiv_(first, spread, value=-float(rate) / first_bias)
    return weight, grad.zero_(), first, second


ADAMW = Op(
    "adamw",
    adamw,
    infer=lambda *operands, **attrs: operands[:4],
    mutates=4,
    host_operands=(4, 5),
    fast_only=True,
)


def _square_sum(t: Tensor) -> Tensor:
    # By rows, then in float64: one long float32 sum would lose the small elements.
    flat = t.reshape(-1)
    whole = flat.numel() // 1024 * 1024
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, 1024), dim=1, dtype=torch.float32)
    return (rows.double().square().sum() + flat[whole:].double().square().sum()).float()


def _square_sum_specs(t: Spec) -> List[Spec]:
    floating(t)
    return [Spec((), dtypes.float32)]


#: The sum of all squares, as a float32 scalar.
SQUARE_SUM = Op("lamb_square", _square_sum, infer=_square_sum_specs)
