"""Operands and attributes for each op that has a kernel, by the op's name."""

import itertools

import torch

from popxl_torch.engine.ir import dtypes
from popxl_torch.engine.ops import head
from popxl_torch.engine.ops.gating import GATE

SEED = torch.tensor([3, 2**32 - 5])


def normal(dtype, *shape):
    return torch.randn(shape).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def elementwise(*choices):
    def cases(dtype):
        for shape, attrs in itertools.product([(1, 3), (2, 32), (9, 4099)], choices):
            yield [4 * normal(dtype, *shape)], attrs

    return cases


def gelu_gradient(dtype):
    for (x,), attrs in elementwise({"approximate": "tanh"})(dtype):
        yield [torch.randn_like(x), x], attrs


def dropout(dtype):
    for (x,), attrs in elementwise({"p": 0.0}, {"p": 0.3})(dtype):
        yield [x, SEED], attrs


def binary(dtype):
    for first, second in [((3, 37), (37,)), ((2, 1, 32), (2, 1, 32)), ((4, 5), ()), ((), ())]:
        yield [normal(dtype, *first), normal(dtype, *second)], {}


def all_reduce(dtype):
    for count in (1, 2, 3, 4):
        yield [[normal(dtype, 2, 37) for _ in range(count)]], {"group": None}


def layer_norm(dtype):
    for width in (5, 32, 77):
        yield [normal(dtype, 3, width) + 2, *normal(dtype, 2, width)], {"eps": 1e-2}


def rotate(dtype):
    for length, (features, pairs) in itertools.product([1, 4], [(8, 4), (40, 5), (3, 1)]):
        yield [normal(dtype, 3, length, 2, features), *normal(dtype, 2, 3, length, pairs)], {}
    yield [normal(dtype, 2, 200, 5, 64)[:, :, 1:3], *normal(dtype, 2, 2, 200, 32)], {}


def gate(dtype):
    for (rows, width), activation in itertools.product(
        [(1, 5), (3, 37), (70, 500)], ["swish", "gelu_tanh"]
    ):
        yield [*(3 * normal(dtype, rows, 2 * width)).chunk(2, 1)], {"activation": activation}


def gate_gradients(dtype):
    for (gates, values), attrs in gate(dtype):
        yield [torch.randn_like(gates), gates, values, GATE.run(gates, values, **attrs)[1]], attrs


def view(**attrs):
    return lambda dtype: [([normal(dtype, 2, 3, 8)], attrs)]


def concat(dtype):
    yield [normal(dtype, 2, 3, 4), normal(dtype, 2, 5, 4)], {"axis": 1}
    yield [normal(dtype, 2, 3), normal(dtype, 1).expand(2, 6)], {"axis": 1}


def matrices(dtype):
    sizes = [(1, 1, 16), (7, 70, 48), (48, 33, 5), (16, 803, 131), (70, 9, 32)]
    return [(normal(dtype, m, k), normal(dtype, k, n)) for m, k, n in sizes]


def matmul(dtype):
    for a, b in matrices(dtype):
        yield [a, b], {"to": dtypes.float32}
        yield [a, b, normal(dtype, b.shape[1])], {"to": dtypes.float_type(a)}


def matmul_into(dtype):
    for (a, b), total in itertools.product(matrices(dtype), {dtype, torch.float32}):
        yield [normal(total, len(a), b.shape[1]), a, b], {}


def packed_matmul(dtype):
    for rows, (depth, width) in itertools.product([1, 2, 7, 23], [(3, 5), (70, 64), (33, 230)]):
        bias = [normal(dtype, width)] * (rows % 2)
        yield [normal(dtype, rows, depth), normal(dtype, depth, width), *bias], {}


def gather(dtype):
    for indices in ([[3]], [[0, 9], [-1, 4]]):
        yield [normal(dtype, 5, 7), torch.tensor(indices)], {"axis": 0, "outside": 0}


def quantized_matmul(dtype):
    yield from quantized_products(dtype, [1, 2, 3, 9], [(1, 1), (37, 7), (20, 19), (430, 2)])
    with torch.random.fork_rng():  # Rows for one panel, and for more.
        yield from quantized_products(dtype, [7, 8, 13, 134], [(3, 1), (70, 3)])


def dequantize(dtype):
    for (_, *matrix), _ in quantized_products(dtype, [2], [(1, 1), (37, 7), (300, 4)]):
        yield matrix, {"to": dtypes.float_type(torch.empty(0, dtype=dtype))}


def quantized_products(dtype, row_counts, shapes):
    for rows, (width, groups), bits in itertools.product(row_counts, shapes, [4, 8]):
        codes = torch.randint(256, (width, groups, 8 * bits), dtype=torch.uint8)
        codes = codes.view(torch.int16) if bits == 4 else codes
        factors = normal(torch.float16, 2, width, groups, 1) / 2**bits
        bias = [normal(dtype, width)] * (rows % 2)
        yield [normal(dtype, rows, 64 * groups), codes, *factors, *bias], {}


def bias(dtype, heads, reach):
    buckets = torch.randint(5, (2 * reach + 1,), dtype=torch.int32)
    return [normal(dtype, 5, heads), buckets] if reach else []


