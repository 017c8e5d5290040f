"""The fused head: what a cross-entropy needs of `x @ weight.T + bias`, in chunks of classes.

Only labelled rows are computed. Logits are kept for the backward pass up to a budget, and
computed again beyond it.
"""

from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Tuple, Type

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, Spec, Value
from . import products

KEPT_LOGITS = 1 << 26
CHUNK_LOGITS = 1 << 21
_LOG_ZERO = -1e30  # the log of zero, kept finite for a shard that holds only padding


def _scaled_exponentials(x: Tensor, shifts: Tensor, factors: Tensor) -> Tensor:
    """Return `factors * exp(x - shifts)` in float32, with a factor and a shift for each row."""
    return (x - shifts[:, None]).exp_().mul_(factors[:, None])


class Routines(NamedTuple):
    """What the head does with each chunk. A kernel replaces some of these plain forms."""

    widen: Callable[[Tensor], Tensor] = products.widen_half
    matmul: Callable[..., Tensor] = products.matmul
    add_product: Callable[..., Tensor] = products.add_product
    log_sum_exp: Callable[[Tensor], Tensor] = lambda x: x.logsumexp(1)
    scaled_exponentials: Callable[..., Tensor] = _scaled_exponentials
    allocate: Callable[[Tensor, int], Tensor] = lambda x, count: x.new_empty(count)


_PLAIN = Routines()


class Chunks:
    """The labelled rows. Iterating gives each chunk of classes. A kernel may derive its own."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        first_class: Tensor,
        bias: Optional[Tensor] = None,
        *,
        classes: int,
        routines: Routines = _PLAIN,
    ) -> None:
        rows = (labels >= 0).nonzero().flatten()  # on the host, where the labels are
        self.rows = rows.to(x.device, non_blocking=True)
        self.x, self.routines = routines.widen(x[self.rows]), routines
        self.weight, self.bias, self.first_class = weight, bias, int(first_class)
        self.labels = labels[rows].long() - self.first_class
        self._real = min(len(weight), classes - self.first_class) if len(rows) else 0

    def __iter__(self) -> Iterator[slice]:
        # An accelerator has no cache to stay in, and each launch costs it time.
        logits = CHUNK_LOGITS if self.x.is_cpu else 16 * CHUNK_LOGITS
        width = max(64, logits // max(1, len(self.rows)) // 64 * 64)
        return (slice(at, min(at + width, self._real)) for at in range(0, self._real, width))

    def logits(self, chunk: slice) -> Tensor:
        bias = None if self.bias is None else self.bias[chunk]
        return self.routines.matmul(
            self.x, self.weight[chunk].T, bias, to=dtypes.float_type(self.weight)
        )

    def place_in(self, kept: Tensor, chunk: slice) -> Optional[Tensor]:
        count = len(self.rows)
        fits = chunk.stop * count <= len(kept)
        return kept[chunk.start * count : chunk.stop * count].view(count, -1) if fits else None

    def spread(self, by_row: Tensor, count: int) -> Tensor:
        """Return `count` rows, with zeros for those that have no label."""
        return by_row.new_zeros((count, *by_row.shape[1:])).index_copy_(0, self.rows, by_row)

    def add_statistics(self, chunk: slice, logits: Tensor, total: Tensor, picked: Tensor) -> Tensor:
        """Put the labels' logits in `picked`, and return the log-sum-exp with this chunk added."""
        logits = logits.float()
        rows, columns = self._labelled(chunk)
        picked[rows] = logits[rows, columns]
        return total.logaddexp(self.routines.log_sum_exp(logits))

    def gradient(self, chunk: slice, logits: Tensor, *by_row: Tensor) -> Tensor:
        """Return the logits' gradient, given the log-sum-exp and the two statistics' gradients."""
        total, total_grad, picked_grad = by_row
        grad = self.routines.scaled_exponentials(logits, total, total_grad)
        rows, columns = self._labelled(chunk)
        grad[rows, columns] += picked_grad[rows]
        return grad

    def _labelled(self, chunk: slice) -> Tuple[Tensor, Tensor]:
        """Return the rows whose label lies in the chunk, and those labels' columns."""
        rows = ((self.labels >= chunk.start) & (self.labels < chunk.stop)).nonzero().flatten()
        return rows.to(self.x.device), (self.labels[rows] - chunk.start).to(self.x.device)


def _statistics(
    x: Tensor, *others: Tensor, keep: int, chunked: Type[Chunks] = Chunks, **options: Any
) -> Tuple[Tensor, ...]:
    """Return each row's log-sum-exp and its label's logit, 0 without a label, and kept logits."""
    chunks = chunked(x, *others, **options)
    kept = chunks.routines.allocate(x, keep)

    def keep_logits(chunk: slice, logits: Tensor) -> None:
        place = chunks.place_in(kept, chunk)
        if place is not None:
            place.copy_(logits)

    total, picked = _reduce(chunks, keep_logits)
    return chunks.spread(total, len(x)), chunks.spread(picked, len(x)), kept


