"""The only place that chooses between a fused op of popxl_torch and its plain PopXL form."""

from types import ModuleType
from typing import Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops
from popxl_addons import NamedTensors
from popxl_addons.optimizers.adam import AdamOptimizerStep

from . import plain_attention
from .parallel.loss import mask_padding_logits, shard_statistics
from .plain_attention import DistanceBias, Sequences


def _fast() -> ModuleType:
    from popxl_torch import fast  # it cannot be imported beside the SDK

    return fast


def attention(
    qkv: Sequence[Tensor],
    segments: Tensor,
    window: Tensor,
    scale: Tensor,
    dropout: Optional[Tuple[Tensor, float]],
    fused: bool,
    pieces: int = 1,
    key_segments: Optional[Tensor] = None,
    bias: Optional[DistanceBias] = None,
) -> Tensor:
    """Attend to the last `window` tokens of the same segment. `dropout` is a seed and a rate.

    Query, key and value are (batch, length, heads, features); `segments` is (batch, length).
    Consecutive query heads may share a key head.
    With `key_segments`, a token attends to every key that has its segment, at any position.
    The plain form takes the queries in `pieces`. The fused one never holds all scores anyway.
    """
    operands = segments, window, scale, key_segments, dropout
    if fused:
        return _fast().attention(*qkv, *operands, _bias_operands(bias))
    return plain_attention.over_rows(qkv, *operands, bias, pieces)


def write_pages(
    cache: Sequence[Tensor], new: Sequence[Tensor], sequences: Sequences, fused: bool
) -> Sequence[Tensor]:
    """Write keys and values into `cache`, in place. Read the result, to be ordered after that.

    The cache is keys and values, each (pages, page size, heads, features), and the new ones are
    (tokens, heads, features). The plain form writes padding to the last page, so leave that spare.
    """
    if fused:
        return _fast().write_pages_(cache, new, *sequences)
    return plain_attention.write_pages(cache, new, sequences)


def paged_attention(
    query: Tensor,
    cache: Sequence[Tensor],
    sequences: Sequences,
    window: Tensor,
    scale: Tensor,
    fused: bool,
    bias: Optional[DistanceBias] = None,
) -> Tensor:
    """Attend from each token to the last `window` positions of its sequence, up to its own."""
    if fused:
        operands = *sequences, window, scale, _bias_operands(bias)
        return _fast().paged_attention(query, cache, *operands)
    return plain_attention.over_pages(query, cache, sequences, window, scale, bias)


def _bias_operands(bias: Optional[DistanceBias]) -> Sequence[Tensor]:
    return (bias.table, popxl.constant(np.array(bias.buckets))) if bias else ()


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, fused: bool) -> Tensor:
    """Divide the last axis by its root mean square, and multiply it by `weight + offset`."""
    if fused:
        return _fast().rms_norm(x, weight, eps, offset)
    wide, factors = ops.cast(x, popxl.float32), ops.cast(weight, popxl.float32) + offset
    size = ops.sqrt(ops.mean(wide * wide, axis=x.rank - 1, keepdims=True) + eps)
    return ops.cast(wide / size * factors, x.dtype)


def dequantized(weight: Sequence[Tensor], dtype: popxl.dtype, fused: bool) -> Tensor:
    """Decode an (outputs, inputs) weight. The plain form takes only 8 bits; 4 use LinearGQ."""
    if fused:
        return _fast().dequantize(weight, dtype)
    codes, scales, offsets = (ops.cast(part, dtype) for part in weight)
    return (codes * scales + offsets).reshape((codes.shape[0], -1))


def quantized_product(
    x: Tensor, weight: Sequence[Tensor], bias: Optional[Tensor], fused: bool
) -> Tensor:
    if fused:
        return _fast().quantized_matmul(x, weight, bias)
    return linear(x, dequantized(weight, x.dtype, fused), bias)


def linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    """Multiply by an (outputs, inputs) weight, such as a head's or a quantised one."""
    return x @ weight.T if bias is None else x @ weight.T + bias


def head_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    labels: Tensor,
    first_class: Tensor,
    vocab_size: int,
    fused: bool,
) -> Tuple[Tensor, Tensor]:
    """Return `shard_statistics` of the head's logits. Rows without a label are undefined."""
    if fused:
        return _fast().head_statistics(x, weight, bias, labels, first_class, vocab_size)
    return shard_statistics(linear(x, weight, bias), labels, first_class, vocab_size)


def head_scores(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    labels: Tensor,
    first_class: Tensor,
    vocab_size: int,
    fused: bool,
) -> Tuple[Tensor, ...]:
    """Return `head_statistics`, this shard's top logit in each row, and its lowest class."""
    if fused:
        return _fast().head_scores(x, weight, bias, labels, first_class, vocab_size)
    logits = ops.cast(linear(x, weight, bias), popxl.float32)
    real = mask_padding_logits(logits, first_class, vocab_size)
    top = ops.max(real, axis=1, keepdims=True)
    classes = popxl.constant(np.arange(real.shape[1])) + first_class
    # Not argmax, which on an IPU may take any of equal logits.
    choice = ops.min(ops.where(ops.equal(real, top), classes, popxl.constant(vocab_size)), axis=1)
    return (*shard_statistics(logits, labels, first_class, vocab_size), top.flatten(), choice)


def adamw(
    state: Sequence[Tensor],
    rate: Tensor,
    number: Tensor,
    divisor: Tensor,
    betas: Tuple[float, float],
    eps: float,
    decay: float,
    fused: bool,
) -> None:
    """Take AdamW step `number`, from 1, on `gradient / divisor`, and then zero the gradient.

    `state` is the weight, its gradient and the two moments. All change in place.
    """
    if fused:
        _fast().adamw_(state, rate, number, divisor, betas, eps, decay)
        return
    weight, gradient, first, second = state
    _, step = AdamOptimizerStep().create_graph(
        weight,
        gradient,
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        eps=eps,
        weight_decay=decay,
        first_order_dtype=first.dtype,
        loss_scaling=divisor,
    )
    with popxl.in_sequence():
        moments = NamedTensors(first_order=first, second_order=second, step=number - 1)
        step.bind(moments).call(weight, gradient, rate, divisor)
        ops.var_updates.accumulator_zero_(gradient)
