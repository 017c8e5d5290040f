"""What fast mode adds to PopXL: its device, bfloat16, fused ops, and variables without host copies.

A program that uses any of this no longer runs on an IPU.
"""

from typing import Callable, ContextManager, List, Optional, Sequence, Set, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor
from popxl._devices import _FastDevice as Device
from popxl.ops._record import apply_many

from .engine.backends import usage
from .engine.backends.cpu.processor import has_native_bfloat16
from .engine.ir.dtypes import bfloat16
from .engine.ops import head, quantized
from .engine.ops.attention import ATTENTION
from .engine.ops.cache import PAGED_ATTENTION, WRITE_PAGES
from .engine.ops.rms_norm import RMS_NORM
from .engine.ops.updates import ADAMW

__all__ = [
    "Device",
    "adamw_",
    "attention",
    "bfloat16",
    "dequantize",
    "has_native_bfloat16",
    "head_scores",
    "head_statistics",
    "kernels_used",
    "paged_attention",
    "quantized_matmul",
    "read_cache",
    "read_variable",
    "rms_norm",
    "write_cache_",
    "write_pages_",
    "write_variable",
]


def write_variable(
    session: popxl.Session, variable: popxl.Variable, data_of: Callable[[int], torch.Tensor]
) -> None:
    """Fill a variable with copies of `data_of(group)`, in any dtype, one group at a time."""

    def checked(group: int) -> torch.Tensor:
        data = data_of(group)
        if data.shape != variable.shape:
            raise ValueError(f"{variable!r} cannot take data of shape {tuple(data.shape)}.")
        return data

    _require_fast(session)
    session._executable.write(variable._core, checked)


def read_variable(session: popxl.Session, variable: popxl.Variable) -> List[torch.Tensor]:
    """Return each group's data. These are not copies: only read them, and before the next run."""
    _require_fast(session)
    grouping = variable._core.grouping
    leaders = (grouping.members(group)[0] for group in range(grouping.count))
    return [session._executable.read(variable._core, replica) for replica in leaders]


def kernels_used() -> ContextManager[Set[Tuple[str, str]]]:
    """Collect a (kernel, op) pair for each kernel that runs, in Sessions made in a `with` block."""
    return usage.recording()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Tensor,
    window: Tensor,
    scale: Tensor,
    key_segments: Optional[Tensor] = None,
    dropout: Optional[Tuple[Tensor, float]] = None,
    bias: Sequence[Tensor] = (),
) -> Tensor:
    """Attend from each token to the last `window` tokens of its segment, itself included.

    `q`, `k` and `v` are (batch, length, heads, features), and `segments` is (batch, length).
    With fewer heads in `k` and `v`, each serves as many consecutive heads of `q`.
    With `key_segments`, a token attends to every key that has its segment, wherever that stands.
    `dropout` is a seed and a rate, and gives the mask that `ops.dropout` would on all the weights.
    `bias`, which is added to the scores, is a (buckets, heads) table, and then the bucket of each
    distance from a query to a key, from -reach to reach. Further keys count as at the reach.
    """
    causal, keys = key_segments is None, segments if key_segments is None else key_segments
    seed, rate = dropout or (popxl.constant([0, 0], popxl.uint32), 0.0)
    operands = [q, k, v, segments, keys, window, scale, seed, *bias]
    return apply_many(ATTENTION, *operands, causal=causal, rate=rate)[0]


def write_pages_(
    cache: Sequence[Tensor],
    new: Sequence[Tensor],
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
) -> Sequence[Tensor]:
    """Write new keys and values into the two tensors of `cache`, and return what they then hold.

    Those are (pages, page size, heads, features), and the new ones (tokens, heads, features).
    Sequence i has the tokens from `query_starts[i]` up to `query_starts[i + 1]`, and with them its
    length is `lengths[i]`. Row i of `page_table` lists its pages. Other tokens are padding, as are
    those of a sequence of length 0.
    """
    written = apply_many(WRITE_PAGES, *cache, *new, page_table, query_starts, lengths)
    _assign(cache, written)
    return written