def _scores(
    x: Tensor, *others: Tensor, chunked: Type[Chunks] = Chunks, **options: Any
) -> Tuple[Tensor, ...]:
    """Return the same two statistics, each row's largest logit, and the first class that has it."""
    chunks = chunked(x, *others, **options)
    top = x.new_full(chunks.rows.shape, _LOG_ZERO, dtype=torch.float32)
    choice = torch.zeros_like(top, dtype=torch.int32)

    def compare(chunk: slice, logits: Tensor) -> None:
        own_top, column = logits.max(1)
        choice.copy_(torch.where(own_top > top, column + chunks.first_class + chunk.start, choice))
        top.copy_(torch.maximum(top, own_top))

    return tuple(chunks.spread(t, len(x)) for t in (*_reduce(chunks, compare), top, choice))


def _reduce(chunks: Chunks, visit: Callable[[slice, Tensor], None]) -> Tuple[Tensor, Tensor]:
    total = chunks.x.new_full(chunks.rows.shape, _LOG_ZERO, dtype=torch.float32)
    picked = torch.zeros_like(total)
    for chunk in chunks:
        logits = chunks.logits(chunk)
        visit(chunk, logits)
        total = chunks.add_statistics(chunk, logits, total, picked)
    return total, picked


def _add_gradients(
    weight_total: Optional[Tensor],
    total_grad: Tensor,
    picked_grad: Tensor,
    total: Tensor,
    kept: Tensor,
    x: Tensor,
    *others: Tensor,
    chunked: Type[Chunks] = Chunks,
    **options: Any,
) -> Tuple[Any, Tensor, Tensor]:
    """Add the weight's gradient to `weight_total`, if given. Also return `x`'s and a bias's."""
    chunks = chunked(x, *others, **options)
    weight, routines = chunks.weight, chunks.routines
    total, total_grad, picked_grad = (t[chunks.rows] for t in (total, total_grad, picked_grad))
    rows_grad = torch.zeros_like(chunks.x, dtype=torch.float32)
    bias_grad = weight.new_zeros(len(weight))
    for chunk in chunks:
        place = chunks.place_in(kept, chunk)
        logits = chunks.logits(chunk) if place is None else place
        grad = chunks.gradient(chunk, logits, total, total_grad, picked_grad)
        if chunks.bias is not None:
            bias_grad[chunk] = grad.sum(0)
        grad = grad.to(chunks.x.dtype)
        routines.add_product(rows_grad, grad, weight[chunk])
        if weight_total is not None:
            routines.add_product(weight_total[chunk], grad.T, chunks.x)
    return weight_total, chunks.spread(rows_grad.to(x.dtype), len(x)), bias_grad


def _head_gradients(*operands: Tensor, **options: Any) -> Tuple[Tensor, ...]:
    weight = operands[5]
    zeros = weight.new_zeros(weight.shape, dtype=torch.float32)
    weight_grad, *others = _add_gradients(zeros, *operands, **options)
    return (weight_grad.to(weight.dtype), *others)


def _head_gradient_specs(*operands: Spec, classes: int) -> List[Spec]:
    x, weight = operands[4:6]
    return [weight, x, Spec(weight.shape[:1], weight.dtype)]


def _head_gradient(tape: Any, node: Node, *grads: Value) -> List[Optional[Value]]:
    total, _, kept = node.outputs
    operands, classes = (*grads[:2], total, kept, *node.inputs), node.attrs["classes"]
    if not tape.needs(node.inputs[1]):
        x_grad, bias_grad = tape(_FROZEN_HEAD_GRADIENTS, *operands, classes=classes)
        return [x_grad, None, None, None, bias_grad]
    weight_grad, x_grad, bias_grad = tape(HEAD_GRADIENTS, *operands, classes=classes)
    return [x_grad, weight_grad, None, None, bias_grad]


def _head_specs(x: Spec, *others: Spec, classes: int, keep: int) -> List[Spec]:
    return [Spec(x.shape[:1], dtypes.float32)] * 2 + [Spec((keep,), x.dtype)]


_HEAD_GRADIENTS_INTO = Op("head_gradients_into", _add_gradients, mutates=1, host_operands=(7, 8))
HEAD_GRADIENTS = Op(
    "head_gradients",
    _head_gradients,
    Flow.REFUSED,
    _head_gradient_specs,
    accumulating=_HEAD_GRADIENTS_INTO,
    host_operands=(6, 7),
    fast_only=True,
)
_FROZEN_HEAD_GRADIENTS = Op(
    "frozen_head_gradients",
    lambda *operands, **options: _add_gradients(None, *operands, **options)[1:],
    Flow.REFUSED,
    lambda *operands, classes: _head_gradient_specs(*operands, classes=classes)[1:],
    host_operands=(6, 7),
    fast_only=True,
)
HEAD = Op(
    "head_statistics",
    _statistics,
    _head_gradient,
    _head_specs,
    host_operands=(2, 3),
    fast_only=True,
)
HEAD_SCORES = Op(
    "head_scores",
    _scores,
    Flow.REFUSED,
    lambda x, *others, classes: [
        Spec(x.shape[:1], dtype) for dtype in (*[dtypes.float32] * 3, dtypes.int32)
    ],
    host_operands=(2, 3),
    fast_only=True,
)
#: For each op, which operand is `x`. The weight, the labels, the first class and any bias follow.
PLACE_OF_X = {
    HEAD: 0,
    HEAD_SCORES: 0,
    HEAD_GRADIENTS: 4,
    _FROZEN_HEAD_GRADIENTS: 4,
    _HEAD_GRADIENTS_INTO: 5,
}
