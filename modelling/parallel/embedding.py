"""An embedding split by vocabulary."""

import math
from typing import Any, Callable, Optional, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, ops

from .arguments import check_sizes, initialiser
from .group import Replicas
from .module import TPModule
from .parameter import InitMethod, Parameter, Shape, Split, xavier_normal

_PYTORCH_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")


def vocabulary_table(
    vocab_size: int,
    hidden_size: int,
    shards: int,
    multiple: int = 1,
    init: InitMethod = xavier_normal,
) -> Parameter:
    """Describe an embedding's or a head's weight. Both pad alike, so that they can be tied."""
    return Parameter((vocab_size, hidden_size), Split(0, shards, multiple), init)


class VocabParallelEmbedding(TPModule):
    """Looks up global token ids, and all-reduces their vectors. Unknown ids give zeros.

    The options are those of `torch.nn.Embedding`. A differentiated graph can neither write to a
    weight nor give a sparse gradient, so `max_norm` needs `renormalise_` to change the table, and
    `sparse` needs `sparse_gradient`. With `sequence_parallel` the result is this replica's share.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        replica_grouping: Replicas,
        *,
        padding_idx: Optional[int] = None,
        max_norm: Optional[float] = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        sequence_parallel: bool = False,
        init_method: Callable[..., Any] = xavier_normal,
        pad_to_multiple: int = 1,
        dtype: popxl.dtype = popxl.float32,
    ) -> None:
        super().__init__(replica_grouping)
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        check_sizes(pad_to_multiple=pad_to_multiple)
        if padding_idx is not None and not (
            isinstance(padding_idx, (int, np.integer))
            and -num_embeddings <= padding_idx < num_embeddings
        ):
            raise ValueError(f"padding_idx {padding_idx} is not among {num_embeddings} embeddings.")
        if max_norm is not None and not (max_norm > 0 and norm_type > 0):
            raise ValueError(f"max_norm {max_norm} and norm_type {norm_type} must be above 0.")
        self._padding = padding = None if padding_idx is None else padding_idx % num_embeddings
        self._max_norm, self._norm_type = max_norm, norm_type
        self._by_frequency, self._sparse = scale_grad_by_freq, sparse
        self._sequence_parallel, self._dtype = sequence_parallel, dtype
        draw = initialiser(init_method)

        def init(shape: Shape) -> np.ndarray:
            table = draw(shape)
            if padding is not None:
                table = table.copy()  # it may be the caller's own
                table[padding] = 0
            return table

        shards = self.group.size
        table = vocabulary_table(num_embeddings, embedding_dim, shards, pad_to_multiple, init)
        self.declare("weight", table)
        self._vocabulary, (self._rows, self._width) = num_embeddings, table.shard_shape

    def build(self, ids: Tensor) -> Tensor:
        weight, local = self.parameter("weight", self._dtype), self._local_ids(ids)
        rows = ops.gather(weight.detach() if self._sparse else weight, local, zero_OOR=True)
        factors = None if self._sparse else self._gradient_factors(ids, local)
        if factors is not None or self._max_norm is not None:
            fixed = rows.detach()
            change = rows - fixed  # zeros, through which the gradient flows
            if factors is not None:
                change = change * ops.cast(factors, rows.dtype)
            rows = self._clip_norms(fixed) + change
        rows = rows.reshape((*ids.shape, self._width))
        return self.group.close_tokens(rows) if self._sequence_parallel else self.group.close(rows)

    def renormalise_(self, weight: Tensor, ids: Tensor) -> None:
        """Shorten the rows of `ids` to `max_norm` in the variable `weight`, before a look-up."""
        if self._max_norm is None:
            raise ValueError("renormalise_ needs an embedding that was made with max_norm.")
        ids, copies = ids.flatten(), self.group.grouping.transpose()
        if copies.group_size > 1:  # they see other ids, and must still hold the same table
            ids = ops.collectives.replicated_all_gather(ids, 0, copies)
        with popxl.in_sequence():
            local, order = self._local_ids(ids), popxl.constant(np.arange(ids.nelms))
            # Of the places that hold one id, only the one that wins this scatter acts.
            places = self._local_or_spare(local)
            winners = ops.scatter(ops.init((self._rows + 1,), popxl.int32), places, order)
            has_won = ops.equal(ops.gather(winners, places), order)
            local = ops.where(has_won, local, popxl.constant(-1))
            old, inside = ops.gather(weight, local, zero_OOR=True), self._local_or_first(local)
            # Adding their difference at once would round a long row's new value away.
            ops.var_updates.sparse_accumulate_(weight, -old, inside)
            ops.var_updates.sparse_accumulate_(weight, self._clip_norms(old), inside)

    def sparse_gradient(self, ids: Tensor, gradient: Tensor) -> Tuple[Tensor, Tensor]:
        """Return gradient rows and their indices in this shard, for `sparse_accumulate_`.

        `gradient` is that of the layer's output. Ids of other shards give rows of zeros.
        """
        local = self._local_ids(ids)
        if self._sequence_parallel:
            gradient = self.group.whole_of(gradient, ids.shape[0])
        if gradient.shape != (*ids.shape, self._width):
            raise ValueError(
                f"Ids of shape {ids.shape} need a gradient of shape {(*ids.shape, self._width)}, "
                f"not {gradient.shape}."
            )
        rows, factors = gradient.reshape((-1, self._width)), self._gradient_factors(ids, local)
        if factors is not None:
            rows = rows * ops.cast(factors, rows.dtype)
        is_local = self._is_local(local).reshape((-1, 1))
        return ops.where(is_local, rows, popxl.constant(0, rows.dtype)), self._local_or_first(local)

    @classmethod
    def _shaped_like(
        cls, module: Any, replicas: Replicas, **options: Any
    ) -> "VocabParallelEmbedding":
        if not isinstance(module, torch.nn.Embedding):
            raise ValueError(f"A vocabulary is an Embedding's, not a {type(module).__name__}'s.")
        options = {**{name: getattr(module, name) for name in _PYTORCH_OPTIONS}, **options}
        return cls(module.num_embeddings, module.embedding_dim, replicas, **options)

    def _local_ids(self, ids: Tensor) -> Tensor:
        """Return flat ids counted from this shard's first row. Other shards' are out of range."""
        if ids.dtype.is_floating_point:
            raise ValueError(f"Token ids must be integers, not {ids.dtype}.")
        ids = ops.cast(ids, popxl.int32).flatten()
        if self._rows * self.group.size > self._vocabulary:  # or the padding could learn
            is_known = ops.greater(popxl.constant(self._vocabulary), ids)
            ids = ops.where(is_known, ids, popxl.constant(-1))
        return ids - self.group.shard_index() * self._rows

    def _is_local(self, local: Tensor) -> Tensor:
        first, last = ops.greater(local, popxl.constant(-1)), popxl.constant(self._rows)
        return ops.logical_and(first, ops.greater(last, local))

    def _local_or_first(self, local: Tensor) -> Tensor:
        return ops.where(self._is_local(local), local, popxl.constant(0))

    def _local_or_spare(self, local: Tensor) -> Tensor:
        """Map other shards' ids to one spare index after the last row."""
        return ops.where(self._is_local(local), local, popxl.constant(self._rows))

    def _gradient_factors(self, ids: Tensor, local: Tensor) -> Optional[Tensor]:
        """Return a float32 factor for each id's gradient, or None if all are 1."""
        if self._padding is None and not self._by_frequency:
            return None
        factors = ops.init(local.shape, popxl.float32) + 1
        if self._by_frequency:
            factors = factors / _occurrences(self._local_or_spare(local), self._rows + 1)
        if self._padding is not None:
            flat = ops.cast(ids, popxl.int32).flatten()
            is_padding = ops.equal(flat, popxl.constant(self._padding))
            factors = ops.where(is_padding, popxl.constant(0.0), factors)
        return factors.reshape((-1, 1))

    def _clip_norms(self, rows: Tensor) -> Tensor:
        if self._max_norm is None:
            return rows
        wide = ops.cast(rows, popxl.float32)
        sizes = ops.abs(wide)
        norms = ops.max(sizes, axis=1, keepdims=True)
        if not math.isinf(self._norm_type):  # relative to the largest, so that no power overflows
            powers = ops.pow(sizes / (norms + 1e-30), popxl.constant(float(self._norm_type)))
            total = ops.sum(powers, axis=1, keepdims=True)
            norms = norms * ops.pow(total, popxl.constant(1 / self._norm_type))
        limit = popxl.constant(float(self._max_norm))
        scales = ops.where(ops.greater(norms, limit), limit / (norms + 1e-7), popxl.constant(1.0))
        return ops.cast(wide * scales, rows.dtype)


def _occurrences(values: Tensor, limit: int) -> Tensor:
    """Count how often each value occurs in `values`, all of which are below `limit`.

    A differentiated graph cannot add in place, so this counts pairs of digits with a product.
    """
    base = math.isqrt(limit) + 1
    column = values.reshape((-1, 1))
    low = ops.fmod(column, popxl.constant(base))
    highs, lows = (
        ops.cast(ops.equal(digit, popxl.constant(np.arange(base) * step)), popxl.float32)
        for digit, step in ((column - low, base), (low, 1))
    )
    return ops.gather((highs.T @ lows).flatten(), values)
