"""Attention for training and scoring, in any form, without holding a row's scores."""

from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ...ops.attention import ATTENTION, ATTENTION_GRADIENTS_GIVEN_OUTPUT
from ...ops.random import Mask
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .cache import WIDEST_HEAD, pipelining
from .launch import are_floats, blocks, launch, padded
from .trial import Candidate, Case

_SAVED = 3  # operands of the backward pass that precede the forward pass's


class Pair(NamedTuple):
    """A forward and a backward kernel. One reads the other's statistics, so they share a trial."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    accepts: Callable[..., bool]
    host_operands: Tuple[int, ...]

    def candidates(self) -> List[Candidate]:
        name, forward, backward, accepts, on_host = self
        first = Kernel(name, ATTENTION, forward, accepts, host_operands=on_host)
        second = Kernel(
            name,
            ATTENTION_GRADIENTS_GIVEN_OUTPUT,
            backward,
            lambda *operands, **attrs: accepts(*operands[_SAVED:], **attrs),
            host_operands=tuple(place + _SAVED for place in on_host),
        )

        def second_case(sample: Sample, *operands: Operand, **attrs: Any) -> Case:
            return self._case(sample, *operands[_SAVED:], **attrs)

        family = ATTENTION.name
        return [Candidate(first, self._case, family), Candidate(second, second_case, family)]

    def _case(self, sample: Sample, q: Operand, k: Operand, *others: Operand, **attrs: Any) -> Case:
        """Two rows of two segments, under a window that is shorter than the second."""
        features, length, heads = q.shape[3], 48, 2
        key_heads = 1 if k.shape[2] < q.shape[2] else heads
        qkv = [
            sample.normal(q.dtype, 2, length, n, features) for n in (heads, key_heads, key_heads)
        ]
        segments = (torch.arange(length) >= torch.tensor([[5], [11]])).int()
        scalars = torch.tensor(29).int(), torch.tensor(features**-0.5), torch.tensor([3, 5])
        bias = [sample.normal(q.dtype, 5, heads), sample.integers(0, 5, 9)] if others[6:] else []
        operands = [
            sample.normal(q.dtype, *qkv[0].shape),
            *qkv,
            segments,
            segments,
            *scalars,
            *bias,
        ]
        plain = partial(both_ways, ATTENTION.run, ATTENTION_GRADIENTS_GIVEN_OUTPUT.run)
        own = partial(both_ways, self.forward, self.backward)
        return Case(operands, attrs, plain, own, [place + 1 for place in self.host_operands])


def both_ways(
    forward: Any, backward: Any, grad: Tensor, *operands: Tensor, **attrs: Any
) -> List[Tensor]:
    """Return attention's result, and then its gradients."""
    out, statistics = forward(*operands, **attrs)
    return [out, *backward(out, grad, statistics, *operands, **attrs)]


def candidates() -> List[Candidate]:
    def fits(q: Operand, k: Operand, *others: Operand, **attrs: Any) -> bool:
        return are_floats(q, k) and q.shape[3] <= WIDEST_HEAD

    return Pair("triton", _attend, _gradients, fits, ATTENTION.host_operands).candidates()


def _attend(*operands: Tensor, **attrs: Any) -> Tuple[Tensor, Tensor]:
    q, (tensors, scalars, constants) = operands[0], _arguments(operands, **attrs)
    batch, length, heads, _ = q.shape
    out = q.new_empty(q.shape)
    statistics = q.new_empty((2, batch, heads, length), dtype=torch.float32)
    constants.update(_tiles(q, is_backward=False))
    grid = blocks(length, constants["OWN"]), heads, batch
    launch("attention.attend", grid, *tensors, out, statistics, *scalars, **constants)
    return out, statistics


def _gradients(
    out: Tensor, grad: Tensor, statistics: Tensor, *operands: Tensor, **attrs: Any
) -> Tuple[Tensor, ...]:
    (q, k, _), (tensors, scalars, constants) = operands[:3], _arguments(operands, **attrs)
    of_q, of_k, of_v = (t.new_empty(t.shape) for t in operands[:3])
    saved, table = (statistics, grad, statistics.new_empty(statistics.shape[1:])), tensors[5]
    constants.update(_tiles(q, is_backward=True))

    grid = blocks(q.shape[1], constants["OWN"]), q.shape[2], len(q)
    sums = None if table is None else statistics.new_empty((len(q), grid[0], *table.shape))
    buckets = 1 if table is None else padded(len(table))
    arguments = *tensors, out, *saved, of_q, sums, *scalars
    launch("attention.of_queries", grid, *arguments, BUCKETS=buckets, **constants)

    grid = blocks(k.shape[1], constants["OWN"]), k.shape[2], len(k)
    launch("attention.of_keys", grid, *tensors, *saved, of_k, of_v, *scalars, **constants)
    return (of_q, of_k, of_v, *([] if sums is None else [sums.sum((0, 1)).to(q.dtype)]))


def _arguments(
    operands: Sequence[Tensor], causal: bool, rate: float
) -> Tuple[List[Any], List[Any], Dict[str, Any]]:
    """Return the tensors, the scalars and the constants that all three kernels take."""
    window, scale, seed, *bias = operands[5:]
    scalars = [min(int(window), operands[0].shape[1]), float(scale), *Mask.of(seed, rate)]
    return [*operands[:5], *(bias or (None, None))], scalars, {"CAUSAL": causal, "DROPS": rate > 0}


def _tiles(q: Tensor, is_backward: bool) -> Dict[str, int]:
    """Return the largest tiles that were found to fit in registers, and in 99 KiB shared memory."""
    width = padded(q.shape[3], 16)
    if q.dtype is torch.float32:
        own, other = 16, 16
    else:
        own, other = 32 if is_backward and width != 128 else 64, 32
    warps = 8 if width > (64 if is_backward else 128) else 4
    sizes = {"OWN": own, "OTHER": other, "WIDTH": width}
    return {**sizes, "num_warps": warps, **pipelining(q)}
