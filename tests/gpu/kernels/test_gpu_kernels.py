"""Every kernel of the GPU's backend gives what its op's plain form does."""

import kernel_cases
import pytest
import torch
from kernel_cases import SEED, bias, ints, normal
from torch.utils._pytree import tree_leaves

from popxl_torch.engine.backends.cuda import candidates, quantized
from popxl_torch.engine.backends.cuda.attention import both_ways
from popxl_torch.engine.backends.protocol import Operand
from popxl_torch.engine.ir import dtypes
from popxl_torch.engine.ops import head
from popxl_torch.engine.ops.attention import ATTENTION, ATTENTION_GRADIENTS_GIVEN_OUTPUT
from popxl_torch.engine.ops.updates import ADAMW

HALVES = (torch.bfloat16, torch.float16)
KERNELS = {
    f"{c.kernel.op.name}-{c.kernel.name}": c.kernel for c in candidates(torch.device("meta"))
}
BACKWARD = ATTENTION_GRADIENTS_GIVEN_OUTPUT


def attention(dtype):
    for lengths, features, causal, rate, group, reach, window in [
        ((1, 1), 1, True, 0, 1, 1, 9),
        ((70, 70), 20, True, 0.3, 2, 9, 40),
        ((33, 75), 64, False, 0.3, 1, 20, 2),  # A segment of the queries has no key.
        ((67, 67), 24, True, 0, 2, 0, 13),
        ((35, 35), 256, True, 0, 1, 0, 99),
    ]:
        q, (k, v) = (
            normal(dtype, 2, lengths[0], 2, features),
            normal(dtype, 2, 2, lengths[1], 2 // group, features),
        )
        segments = torch.randint(3, (2, lengths[0]), dtype=torch.int32).sort().values
        if rate:  # Segments may also come in pieces.
            segments[0] = segments[0].roll(5)
        of_keys = segments if causal else torch.randint(2, (2, lengths[1]), dtype=torch.int32)
        scalars = [ints(window), torch.tensor(features**-0.5), SEED]
        operands = [q, k, v, segments, of_keys, *scalars, *bias(dtype, 2, reach)]
        yield operands, {"causal": causal, "rate": rate}


def gates(count):
    def cases(dtype):
        for activation, shape in [("swish", (2, 1031)), ("gelu", (3, 5)), ("gelu_tanh", (1, 64))]:
            yield list(3 * normal(dtype, count, *shape)), {"activation": activation}

    return cases


def rms_norm(dtype):
    for shape, offset in [((3, 5), 0.0), ((2, 3, 32), 1.0), ((21, 77), 0.0), ((2, 1100), 0.0)]:
        yield [normal(dtype, *shape) + 2, normal(dtype, shape[-1])], {"eps": 1e-2, "offset": offset}


def gradients_of(cases):
    return lambda dtype: [
        ([torch.randn_like(x), x, w], attrs) for (x, w, *_), attrs in cases(dtype)
    ]


def rotate(dtype):
    for length, heads, features, pairs in [(1, 2, 8, 4), (3, 19, 40, 5), (2, 1, 3, 1)]:
        yield [normal(dtype, 2, length, heads, features), *normal(dtype, 2, 2, length, pairs)], {}


def dropout(dtype):
    return [([normal(dtype, *shape), SEED], {"p": 0.3}) for shape in [(1,), (3, 7, 101)]]


def dequantize(dtype):
    for (_, *matrix), _ in kernel_cases.quantized_products(dtype, [2], [(1, 1), (11, 9)]):
        yield matrix, {"to": dtypes.float_type(torch.empty(0, dtype=dtype))}


# The CPU's cases, but smaller where the interpreter would take long.
CASES = {
    **kernel_cases.CASES,
    "attention": attention,
    "dequantize": dequantize,
    "dropout": dropout,
    "gate": gates(2),
    "gate_gradients": gates(4),
    "layer_norm_gradients": gradients_of(kernel_cases.layer_norm),
    "quantized_matmul": lambda dtype: kernel_cases.quantized_products(
        dtype, [1, 18], [(1, 1), (21, 7)]
    ),
    "rms_norm": rms_norm,
    "rms_norm_gradients": gradients_of(rms_norm),
    "rotary_pos_embed": rotate,
}


def strided(t):
    """A copy in which the last axis is the slowest, and no element is next to another."""
    room = t.new_empty((*t.shape[::-1], 2))[..., 0]
    return room.permute(tuple(reversed(range(t.dim())))).copy_(t)


def placed(kernel, operands, device, lay_out=torch.clone):
    on_host = kernel.host_operands
    return [lay_out(t if n in on_host else t.to(device)) for n, t in enumerate(operands)]


def assert_agree(found, expected, dtype):
    """To within a few roundings of the operands' type, relative to the largest result."""
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        scale = max([1, *theirs.abs().flatten().topk(min(1, theirs.numel())).values.tolist()])
        least = 2e-5 if ours.is_cuda else 5e-6  # Tensor cores truncate their sums.
        atol = max(2 * torch.finfo(dtype).eps, least) * scale * theirs.is_floating_point()
        torch.testing.assert_close(ours.cpu(), theirs, atol=atol, rtol=0)


def check(kernel, operands, attrs, device, dtype, lay_out=torch.clone):
    given, copies = placed(kernel, operands, device, lay_out), map(torch.clone, operands)
    if kernel.op is ATTENTION:
        grad, backward = torch.randn_like(operands[0]), KERNELS[f"{BACKWARD.name}-{kernel.name}"]
        found = both_ways(kernel.run, backward.run, lay_out(grad.to(device)), *given, **attrs)
        expected = both_ways(ATTENTION.run, BACKWARD.run, grad, *copies, **attrs)
    else:
        found, expected = kernel.run(*given, **attrs), kernel.op.run(*copies, **attrs)
    assert_agree(found, expected, dtype)
    return found, expected


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "name", [name for name in KERNELS if KERNELS[name].op not in (BACKWARD, ADAMW)]
)
def test_a_kernel_gives_what_the_plain_form_does(name, gpu):
    """Each case comes in float32 with odd strides, and in one of the half precisions."""
    kernel = KERNELS[name]
    runs = [(torch.float32, strided, case) for case in accepted(kernel, torch.float32)]
    for turn, dtype in enumerate(HALVES):
        cases = accepted(kernel, dtype)
        runs += [(dtype, torch.clone, case) for case in cases[turn::2] or [cases[0]]]
    for dtype, lay_out, (operands, attrs) in runs:
        found, expected = check(kernel, operands, attrs, gpu, dtype, lay_out)
        if kernel.op.name == "dropout":
            assert torch.equal(found.cpu() == 0, expected == 0)