def attention(dtype):
    for length, features, causal, rate, group, reach in [
        (1, 1, True, 0, 1, 1),
        (33, 20, False, 0.3, 1, 0),
        (100, 64, True, 0.3, 3, 0),
        (70, 80, True, 0, 1, 0),
        (70, 16, True, 0, 2, 9),
        (45, 16, False, 0.3, 1, 20),
    ]:
        segments = torch.randint(3, (2, length), dtype=torch.int32)
        segments[1] = segments[1].sort().values
        qkv = normal(dtype, 2, length, 2 * group + 4, features).split([2 * group, 2, 2], 2)
        operands = [*qkv, segments, segments, ints(40), torch.tensor(features**-0.5), SEED]
        yield [*operands, *bias(dtype, 2 * group, reach)], {"causal": causal, "rate": rate}


def attention_gradients(dtype):
    """The test puts the forward kernel's statistics in second place."""
    for operands, attrs in attention(dtype):
        yield [torch.randn_like(operands[0]), torch.empty(0), *operands], attrs


def write_pages(dtype):
    for features, size, tokens, starts, lengths in [
        (8, 16, 3, [0, 1, 2, 3], [141, 1, 0]),
        (40, 150, 3, [0, 2, 2, 2], [150, 9, 9]),
        (128, 16, 2, [0, 1, 2, 2], [150, 65, 0]),
        (64, 7, 19, [0, 1, 15, 17], [70, 140, 2]),
    ]:
        width = -(-150 // size)
        cache = normal(dtype, 2, 3 * width, size, 3, features)
        table = torch.randperm(3 * width, dtype=torch.int32).view(3, width)
        new = normal(dtype, 2, tokens, 3, features)
        yield [*cache, *new, table, ints(starts), ints(lengths)], {}


def paged_attention(dtype):
    for (operands, attrs), (group, reach) in itertools.product(
        write_pages(dtype), [(1, 0), (13, 0), (2, 11)]
    ):
        keys, values, new, _, *sequences = operands
        q, scalars = (
            normal(dtype, len(new), 3 * group, new.shape[2]),
            [ints(100), torch.tensor(0.2)],
        )
        yield [q, keys, values, *sequences, *scalars, *bias(dtype, 3 * group, reach)], attrs


def rms_norm(dtype):
    for shape, offset in [((3, 5), 0.0), ((2, 3, 32), 1.0), ((450, 77), 0.0)]:
        yield [normal(dtype, *shape) + 2, normal(dtype, shape[-1])], {"eps": 1e-2, "offset": offset}


def rms_norm_gradients(dtype):
    return [([torch.randn_like(x), x, weight], attrs) for (x, weight), attrs in rms_norm(dtype)]


def all_gather(dtype):
    yield [[normal(dtype, 2, 3, 5) for _ in range(3)]], {"group": None, "axis": 2}


def head_scores(dtype):
    labels = ints([3, -1, 100, 163, 164, 289, -1])
    x, weight, bias = normal(dtype, 7, 20) / 4, normal(dtype, 200, 20), normal(dtype, 200)
    for biases in ([], [bias]):
        yield [x, weight, labels, ints(100), *biases], {"classes": 290}


def head_statistics(dtype):
    return [(operands, {**attrs, "keep": 0}) for operands, attrs in head_scores(dtype)]


def head_gradients(dtype):
    for (operands, attrs), keep in zip(head_scores(dtype), (0, 5 * 190)):
        total, _, kept = head.HEAD.run(*operands, **attrs, keep=keep)
        yield [*torch.randn(2, 7), total, kept, *operands], attrs


def head_gradients_into(dtype):
    return [([torch.randn(200, 20), *others], attrs) for others, attrs in head_gradients(dtype)]


def adamw(dtype):
    weight, grad, first, second = torch.randn(4, 5, 37)
    operands = [weight, grad, first, second**2, *torch.tensor([0.1, 3, 8])]
    if dtype is torch.float32:
        yield operands, {"betas": (0.8, 0.99), "eps": 1e-3, "decay": 0.1}


CASES = {
    "adamw": adamw,
    "add": binary,
    "attention": attention,
    "attention_gradients": attention_gradients,
    "concat": concat,
    "dropout": dropout,
    "dequantize": dequantize,
    "frozen_head_gradients": head_gradients,
    "gate": gate,
    "gate_gradients": gate_gradients,
    "gather": gather,
    "gelu": elementwise({}, {"approximate": "tanh"}),
    "gelu_gradient": gelu_gradient,
    "head_gradients": head_gradients,
    "head_gradients_into": head_gradients_into,
    "head_scores": head_scores,
    "head_statistics": head_statistics,
    "layer_norm": layer_norm,
    "matmul": matmul,
    "matmul_into": matmul_into,
    "mul": binary,
    "packed_matmul": packed_matmul,
    "paged_attention": paged_attention,
    "quantized_matmul": quantized_matmul,
    "relu": elementwise({}),
    "replicated_all_gather": all_gather,
    "replicated_all_reduce": all_reduce,
    "replicated_all_reduce_TP": all_reduce,
    "replicated_all_reduce_identical_grad_inputs": all_reduce,
    "reshape": view(shape=(6, 8)),
    "rms_norm": rms_norm,
    "rms_norm_gradients": rms_norm_gradients,
    "rotary_pos_embed": rotate,
    "slice": view(ranges=(range(1), range(0, 3, 2))),
    "split": view(sizes=[3, 5], axis=2),
    "swish": elementwise({}),
    "transpose": view(order=(2, 0, 1)),
    "write_pages": write_pages,
}