def paged_attention(
    q: Tensor,
    cache: Sequence[Tensor],
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    window: Tensor,
    scale: Tensor,
    bias: Sequence[Tensor] = (),
) -> Tensor:
    """Attend from each token to the last `window` places of its sequence, its own included.

    `q` is (tokens, heads, features), and padding gives zeros. `write_pages_` describes the
    sequences, and `attention` the bias and shared key heads.
    """
    operands = [q, *cache, page_table, query_starts, lengths, window, scale, *bias]
    return apply_many(PAGED_ATTENTION, *operands)[0]


def write_cache_(
    cache: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor, positions: Tensor
) -> Sequence[Tensor]:
    """Like `write_pages_`, for a cache in which each sequence has one page, its slot.

    The new tensors are (batch, length, heads, features). Each sequence of the batch names its slot,
    and its consecutive positions, which end in -1 where it is padded.
    """
    tokens = [t.reshape((-1, *t.shape[2:])) for t in new]
    return write_pages_(cache, tokens, *_sequence_for_each_token(slots, positions))


def read_cache(
    q: Tensor,
    cache: Sequence[Tensor],
    slots: Tensor,
    positions: Tensor,
    window: Tensor,
    scale: Tensor,
) -> Tensor:
    """Attend from each token to the last `window` places of its slot, up to its own position."""
    tokens, sequences = q.reshape((-1, *q.shape[2:])), _sequence_for_each_token(slots, positions)
    return paged_attention(tokens, cache, *sequences, window, scale).reshape(q.shape)


def _sequence_for_each_token(slots: Tensor, positions: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
    pages = (positions * 0 + slots.reshape((-1, 1))).reshape((-1, 1))
    return pages, popxl.constant(np.arange(positions.nelms + 1)), positions.flatten() + 1


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Divide each row by its root mean square, and multiply by `weight + offset`, in float32."""
    return apply_many(RMS_NORM, x, weight, eps=eps, offset=offset)[0]


def head_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    labels: Tensor,
    first_class: Tensor,
    classes: int,
) -> Tuple[Tensor, Tensor]:
    """Return the log-sum-exp of each row of `x @ weight.T + bias`, and its label's logit or 0.

    `weight` holds the classes from `first_class` on, and those from `classes` on are padding.
    A row with a negative label is skipped, and gives zeros.
    """
    keep = min(x.shape[0] * weight.shape[0], head.KEPT_LOGITS)
    operands = [x, weight, labels, first_class] + ([] if bias is None else [bias])
    total, picked, _ = apply_many(head.HEAD, *operands, classes=classes, keep=keep)
    return total, picked


def head_scores(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    labels: Tensor,
    first_class: Tensor,
    classes: int,
) -> Tuple[Tensor, ...]:
    """Return the same without a gradient, then the largest logit and its first class."""
    operands = [x, weight, labels, first_class] + ([] if bias is None else [bias])
    return tuple(apply_many(head.HEAD_SCORES, *operands, classes=classes))


def dequantize(weight: Sequence[Tensor], dtype: popxl.dtype = popxl.float32) -> Tensor:
    """Return the (outputs, inputs) matrix of some codes, scales and offsets.

    Codes are uint8 (outputs, groups, 64), or int16 (outputs, groups, 16) with four in each, the
    first in the top bits. Scales and offsets are float16 (outputs, groups, 1).
    """
    return apply_many(quantized.DEQUANTIZE, *weight, to=dtype)[0]


def quantized_matmul(x: Tensor, weight: Sequence[Tensor], bias: Optional[Tensor] = None) -> Tensor:
    """Return `x @ dequantize(weight).T + bias`, without forming the matrix, which is frozen."""
    return apply_many(quantized.QUANTIZED_MATMUL, x, *weight, *([] if bias is None else [bias]))[0]


def adamw_(
    state: Sequence[Tensor],
    rate: Tensor,
    number: Tensor,
    divisor: Tensor,
    betas: Tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """Take step `number`, counted from 1, with the gradient over `divisor`, and zero the gradient.

    `state` is the weight, its gradient and the two moments, all float32.
    """
    operands = (*state, rate, number, divisor)
    _assign(state, apply_many(ADAMW, *operands, betas=betas, eps=eps, decay=decay))


def _assign(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for target, result in zip(targets, results):
        popxl.ops.var_updates.copy_var_update_(target, result)


def _require_fast(session: popxl.Session) -> None:
    if session._strict:
        raise ValueError("This needs a Session on a popxl_torch.fast.Device.")