@pytest.mark.parametrize("lay_out", [torch.clone, strided])
def test_fused_adamw_whose_state_is_float32(lay_out, gpu):
    (case,) = accepted(KERNELS["adamw-fused"], torch.float32)
    check(KERNELS["adamw-fused"], *case, gpu, torch.float32, lay_out)


def accepted(kernel, dtype):
    return [
        (operands, attrs)
        for operands, attrs in CASES[kernel.op.name](dtype)
        if kernel.accepts(*(Operand(tuple(t.shape), t.dtype) for t in operands), **attrs)
    ]


def test_flash_attention_takes_odd_strides_and_leaves_a_segment_in_pieces_alone(gpu):
    kernel = KERNELS["attention-varlen"]
    operands, attrs = accepted(kernel, torch.float16)[0]
    check(kernel, operands, attrs, gpu, torch.float16, strided)
    operands[3][0, -2:] = operands[3][0, 0]
    check(kernel, operands, attrs, gpu, torch.float16)


def test_a_long_context_is_split_and_stale_places_are_never_read(gpu):
    length, kernel = 700, KERNELS["paged_attention-triton"]
    keys, values = normal(torch.float32, 2, 45, 16, 1, 24)
    table = torch.randperm(45, dtype=torch.int32)[None]
    for t in (keys, values):
        t[table[0, -2], length % 16 :] = t[table[0, -1]] = torch.nan
    for window in (1, 300, 2**31 - 1):
        others = [table, ints([1, 3]), ints([length]), ints(window), torch.tensor(0.5)]
        check(
            kernel, [normal(torch.float32, 4, 3, 24), keys, values, *others], {}, gpu, torch.float32
        )


