"""Each fused op against its plain PopXL form, by every route that the engine may take."""

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from popxl import ops

from modelling import kernels
from modelling.plain_attention import DistanceBias, Sequences
from popxl_torch import fast
from popxl_torch.engine.backends.protocol import Backend
from popxl_torch.engine.ops import head
from popxl_torch.engine.runtime import executable

# The harness passes variables by value, and reads what was written from the outputs.
pytestmark = pytest.mark.filterwarnings("ignore:.*passes that by value")


@pytest.fixture(params=["kernels", "plain forms"], autouse=True)
def route(request, monkeypatch):
    if request.param == "plain forms":
        monkeypatch.setattr(executable, "default_backend", Backend)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_forms_agree(build, *arrays, differentiate=0):
    """`build(fused, *tensors)` returns tensors. Also compares the leading inputs' gradients."""
    results = []
    for fused in (False, True):
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            inputs = [popxl.variable(array) for array in arrays]
            graph = ir.create_graph(build, fused, *inputs)
            call = ops.call_with_info(graph, *inputs)
            outputs = list(call.outputs)
            if differentiate:
                upstream = [popxl.constant(normal(*t.shape, seed=9)) for t in outputs]
                info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:differentiate])
                outputs += ops.call(info.graph, *upstream, inputs_dict=info.inputs_dict(call))
            streams = [addons.host_store(t) for t in outputs]
        with popxl.Session(ir, fast.Device() if fused else "ipu_model") as session:
            found = session.run()
        results.append([found[stream] for stream in streams])
    for plain, fused in zip(*results):
        assert np.isfinite(plain).all()
        np.testing.assert_allclose(fused, plain, atol=2e-5)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length, features", [(1, 1), (33, 20), (130, 64)])
def test_attention_with_dropout_and_scattered_segments(length, features, causal, threads):
    segments = np.random.default_rng(0).integers(3, size=(2, length))
    segments[1].sort()
    qkv = [normal(2, length, 2, features, seed=seed) for seed in range(3)]

    def build(fused, *inputs):
        dropout = popxl.constant([7, 2**32 - 1], popxl.uint32), 0.3
        keys = None if causal else inputs[3]
        return kernels.attention(inputs[:3], *inputs[3:], dropout, fused, key_segments=keys)

    assert_forms_agree(build, *qkv, segments, 50, features**-0.5, differentiate=3)


@pytest.mark.parametrize("length, window", [(9, 100), (9, 3), (9, 1), (600, 70)])
def test_attention(length, window):
    segments = np.array([[1] * 4 + [2] * 3 + [0] * (length - 7), [1] * length])
    qkv = [normal(2, length, 3, 4, seed=seed) for seed in range(3)]

    def build(fused, *inputs):
        return kernels.attention(inputs[:3], *inputs[3:], dropout=None, fused=fused)

    assert_forms_agree(build, *qkv, segments, window, 0.7, differentiate=3)


@pytest.mark.parametrize("pieces", [1, 2])
def test_attention_to_other_keys(pieces):
    segments, keys = np.array([[1, 1, 2, 2, 2], [1, 1, 1, 0, 0]]), np.array([[1, 2, 2], [1, 1, 1]])
    qkv = [normal(2, length, 3, 4, seed=seed) for seed, length in enumerate((5, 3, 3))]

    def build(fused, *inputs):
        out = kernels.attention(inputs[:3], *inputs[3:6], None, fused, pieces, inputs[6])
        return out * popxl.constant((segments > 0)[..., None, None], out.dtype)

    assert_forms_agree(build, *qkv, segments, 1, 0.7, keys, differentiate=3)


BUCKETS = (4, 3, 3, 1, 0, 2, 4)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("pieces", [1, 2])
def test_attention_with_shared_key_heads_and_a_bias(causal, pieces):
    segments = np.array([[1] * 20 + [2] * 21, [1] * 41])
    qkv = [normal(2, 41, heads, 4, seed=seed) for seed, heads in enumerate((6, 2, 2))]

    def build(fused, q, k, v, table, *others):
        bias, keys = DistanceBias(table, BUCKETS), None if causal else others[0]
        return kernels.attention([q, k, v], *others, None, fused, pieces, keys, bias)

    assert_forms_agree(build, *qkv, normal(5, 6), segments, 30, 0.7, differentiate=4)


