"""The only place that chooses between a fused op of popxl_torch and its plain PopXL form."""

from types import ModuleType
from typing import Dict, List, Optional, Sequence, Tuple

import numpy as np
import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons import NamedTensors
from popxl_addons.optimizers.adam import AdamOptimizerStep

from .parallel.loss import IMPOSSIBLE, mask_padding_logits, shard_statistics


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
) -> Tensor:
    """Attend to the last `window` tokens of the same segment. `dropout` is a seed and a rate.

    Query, key and value are (batch, length, heads, features); `segments` is (batch, length).
    With `key_segments`, a token attends to every key that has its segment, at any position.
    The plain form takes the queries in `pieces`. The fused one never holds all scores anyway.
    """
    if fused:
        return _fast().attention(*qkv, segments, window, scale, key_segments, dropout)
    seed, rate = dropout or (None, 0.0)
    q, k, v = qkv
    causal, keys = key_segments is None, segments if key_segments is None else key_segments
    if pieces == 1:
        return _attend_packed(q, k, v, segments, keys, window, scale, seed, rate, causal)
    length = segments.shape[1]
    size = -(-length // pieces)
    results: List[Tensor] = []
    for start in range(0, length, size):
        own = slice(start, min(start + size, length))
        seen = slice(own.stop if causal else keys.shape[1])  # later keys are hidden anyway
        inputs = [q[:, own], k[:, seen], v[:, seen], segments[:, own], keys[:, seen], window, scale]
        if seed is not None:
            own_seed, seed = ops.split_random_seed(seed)
            inputs.append(own_seed)
        graph = popxl.gir().create_graph(_attend_packed, *inputs, rate=rate, causal=causal)
        results += ops.call(graph, *inputs)
    return ops.concat(results, axis=1)


def recomputed_attention_pieces(graph: popxl.Graph) -> Dict[popxl.Graph, GradGraphInfo]:
    """Return `autodiff` infos that recompute the scores of each attention piece in `graph`."""
    infos = {}
    for piece in graph.called_graphs:
        if piece.name.startswith(_attend_packed.__name__):
            gradient = addons.autodiff(piece, piece.outputs[:1], piece.inputs[:3])
            infos[piece] = addons.recompute_graph(gradient).grad_graph_info
    return infos


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Tensor,
    key_segments: Tensor,
    window: Tensor,
    scale: Tensor,
    seed: Optional[Tensor] = None,
    rate: float = 0.0,
    causal: bool = True,
) -> Tensor:
    (batch, count), length = segments.shape, key_segments.shape[1]
    own = segments.reshape((batch, 1, count, 1))
    visible = ops.equal(own, key_segments.reshape((batch, 1, 1, length)))
    if causal:  # The queries are those of the last tokens.
        places = popxl.constant(np.arange(length))
        distance = places[length - count :].reshape((count, 1)) - places
        visible = visible & _in_window(distance, window)
    return _attend([q, k, v], visible, scale, None if seed is None else (seed, rate))


def write_cache(
    cache: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor, positions: Tensor, fused: bool
) -> Sequence[Tensor]:
    """Write keys and values into `cache`, in place. Read the result, to be ordered after that.

    The cache is keys and values, each (slots, capacity, heads, features). Each sequence names its
    slot and its consecutive positions. A position of -1 is padding, written to the slot's end.
    """
    if fused:
        return _fast().write_cache_(cache, new, slots, positions)
    (batch, length), (_, capacity, heads, features) = positions.shape, cache[0].shape
    places = ops.where(
        ops.greater(positions, popxl.constant(-1)), positions, popxl.constant(capacity - 1)
    )
    rows = (slots.reshape((batch, 1)) * capacity + places).reshape((-1, 1))
    indices = rows + ops.init((batch * length, heads * features), popxl.int32)
    written = []
    for stored, added in zip(cache, new):
        flat = stored.reshape((-1, heads * features))
        updated = ops.scatter(flat, indices, added.reshape(indices.shape)).reshape(stored.shape)
        ops.var_updates.copy_var_update_(stored, updated)
        written.append(updated)
    return written


def read_cache(
    query: Tensor,
    cache: Sequence[Tensor],
    slots: Tensor,
    positions: Tensor,
    window: Tensor,
    scale: Tensor,
    fused: bool,
) -> Tensor:
    """Attend to the last `window` positions of each slot, up to the query's own."""
    if fused:
        return _fast().read_cache(query, cache, slots, positions, window, scale)
    (batch, length), capacity = positions.shape, cache[0].shape[1]
    held = popxl.constant(np.arange(capacity))
    # What was never written may be anything, and a weight of zero would not cancel a NaN.
    filled = ops.greater(ops.max(positions, axis=1, keepdims=True) + 1, held)
    filled, zero = filled.reshape((batch, capacity, 1, 1)), popxl.constant(0, query.dtype)
    seen = [ops.where(filled, ops.gather(stored, slots), zero) for stored in cache]
    visible = _in_window(positions.reshape((batch, 1, length, 1)) - held, window)
    return _attend([query, *seen], visible, scale, dropout=None)


def _in_window(distance: Tensor, window: Tensor) -> Tensor:
    return ops.greater(distance, popxl.constant(-1)) & ops.greater(window, distance)


def _attend(
    qkv: Sequence[Tensor], visible: Tensor, scale: Tensor, dropout: Optional[Tuple[Tensor, float]]
) -> Tensor:
    q, k, v = (t.transpose((0, 2, 1, 3)) for t in qkv)
    # In float32, since GPT-Neo's unscaled scores overflow float16.
    q, k = ops.cast(q, popxl.float32), ops.cast(k, popxl.float32)
    scores = ops.matmul(q, k.transpose((0, 1, 3, 2)), partials_type="float")
    weights = ops.softmax(ops.where(visible, scores * scale, popxl.constant(IMPOSSIBLE)), axis=3)
    if dropout:
        weights = ops.dropout(weights, *dropout)
    return (ops.cast(weights, v.dtype) @ v).transpose((0, 2, 1, 3))


def dequantized(weight: Sequence[Tensor], dtype: popxl.dtype, fused: bool) -> Tensor:
    """Decode an (outputs, inputs) weight. The plain form takes only 8 bits; 4 use LinearGQ."""
    if fused:
        return ops.cast(_fast().dequantize(weight), dtype)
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