def test_the_cache_finds_a_token_among_hundreds_of_sequences(gpu):
    counts = torch.zeros(300, dtype=torch.int32)
    counts[[0, 127, 128, 129, 299]] = 2
    sequences = [torch.arange(300).int()[:, None], ints([0, *counts.cumsum(0)]), counts + 1]
    cache, new = normal(torch.float32, 2, 300, 3, 1, 4), normal(torch.float32, 2, 10, 1, 4)
    check(KERNELS["write_pages-triton"], [*cache, *new, *sequences], {}, gpu, torch.float32)


@pytest.mark.parametrize("page, length", [(-1, 1), (2, 1), (0, 5), (0, -3)])
def test_a_place_outside_the_cache_is_not_written(page, length, gpu):
    kernel, room = KERNELS["write_pages-triton"], torch.zeros(6, 4, 1, 8, device=gpu)
    operands = [*torch.ones(2, 1, 1, 8), ints([[page]]), ints([0, 1]), ints([length])]
    kernel.run(room[2:4], room[2:4], *(t.to(gpu) for t in operands))
    assert not room.any()


def test_offsets_into_the_cache_have_64_bits(gpu):
    """Three pages, of which the last lies beyond element 2**31. A CPU maps only those."""
    room = torch.empty(2**31 + 2**12, dtype=torch.float16, device=gpu)
    cache = [room[at:].as_strided((3, 16, 1, 16), (2**30, 16, 16, 1)) for at in (0, 256)]
    new = normal(torch.float16, 2, 1, 1, 16).to(gpu)
    sequences = [ints(values).to(gpu) for values in ([[2]], [0, 1], [1])]
    KERNELS["write_pages-triton"].run(*cache, *new, *sequences)
    assert torch.equal(room[2**31 :][:16], new[0].flatten())
    scalars = ints(9).to(gpu), torch.tensor(1.0).to(gpu)
    out = KERNELS["paged_attention-triton"].run(new[0], *cache, *sequences, *scalars)
    assert torch.equal(out, new[1])


def test_a_weights_gradient_is_not_rounded_before_it_is_added(gpu):
    a, b = torch.ones(8, 2), torch.tensor([[256.0], [1.0]]).repeat(1, 8)  # bfloat16 has no 257.
    total = torch.zeros(8, 8, device=gpu)
    found = KERNELS["matmul_into-unrounded"].run(
        total, *(t.to(gpu, torch.bfloat16) for t in (a, b))
    )
    assert found.data_ptr() == total.data_ptr()
    assert total.unique().tolist() == [257]


def test_the_head_and_a_decoded_product_work_in_several_pieces(gpu, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(quantized, "_DECODED_AT_ONCE", 1)
    for name in ("head_scores", "head_gradients"):
        operands, attrs = list(CASES[name](torch.float32))[-1]
        check(KERNELS[f"{name}-triton"], operands, attrs, gpu, torch.float32)
    for operands, attrs in kernel_cases.quantized_products(torch.float32, [3], [(70, 1)]):
        check(KERNELS["quantized_matmul-decoded"], operands, attrs, gpu, torch.float32)


def test_rows_longer_than_a_block_and_more_than_the_programs(gpu, monkeypatch):
    monkeypatch.setattr("popxl_torch.engine.backends.cuda.norms._MOST_SUMS", 2)
    x, weight = normal(torch.float32, 2, 5, 600), normal(torch.float32, 600)
    check(KERNELS["layer_norm_gradients-triton"], [*x, weight], {"eps": 1e-5}, gpu, torch.float32)
    operands = [
        normal(torch.float32, 2, 4),
        normal(torch.float32, 4200, 4),
        ints([4199, 7]),
        ints(0),
    ]
    attrs = {"classes": 4200, "keep": 0}
    check(KERNELS["head_statistics-triton"], operands, attrs, gpu, torch.float32)
