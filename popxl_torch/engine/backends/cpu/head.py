"""What a cross-entropy needs from `x @ weight.T + bias`, a chunk of classes at a time.

Only labelled rows are computed. Logits are kept for the backward pass up to a budget, and
computed again beyond it.
"""

from typing import Any, Callable, Iterator, Optional, Tuple

import torch
from torch import Tensor

from .allocator import recycled
from .matmul import add_product, computable, matmul
from .rows import log_totals, scaled_exponentials

KEPT_LOGITS = 1 << 26
CHUNK_LOGITS = 1 << 21
_NEVER = -1e30  # the log of zero, kept finite for a shard that holds only padding


class _Chunks:
    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        first_class: Tensor,
        bias: Optional[Tensor],
        classes: int,
    ) -> None:
        rows = (labels >= 0).nonzero().flatten()  # on the host, where the labels are
        self.rows = rows.to(x.device)
        self.x = computable(x[self.rows])
        self._weight, self._bias = weight, bias
        self._labels = labels[rows].long() - int(first_class)
        self._real = min(len(weight), classes - int(first_class)) if len(rows) else 0

    def __iter__(self) -> Iterator[slice]:
        # An accelerator has no cache to stay in, and each launch costs it time.
        logits = CHUNK_LOGITS if self.x.is_cpu else 16 * CHUNK_LOGITS
        width = max(64, logits // max(1, len(self.rows)) // 64 * 64)
        return (slice(at, min(at + width, self._real)) for at in range(0, self._real, width))

    def logits(self, chunk: slice) -> Tensor:
        bias = None if self._bias is None else self._bias[chunk]
        return matmul(self.x, self._weight[chunk].T, bias, self._weight.dtype)

    def place_in(self, kept: Tensor, chunk: slice) -> Optional[Tensor]:
        count = len(self.rows)
        fits = chunk.stop * count <= len(kept)
        return kept[chunk.start * count : chunk.stop * count].view(count, -1) if fits else None

    def spread(self, by_row: Tensor, count: int) -> Tensor:
        """With zeros for the rows that have no label, of `count` in all."""
        return by_row.new_zeros((count, *by_row.shape[1:])).index_copy_(0, self.rows, by_row)

    def labelled(self, chunk: slice) -> Tuple[Tensor, Tensor]:
        """The rows whose label lies in the chunk, and those labels' columns."""
        rows = ((self._labels >= chunk.start) & (self._labels < chunk.stop)).nonzero().flatten()
        return rows.to(self.x.device), (self._labels[rows] - chunk.start).to(self.x.device)


def statistics(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first_class: Tensor,
    bias: Optional[Tensor] = None,
    *,
    classes: int,
    keep: int,
) -> Tuple[Tensor, Tensor, Tensor]:
    """Each row's log-sum-exp and its label's logit, both 0 without a label, and kept logits."""
    chunks = _Chunks(x, weight, labels, first_class, bias, classes)
    kept = recycled(keep, x.dtype) if x.is_cpu else x.new_empty(keep)

    def keep_logits(chunk: slice, logits: Tensor) -> None:
        place = chunks.place_in(kept, chunk)
        if place is not None:
            place.copy_(logits)

    total, picked = _reduce(chunks, keep_logits)
    return chunks.spread(total, len(x)), chunks.spread(picked, len(x)), kept


def scores(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first_class: Tensor,
    bias: Optional[Tensor] = None,
    *,
    classes: int,
) -> Tuple[Tensor, ...]:
    """The same two statistics, each row's largest logit, and the first class that has it."""
    chunks = _Chunks(x, weight, labels, first_class, bias, classes)
    top = x.new_full(chunks.rows.shape, _NEVER, dtype=torch.float32)
    choice = torch.zeros_like(top, dtype=torch.int32)

    def compare(chunk: slice, logits: Tensor) -> None:
        own_top, column = logits.max(1)
        choice.copy_(torch.where(own_top > top, column + int(first_class) + chunk.start, choice))
        top.copy_(torch.maximum(top, own_top))

    return tuple(chunks.spread(t, len(x)) for t in (*_reduce(chunks, compare), top, choice))


def _reduce(chunks: _Chunks, visit: Callable[[slice, Tensor], None]) -> Tuple[Tensor, Tensor]:
    total = chunks.x.new_full(chunks.rows.shape, _NEVER, dtype=torch.float32)
    picked = torch.zeros_like(total)
    for chunk in chunks:
        logits = chunks.logits(chunk)
        visit(chunk, logits)
        logits = logits.float()
        rows, columns = chunks.labelled(chunk)
        picked[rows] = logits[rows, columns]
        total = total.logaddexp(log_totals(logits))
    return total, picked


def add_gradients(
    weight_total: Optional[Tensor],
    total_grad: Tensor,
    picked_grad: Tensor,
    total: Tensor,
    kept: Tensor,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first_class: Tensor,
    bias: Optional[Tensor] = None,
    *,
    classes: int,
) -> Tuple[Any, Tensor, Tensor]:
    """Add the weight's gradient to `weight_total`, if given. Also gives `x`'s and a bias's."""
    chunks = _Chunks(x, weight, labels, first_class, bias, classes)
    total, total_grad, picked_grad = (t[chunks.rows] for t in (total, total_grad, picked_grad))
    rows_grad = torch.zeros_like(chunks.x, dtype=torch.float32)
    bias_grad = weight.new_zeros(len(weight))
    for chunk in chunks:
        place = chunks.place_in(kept, chunk)
        logits = chunks.logits(chunk) if place is None else place
        grad = scaled_exponentials(logits, total, total_grad)
        rows, columns = chunks.labelled(chunk)
        grad[rows, columns] += picked_grad[rows]
        if bias is not None:
            bias_grad[chunk] = grad.sum(0)
        grad = grad.to(chunks.x.dtype)
        add_product(rows_grad, grad, weight[chunk])
        if weight_total is not None:
            add_product(weight_total[chunk], grad.T, chunks.x)
    return weight_total, chunks.spread(rows_grad.to(x.dtype), len(x)), bias_grad
