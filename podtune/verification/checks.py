"""How a difference is measured, and how much of one each precision is allowed."""

import math
from typing import Iterable, NamedTuple, Optional

import torch
from torch import Tensor

#: How many times the reference's own response to rounding is allowed, and the most ever.
_HEADROOM, _LARGEST_TOLERANCE = 6, 0.7


class Tolerances(NamedTuple):
    """The smallest tolerances, which `tolerance` may widen."""

    output: float
    gradient: float
    loss: float


TOLERANCES = {
    "float32": Tolerances(1e-4, 1e-3, 1e-4),
    "float16": Tolerances(5e-3, 1e-2, 5e-3),
    "bfloat16": Tolerances(3e-2, 6e-2, 2e-2),
}


class Check(NamedTuple):
    part: str  # a layer, or a program
    quantity: str
    difference: float  # infinite if ours is not finite
    tolerance: float
    tensor: Optional[str] = None  # the worst, where there are several

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


def worst(checks: Iterable[Check]) -> Check:
    """Return the check that uses most of its tolerance."""
    return max(checks, key=lambda check: check.difference / check.tolerance)


def tolerance(least: float, sensitivity: float) -> float:
    """Widen a tolerance by `sensitivity`: how far rounding moves the reference itself.

    No fixed figure suits all models: Pythia's last layers magnify an error a thousand times.
    """
    return min(max(least, _HEADROOM * sensitivity), _LARGEST_TOLERANCE)


def relu_allowance(activations: int, precision: str) -> float:
    """Return the extra gradient tolerance for ReLUs that rounding may flip.

    That is too rare for one disturbance of the reference to be sure to show it.
    """
    expected_switches = activations * torch.finfo(getattr(torch, precision)).eps
    return 3 / math.sqrt(activations) if expected_switches > 1e-3 else 0.0


def difference(ours: Tensor, theirs: Tensor) -> float:
    """Return the norm of the error, relative to that of the reference."""
    return _ratio(_size(ours - theirs), _size(theirs))


def scalar_difference(ours: float, theirs: float) -> float:
    return _ratio(abs(ours - theirs), abs(theirs))


def token_difference(ours: Tensor, theirs: Tensor) -> float:
    """Return `difference`, after scaling each token's vector to count alike.

    Trained models make the first token a hundred times larger, which would hide the others.
    """
    sizes = theirs.norm(dim=-1, keepdim=True).clamp(min=torch.finfo().tiny)
    return difference(ours / sizes, theirs / sizes)


def logit_difference(ours: Tensor, theirs: Tensor) -> float:
    """Return the typical error in a logit, relative to the typical distance between two.

    A shift of all of a token's logits is no error. The distance is a median, because ids that were
    never trained may lie a thousand below the rest.
    """
    error = ours - theirs
    error = (error - error.mean(-1, keepdim=True)).square().mean().sqrt()
    spread = (theirs - theirs.roll(1, -1)).abs().median()
    return _ratio(float(error), float(spread))


def _size(t: Tensor) -> float:
    return math.sqrt(t.square().sum())


def _ratio(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    return error / size if math.isfinite(error + size) and size else math.inf
