"""At real models' shapes, 16 or 64 threads share the work, and give what one thread does.

The work is counted in basic blocks, so the result does not depend on the cores or their load.
"""

import ctypes
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from kernel_cases import SEED, ints
from kernel_libraries import built_with, fastest_instruction_set, kernels_of

from modelling.heads import Heads
from popxl_torch.engine.backends.cpu import matmul, rows
from popxl_torch.engine.ops.attention import ATTENTION, ATTENTION_GRADIENTS
from popxl_torch.engine.ops.cache import PAGED_ATTENTION, WRITE_PAGES
from popxl_torch.engine.ops.gating import GATE
from popxl_torch.engine.ops.products import PACKED_MATMUL
from popxl_torch.engine.ops.quantized import QUANTIZED_MATMUL
from popxl_torch.engine.ops.rms_norm import RMS_NORM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threads")]

# Heads, and the hidden and inner widths.
MODELS = {
    "gptj": (Heads(16, 16, 256, 0), 4096, 16384),
    "smollm2": (Heads(15, 5, 64, 0), 960, 2560),
}
BATCH, LENGTH, CONTEXT, RANK = 4, 256, 2048, 8
FEATURES, DEPTH = 16, 8  # Threads divide neither a head nor a depth, so small ones save time.


class Shard(NamedTuple):
    heads: int
    key_heads: int
    queries: int
    hidden: int
    inner: int


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """A library, and its threads' counts. Threads take equal shares where they would race."""
    folder, source = tmp_path_factory.mktemp("counted"), Path(__file__).with_name("counted_work.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", folder / "count.so"], check=True)
    counter = ctypes.CDLL(str(folder / "count.so"), ctypes.RTLD_GLOBAL)
    counts = (ctypes.c_long * 8 * 64).in_dll(counter, "blocks_by_thread")
    flags = ["-O0", "-fsanitize-coverage=trace-pc", "-Ddynamic=static", "-Dguided=static"]
    library = built_with(flags, fastest_instruction_set(), folder)
    return library, torch.frombuffer(counts, dtype=torch.int64)[::8]


def run(library, op, *operands, **attrs):
    return lambda: kernels_of(library, op)[0].run(*operands, **attrs)


def pages(shard, tokens, features):
    table = torch.randperm(CONTEXT // 16, dtype=torch.int32)[None]
    cache = torch.randn(2, CONTEXT // 16, 16, shard.key_heads, features)
    return cache, [table, ints([0, tokens]), ints([CONTEXT])]


def decoding(library, shard):
    (cache, sequences), q = pages(shard, 1, FEATURES), torch.randn(1, shard.heads, FEATURES)
    return run(library, PAGED_ATTENTION, q, *cache, *sequences, ints(CONTEXT), torch.tensor(0.1))


def writing_a_prompt(library, shard):
    (cache, sequences), new = pages(shard, 1024, 64), torch.randn(2, 1024, shard.key_heads, 64)
    return lambda: run(library, WRITE_PAGES, *cache.clone(), *new, *sequences)()


def attention_operands(shard):
    heads = [shard.heads, shard.key_heads, shard.key_heads]
    qkv = torch.randn(BATCH, LENGTH, sum(heads), FEATURES).split(heads, 2)
    segments = torch.zeros(BATCH, LENGTH, dtype=torch.int32)
    return [*qkv, segments, segments, ints(LENGTH), torch.tensor(0.1), SEED]


def attention(library, shard):
    return run(library, ATTENTION, *attention_operands(shard), causal=True, rate=0)


def attention_gradients(library, shard):
    operands, attrs = attention_operands(shard), {"causal": True, "rate": 0}
    out, statistics = run(library, ATTENTION, *operands, **attrs)()
    return run(library, ATTENTION_GRADIENTS, torch.randn_like(out), statistics, *operands, **attrs)


def product(function, library, m, k, n):
    a, b = torch.randn(m, k), torch.randn(k, n)
    return lambda: function(library, torch.empty(m, n), a, b, None)


def projection(library, shard):
    return product(matmul.blocked_product, library, BATCH * LENGTH, DEPTH, shard.queries)


def weight_gradient(library, shard):
    return product(matmul.blocked_product, library, shard.queries, DEPTH, shard.hidden)


def adapter(library, shard):
    return product(matmul.thin_product, library, BATCH * LENGTH, RANK, shard.queries)


def adapter_gradient(library, shard):
    return product(matmul.thin_product, library, RANK, LENGTH, shard.queries)


def packed(library, op, name, x, *weights):
    (kernel,) = (kernel for kernel in kernels_of(library, op) if kernel.name == name)
    return partial(kernel.run, *kernel.packed([x, *weights]))


def one_token(library, shard):
    x, weight = torch.randn(1, DEPTH), torch.randn(DEPTH, shard.inner)
    return packed(library, PACKED_MATMUL, "panels", x, weight)


def one_quantised_token(library, shard):
    codes = torch.randint(256, (shard.inner, 1, 64), dtype=torch.uint8)
    x, factors = torch.randn(1, 64), torch.rand(2, shard.inner, 1, 1).half() / 256
    return packed(library, QUANTIZED_MATMUL, "integer_panels", x, codes, *factors)


def gate(library, shard):
    return run(library, GATE, *torch.randn(2, LENGTH, shard.inner), activation="swish")


def norm(library, shard):
    x = torch.randn(LENGTH, shard.hidden)
    return run(library, RMS_NORM, x, x[0], eps=1e-5, offset=0.0)


def softmax(library, shard):
    logits = torch.randn(LENGTH, 2048)
    return lambda: rows.log_sum_exp(library, logits)


SPLIT = [decoding, attention, attention_gradients, projection, adapter_gradient]
# For these, no other tp is harder.
OTHERS = [(weight_gradient, 8), (adapter, 8), (writing_a_prompt, 8), (gate, 8)]
OTHERS += [(norm, 1), (softmax, 1), (one_token, 1), (one_quantised_token, 1)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("work, tp", [(w, tp) for w in SPLIT for tp in (1, 2, 4, 8)] + OTHERS)
def test_most_threads_get_a_fair_share(work, tp, model, counted):
    (library, counts), (heads, hidden, inner) = counted, MODELS[model]
    own, keys = heads.per_shard("qk", tp)
    torch.manual_seed(0)
    call = work(library, Shard(own, keys, own * heads.size, hidden, inner // tp))
    torch.set_num_threads(1)
    expected = call()
    for threads in (16, 64):
        torch.set_num_threads(threads)
        counts.zero_()
        torch.testing.assert_close(call(), expected, atol=1e-5, rtol=1e-5)
        assert (counts > counts.max() / 4).sum() >= threads * 3 / 4, counts[:threads].tolist()
