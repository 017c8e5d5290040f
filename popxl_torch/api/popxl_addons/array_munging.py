"""Splitting, joining and repeating host arrays for tensor parallelism."""

from typing import Callable, Iterable, List, Optional, Sequence, Union

import numpy as np


def shard(x: np.ndarray, n: int, axis: int) -> np.ndarray:
    """`n` equal pieces, stacked on a new first axis."""
    return np.stack(np.split(x, n, axis))


def unshard(x: np.ndarray, axis: int) -> np.ndarray:
    """The inverse of `shard`; `axis` refers to the result."""
    return np.concatenate(list(x), axis)


def unshard_arrays(xs: Iterable[np.ndarray], axis: int) -> np.ndarray:
    """Join pieces that each have a leading axis of 1."""
    return np.concatenate([np.squeeze(x, 0) for x in xs], axis)


def repeat(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies along a new axis."""
    return np.stack([x] * n, axis)


def repeat_axis(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies, one after another along an existing axis."""
    return np.concatenate([x] * n, axis)


def split2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> List[List[np.ndarray]]:
    """`n_1` lists of `n_2` blocks."""
    return [np.split(strip, n_2, axis_2) for strip in np.split(x, n_1, axis_1)]


def shard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The blocks of `split2D`, stacked on one new axis with the first split outermost."""
    return np.stack([block for strip in split2D(x, n_1, n_2, axis_1, axis_2) for block in strip])


def unshard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The inverse of `shard2D`."""
    strips = x.reshape(n_1, n_2, *x.shape[1:])
    return np.concatenate([unshard(strip, axis_2) for strip in strips], axis_1)


def repeat_shard(
    x: np.ndarray,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: str = "contiguous",
) -> np.ndarray:
    """Shards repeated in the order 0 1 0 1 ("contiguous") or 0 0 1 1 ("strided")."""
    shards = shard(x, n_shards, shard_axis)
    if sharded_tensor == "contiguous":
        return repeat_axis(shards, n_repeats)
    if sharded_tensor == "strided":
        return np.repeat(shards, n_repeats, axis=0)
    raise ValueError(f"sharded_tensor must be 'contiguous' or 'strided', not {sharded_tensor!r}.")


def tensor_parallel_input(
    input_data: np.ndarray,
    tp: int,
    rf: int,
    repeat_fn: Optional[Callable[[np.ndarray, int], np.ndarray]] = None,
) -> np.ndarray:
    """Stream data in which `tp` consecutive replicas of `rf` get the same item.

    `repeat_fn(copy, k)` adapts the copy for member k, for instance by subtracting its offset.
    """
    _check_divides(tp, rf)
    data = np.asarray(input_data)
    copies = [data if repeat_fn is None else repeat_fn(data.copy(), k) for k in range(tp)]
    stacked = np.stack(copies, axis=1)
    return squeeze_safe(stacked.reshape(-1, rf, *stacked.shape[2:]), (0, 1))


def tensor_parallel_output(
    output_data: np.ndarray,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Sequence[int],
    tp_identical: bool = True,
    true_num_host_transfers: Optional[int] = None,
) -> np.ndarray:
    """Stream data as `(samples, tp, *data_shape)`, or only shard 0 if the shards are identical.

    `true_num_host_transfers` drops the later transfers, which the program did not write.
    """
    _check_divides(tp, rf)
    written = output_data.reshape(num_host_transfers, rf, *data_shape)[:true_num_host_transfers]
    samples = written.reshape(-1, tp, *data_shape)
    return samples[:, 0] if tp_identical else samples


def pad_axis(x: np.ndarray, n: int, axis: int, value: float = 0) -> np.ndarray:
    """Pad the end of an axis to a total length of `n`."""
    if n < x.shape[axis]:
        raise ValueError(f"Cannot pad axis {axis} of shape {x.shape} to the shorter length {n}.")
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, n - x.shape[axis])
    return np.pad(x, widths, constant_values=value)


def squeeze_safe(x: np.ndarray, axis: Union[int, Iterable[int], None] = None) -> np.ndarray:
    """Drop those of the listed axes, by default all, that have length 1."""
    if axis is None:
        return np.squeeze(x)
    axes = axis if isinstance(axis, Iterable) else [axis]
    return np.squeeze(x, tuple(a for a in axes if x.shape[a] == 1))


def handle_negative_axis(x: np.ndarray, axis: int) -> int:
    """The non-negative form of an axis."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise IndexError(f"Axis {axis} is out of range for shape {x.shape}.")
    return axis % rank


def _check_divides(tp: int, rf: int) -> None:
    if tp < 1 or rf % tp:
        raise ValueError(f"The tensor-parallel degree {tp} must divide the {rf} replicas.")
