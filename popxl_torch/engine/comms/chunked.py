"""Collectives in chunks, and the products that overlap with them. Only the compiler makes these.

The result of a collective here is no tensor. Only the ops beside it read it.
"""

import functools
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
from torch import Tensor

from ..ir.dtypes import dtype
from ..ir.graph import Op, Result, Shape
from .ring import Gathering, Ring, Term, reduce_scatter

_Matmul = Callable[..., Tensor]  # the kernel of the product that a step here has absorbed


def multiply_gathered(
    gathering: Gathering,
    b: Tensor,
    bias: Optional[Tensor] = None,
    *,
    rows: int,
    to: dtype,
    matmul: _Matmul,
) -> Tensor:
    """Multiply the first `rows` rows of a running all-gather by `b`, as each chunk arrives."""
    product = b.new_empty((rows, b.shape[1]), dtype=to.storage)
    for start, run in gathering.arrivals():
        first = start // len(b)
        a = run.view(-1, len(b))[: max(rows - first, 0)]
        if len(a):
            product[first : first + len(a)] = matmul(a, b, bias, to=to)
    return product


START_GATHER = Op(
    "start_gather", lambda ring, members, group: Gathering(ring, members), collective=True
)
GATHERED = Op("gathered", lambda started, shape: started.whole().view(shape), result=Result.VIEW)
PRODUCT_AS_GATHERED = Op("product_as_gathered", multiply_gathered)


def _term(*operands: Tensor, matmuls: Sequence[_Matmul], to: dtype) -> Term:
    """Return a lazy, flat sum of products and then of plain tensors, each padded with zeros."""
    products = len(matmuls)
    pairs = list(zip(matmuls, operands[: 2 * products : 2], operands[1 : 2 * products : 2]))
    plain = [t.reshape(-1) for t in operands[2 * products :]]

    def between(start: int, stop: int) -> Tensor:
        parts = [t[start:stop] for t in plain]
        for matmul, a, b in pairs:
            rows = a[start // b.shape[1] : stop // b.shape[1]]
            parts.append((matmul(rows, b, to=to) if len(rows) else rows).reshape(-1))
        return functools.reduce(torch.add, (_padded(part, stop - start) for part in parts))

    return between


def _padded(flat: Tensor, size: int) -> Tensor:
    return torch.cat([flat, flat.new_zeros(size - len(flat))]) if len(flat) < size else flat


def _reduce_scatter(
    ring: Ring, members: List[Term], group: Any, chunk: int, to: dtype
) -> Dict[int, Tensor]:
    return reduce_scatter(ring, members, chunk, to.storage)


def _own(chunks: Dict[int, Tensor], position: Tensor, shape: Shape) -> Tensor:
    return chunks[int(position)].view(shape)


#: Computes nothing yet, and so must come straight before the reduce-scatter that asks for it.
TERM = Op("term", _term)
REDUCE_SCATTER = Op("reduce_scatter", _reduce_scatter, collective=True)
SCATTERED = Op("scattered", _own, host_operands=(1,))