@pytest.mark.parametrize("window, biased", [(100, False), (2, False), (100, True)])
@pytest.mark.parametrize(
    "tokens, ends, lengths",
    [(12, [7, 8, 10], [40, 1, 2]), (2, [1, 2], [80, 1]), (2, [1, 1], [4, 0]), (9, [8], [21])],
    ids=str,
)
def test_paged_attention(tokens, ends, lengths, window, biased, threads):
    pages = np.random.default_rng(0).permutation(15).reshape(3, 5)[: len(ends)]
    qkv = [normal(tokens, heads, 16, seed=seed) for seed, heads in enumerate((6, 3, 3))]
    cache = [normal(16, 16, 3, 16, seed=seed) for seed in range(2)]

    def build(fused, q, k, v, keys, values, packed, table, window, scale):
        sequences, bias = Sequences.unpack(packed), DistanceBias(table, BUCKETS) if biased else None
        written = kernels.write_pages([keys, values], [k, v], sequences, fused)
        out = kernels.paged_attention(q, written, sequences, window, scale, fused, bias)
        return [out[: ends[-1]], keys[:15], values[:15]]

    packed = np.column_stack([ends, lengths, pages])
    assert_forms_agree(build, *qkv, *cache, packed, normal(5, 6), window, 0.7)


@pytest.mark.parametrize("positions", [[[2, 3, 4], [0, 1, -1]], [[150], [0]], [[3], [-1]]], ids=str)
def test_a_cache_with_one_page_for_each_slot(positions):
    positions, slots = np.array(positions), [2, 0]
    q, k, v = (normal(*positions.shape, 3, 16, seed=seed) for seed in range(3))
    keys, values = (normal(3, 160, 3, 16, seed=seed) for seed in range(2))
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = [popxl.variable(t) for t in (keys, values)]
        query, *new, window, scale = map(popxl.constant, (q, k, v, 3, 0.7))
        places = popxl.constant(slots), popxl.constant(positions)
        written = fast.write_cache_(cache, new, *places)
        stream = addons.host_store(fast.read_cache(query, written, *places, window, scale))
    with popxl.Session(ir, fast.Device()) as session:
        found = session.run()[stream]
    expected = np.zeros_like(q)
    for row, column in np.argwhere(positions >= 0):
        slot, end = slots[row], positions[row, column] + 1
        keys[slot, end - 1], values[slot, end - 1] = k[row, column], v[row, column]
        seen = slice(max(0, end - 3), end)
        weights = np.exp(0.7 * (keys[slot, seen] * q[row, column]).sum(-1, keepdims=True))
        expected[row, column] = (weights * values[slot, seen]).sum(0) / weights.sum(0)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(offset):
    def build(fused, x, weight):
        return kernels.rms_norm(x, weight, 1e-2, offset, fused)

    assert_forms_agree(build, normal(2, 3, 21), normal(21), differentiate=2)


@pytest.mark.parametrize("kept", [0, 1000, 10**6], ids="keeping {} logits".format)
@pytest.mark.parametrize(
    "labels", [[3, -1, 100, 163, 164, 289, -1], [-1] * 7], ids=["some", "none"]
)
def test_head_statistics(labels, kept, monkeypatch):
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)

    def build(fused, *inputs):
        supervised = popxl.constant(np.array(labels) >= 0, popxl.float32)
        return [t * supervised for t in kernels.head_statistics(*inputs, 290, fused)]

    assert_forms_agree(
        build, normal(7, 5), normal(200, 5), normal(200), labels, 100, differentiate=3
    )


def test_head_scores_prefer_the_first_of_equal_logits(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    weight = np.round(normal(100, 5))
    weight = np.concatenate([weight, weight])  # whole numbers, so that ties are exact
    weight[190:] = 9  # padding

    def build(fused, *inputs):
        return kernels.head_scores(*inputs[:2], None, *inputs[2:], 290, fused)

    assert_forms_agree(build, np.round(normal(7, 5)), weight, [3, 0, 100, 163, 164, 289, 5], 100)


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_adamw(decay):
    weight, gradient, first, second = (normal(5, 7, seed=seed) for seed in range(4))

    def build(fused, *inputs):
        kernels.adamw(inputs[:4], *inputs[4:], (0.8, 0.99), 1e-3, decay, fused)
        return inputs[:4]

    assert_forms_agree(build, weight, gradient, first, second**2, 0.1, 3.0, 8.0)
