"""Choose the evenly spaced levels to which each group of weights is rounded, and round well."""

from functools import partial
from typing import Iterable, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

_REFITS = 3
_NARROWINGS = (1, 0.93, 0.86, 0.79)  # of a group's range
_LEAST_SPREAD = 0.01  # of the median
#: Each input's moment gains this share of itself and of the median, so that no text is trusted too
#: far. The mean would not do: a few inputs are so large that it drowns the rest.
_DAMPING = 0.3
_INPUTS_AT_ONCE = 64


class Grid(NamedTuple):
    """A code stands for `code * scale + offset`. Both are (rows, groups, 1)."""

    scales: Tensor
    offsets: Tensor

    def in_float16(self) -> "Grid":
        grid = Grid(self.scales.half(), self.offsets.half())
        if not all(factors.isfinite().all() for factors in grid):
            raise ValueError("it holds a weight that is not finite, or beyond the range of float16")
        return grid


def nearest_codes(groups: Tensor, grid: Grid, bits: int) -> Tensor:
    steps = (groups - grid.offsets).div_(grid.scales.float().clamp(min=1e-30))
    return steps.round_().clamp_(0, 2**bits - 1)


def spanning(groups: Tensor, bits: int) -> Grid:
    """From each group's least weight to its greatest."""
    offsets = groups.amin(-1, keepdim=True)
    return Grid((groups.amax(-1, keepdim=True) - offsets) / (2**bits - 1), offsets)


def refitted(groups: Tensor, bits: int) -> Grid:
    """With few levels, spanning the range is wasteful. This narrows it by least squares."""
    grid, means = spanning(groups, bits), groups.mean(-1, keepdim=True)
    for _ in range(_REFITS):
        grid, _ = _refit(groups, means, grid, bits)
    return grid


def searched(groups: Tensor, bits: int, importance: Optional[Tensor] = None) -> Grid:
    """Least squares stay near their start, so this takes the best of several starts.

    `importance` weighs the squared error of each place in each group.
    """
    shares = None if importance is None else importance / importance.sum(-1, keepdim=True)
    refit = partial(_refit, groups, _mean(groups, shares), bits=bits, shares=shares)
    (scales, offsets), half = spanning(groups, bits), (2**bits - 1) / 2
    starts = (Grid(scales * share, offsets + scales * half * (1 - share)) for share in _NARROWINGS)
    grids, gains = zip(*map(refit, starts))
    choice = torch.cat(gains, -1).argmax(-1, keepdim=True)
    return refit(Grid(*(torch.cat(factors, -1).gather(-1, choice) for factors in zip(*grids))))[0]


def _refit(
    groups: Tensor, means: Tensor, grid: Grid, bits: int, shares: Optional[Tensor] = None
) -> Tuple[Grid, Tensor]:
    """Return the grid that best suits this one's codes, and the sum of squares that it explains."""
    codes = nearest_codes(groups, grid, bits)
    middle = _mean(codes, shares)
    codes -= middle
    if shares is not None:
        codes, groups = codes.mul_(shares.sqrt()), (groups - means).mul_(shares.sqrt())
    spread = torch.linalg.vector_norm(codes, dim=-1, keepdim=True).square_()
    spread.clamp_(min=1e-8)  # Equal codes have none, but for the rounding of their mean.
    scales = codes.mul_(groups).sum(-1, keepdim=True) / spread
    return Grid(scales, means - scales * middle), scales.square() * spread


def _mean(groups: Tensor, shares: Optional[Tensor]) -> Tensor:
    if shares is None:
        return groups.mean(-1, keepdim=True)
    return (groups * shares).sum(-1, keepdim=True)


def input_spreads(blocks: Iterable[Tensor]) -> Tensor:
    """Return the size of each input's weights, given as blocks of (outputs, inputs).

    A trained model's largest inputs have its smallest weights, so those need the finest grid.
    Dividing by this gives it to them. It is at most 1, so no input overflows on being multiplied.
    """
    total = torch.tensor(1e-15)
    for rows in blocks:
        roots = rows.abs().sqrt_()  # A mean of roots is not swayed by a few large weights.
        total = total + roots.sum(1).clamp_(min=1e-30).reciprocal_() @ roots
    spreads = total.square_()
    spreads = spreads.clamp_(min=_LEAST_SPREAD * spreads.median()) / spreads.max()
    return spreads.clamp_(min=_LEAST_SPREAD**2)


class Compensation:
    """Rounds one input at a time, the largest first, and makes up for it in those that are left.

    This is GPTQ (Frantar and others, 2022).
    """

    def __init__(self, moments: Tensor) -> None:
        """`moments`, the sum of `x.T @ x` over typical inputs, is overwritten."""
        sizes = moments.diagonal()
        if not sizes.isfinite().all():
            raise ValueError("its inputs on the calibration data are not finite")
        self._order = order = sizes.argsort(stable=True)
        sizes += _DAMPING * (sizes + sizes[sizes > 0].median().nan_to_num()) + 1e-30
        # The outputs' error is the norm of `lower.T @ errors`, whose row k needs no earlier row.
        lower = torch.linalg.cholesky(moments[order[:, None], order])
        pivots = lower.diagonal().clone()
        self._feedback = lower.div_(pivots).T
        #: What each input's squared error costs, once the others have made up for it.
        self.importance = pivots.square()[order.argsort()]

    def round(self, weight: Tensor, grid: Grid, groups: Tensor, bits: int) -> Tensor:
        """Return an (outputs, inputs) weight on the grid. `groups` numbers each input's group."""
        order, feedback = self._order, self._feedback
        exact, own_groups = weight.T[order], groups[order].tolist()
        scales, offsets = (factors[..., 0].T.float().contiguous() for factors in grid)
        errors = torch.zeros_like(exact)
        for end in range(len(exact), 0, -_INPUTS_AT_ONCE):
            start = max(0, end - _INPUTS_AT_ONCE)
            targets = exact[start:end].addmm(feedback[start:end, end:], errors[end:])
            for k in reversed(range(start, end)):
                target = targets[k - start].addmv_(errors[k + 1 : end].T, feedback[k, k + 1 : end])
                own = Grid(scales[own_groups[k]], offsets[own_groups[k]])
                rounded = own.offsets.addcmul(nearest_codes(target, own, bits), own.scales)
                torch.sub(exact[k], rounded, out=errors[k])
        return exact.sub_(errors)[order.argsort()].T
