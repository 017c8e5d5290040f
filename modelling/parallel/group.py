"""The group of replicas that a layer is split across, and its collectives."""

from typing import Union

import numpy as np
import popxl
from popxl import Tensor, ops
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)

#: The replicas that communicate: a grouping, or a number of consecutive ones, which needs no Ir.
Replicas = Union[popxl.ReplicaGrouping, int]


class Group:
    """The collectives that open and close a split region, in which each replica has its own shard.

    Tokens are a tensor's first axis. With sequence parallelism, each replica holds a *share* of
    them outside a region: ceil(tokens / size) consecutive ones.
    """

    def __init__(self, replicas: Replicas) -> None:
        if isinstance(replicas, popxl.ReplicaGrouping):
            if not replicas.is_const:
                raise ValueError(
                    f"Replicas that share a layer must be evenly spaced, unlike the groups "
                    f"{replicas.assignment}. Use ir.replica_grouping(stride, group_size)."
                )
            self.size = replicas.group_size
        elif isinstance(replicas, (int, np.integer)) and replicas >= 1:
            replicas = self.size = int(replicas)
        else:
            raise ValueError(
                "replica_grouping must be a popxl.ReplicaGrouping or a number of replicas, "
                f"1 or more, not {replicas!r}."
            )
        self.replicas = replicas

    @property
    def grouping(self) -> popxl.ReplicaGrouping:
        ir = popxl.gir()
        if ir.replication_factor % self.size:
            raise ValueError(
                f"A layer split {self.size} ways needs a multiple of {self.size} replicas, "
                f"but the Ir has {ir.replication_factor}."
            )
        if isinstance(self.replicas, int):
            return ir.replica_grouping(stride=1, group_size=self.size)
        if len(self.replicas.assignment) != ir.replication_factor:
            raise ValueError(
                f"The layer's grouping is of {len(self.replicas.assignment)} replicas, but the Ir "
                f"has {ir.replication_factor}. Make it with this Ir's replica_grouping."
            )
        return ir.replica_grouping(stride=self.replicas.stride, group_size=self.size)

    def shard_index(self) -> Tensor:
        """Return this replica's position in the group, as an int32 scalar."""
        if self.size == 1:
            return popxl.constant(0)
        positions = popxl.constant(np.arange(self.size))
        return ops.collectives.replicated_slice(positions, group=self.grouping)

    def own_seed(self, seed: Tensor) -> Tensor:
        """Return a different seed on each shard, for dropout on a sharded tensor."""
        return seed + ops.cast(self.shard_index(), popxl.uint32)

    def open(self, x: Tensor) -> Tensor:
        """Open a split region: return `x`, identical on all shards, and all-reduce its gradient."""
        if self.size == 1:
            return x
        return replicated_all_reduce_identical_inputs(x, group=self.grouping)

    def close(self, partial: Tensor) -> Tensor:
        """Close a split region: all-reduce the partial sums. The gradient passes unchanged."""
        if self.size == 1:
            return partial
        return replicated_all_reduce_identical_grad_inputs(partial, group=self.grouping)

    def largest(self, t: Tensor) -> Tensor:
        """Return the elementwise maximum over the group, through which no gradient flows."""
        if self.size == 1:
            return t.detach()
        return ops.collectives.replicated_all_reduce(t.detach(), "max", self.grouping)

    def broadcast(self, t: Tensor) -> Tensor:
        """Return the first replica's tensor on every replica, exactly: the others add zeros."""
        is_first = ops.equal(self.shard_index(), popxl.constant(0))
        own = ops.where(is_first, t, popxl.constant(0, t.dtype))
        return ops.collectives.replicated_all_reduce(own, group=self.grouping)

    def gather(self, columns: Tensor) -> Tensor:
        """All-gather along the last axis. All shards must use the result identically."""
        if self.size == 1:
            return columns
        return ops.collectives.replicated_all_gather(columns, columns.rank - 1, self.grouping)

    def scatter(self, whole: Tensor, width: int) -> Tensor:
        """Return this shard's `width` columns of an identical tensor, padded with zeros."""
        padded = pad_or_trim(whole, width * self.size, whole.rank - 1)
        if self.size == 1:
            return padded
        if width == 1:  # the SDK would drop the axis, which is sound only for the first
            return self.share_of(padded.T).T
        return ops.collectives.replicated_slice(padded, whole.rank - 1, self.grouping)

    def share_size(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def share_of(self, whole: Tensor) -> Tensor:
        """Return this replica's share of an identical tensor, padded with zeros."""
        if self.size == 1:
            return whole
        return self._slice_share(self._pad_to_shares(whole), whole)

    def whole_of(self, share: Tensor, tokens: int) -> Tensor:
        """All-gather the shares, undoing `share_of`. All shards must use the result identically."""
        self._check_share(share, tokens)
        if self.size == 1:
            return share
        return pad_or_trim(ops.collectives.replicated_all_gather(share, 0, self.grouping), tokens)

    def open_tokens(self, share: Tensor, tokens: int, fused: bool = False) -> Tensor:
        """Open a split region: all-gather the shares, and reduce-scatter their gradient.

        If `fused`, the shares are gathered along a new axis. That changes no value, and lets
        popxl_torch multiply each of them while the next is on its way.
        """
        self._check_share(share, tokens)
        if self.size == 1:
            return share
        sent = share.reshape((1, *share.shape)) if fused else share
        whole = self.open(ops.collectives.replicated_all_gather(sent, 0, self.grouping))
        return pad_or_trim(whole.reshape((-1, *share.shape[1:])), tokens)

    def close_tokens(self, partial: Tensor, fused: bool = False) -> Tensor:
        """Close a split region: return this replica's share of the sum. See `open_tokens`."""
        if self.size == 1:
            return partial
        sent = self._pad_to_shares(partial)
        if fused:
            sent = sent.reshape((self.size, -1, *partial.shape[1:]))
        return self._slice_share(self.close(sent), partial)

    def _pad_to_shares(self, whole: Tensor) -> Tensor:
        return pad_or_trim(whole, self.share_size(whole.shape[0]) * self.size)

    def _slice_share(self, shares: Tensor, like: Tensor) -> Tensor:
        share = ops.collectives.replicated_slice(shares, group=self.grouping)
        return share.reshape((-1, *like.shape[1:]))  # an axis of one comes back dropped

    def _check_share(self, share: Tensor, tokens: int) -> None:
        if share.shape[0] != self.share_size(tokens):
            raise ValueError(
                f"Split {self.size} ways, {tokens} tokens make shares of "
                f"{self.share_size(tokens)}, but this one has {share.shape[0]}."
            )


def pad_or_trim(t: Tensor, size: int, axis: int = 0) -> Tensor:
    """Bring an axis to `size`, by appending zeros or by cutting off its end."""
    missing = size - t.shape[axis]
    if missing < 0:
        return ops.slice(t, 0, size, axis=axis)
    if missing > 0:
        zeros = ops.init((*t.shape[:axis], missing, *t.shape[axis + 1 :]), t.dtype)
        return ops.concat([t, zeros], axis=axis)
    return t
