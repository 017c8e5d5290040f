import numpy as np
import popxl
import pytest
import torch
from addons_programs import program, random, run, spec, store
from popxl_addons.layers.linear_gq import LinearGQ, group_quantize_compress_numpy
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_decompress,
    group_quantize_decompress_numpy,
)


def quantised(t, size, dim):
    """What compressing and decompressing leaves, worked out one group at a time."""
    moved = np.moveaxis(t, dim, -1)
    groups = []
    for group in moved.reshape(-1, size):
        low = np.float16(group.min())
        scale = (np.float16(group.max()) - low) / np.float16(15)
        groups.append([np.float16(round(float((x - low) / scale))) * scale + low for x in group])
    return np.moveaxis(np.float16(groups).reshape(moved.shape), -1, dim)


def test_codes_round_half_to_even_and_the_first_takes_the_top_bits():
    packed, scale, bias = group_quantize_compress_numpy(
        np.float32([1, 2, 3, 4, 0, 15, 2.5, 3.5]) * 2 - 7, 8, 0
    )
    assert (packed.tolist(), scale.tolist(), bias.tolist()) == ([[0x1234, 0x0F24]], [[2]], [[-7]])
    assert (packed.dtype, scale.dtype, bias.dtype) == (np.uint16, np.float16, np.float16)


@pytest.mark.parametrize(("dim", "shape"), [(0, (16, 4, 1)), (1, (8, 4, 2)), (-2, (8, 4, 2))])
def test_any_axis_of_any_rank_round_trips(dim, shape):
    t = random(8, 16, 4)
    packed, scale, bias = group_quantize_compress_numpy(t, 8, dim)
    assert (packed.shape, scale.shape, bias.shape) == ((*shape, 2), (*shape, 1), (*shape, 1))
    restored = group_quantize_decompress_numpy(packed, scale, bias, dim)
    assert np.array_equal(restored, quantised(t, 8, dim))


def test_a_constant_group_survives_and_an_overflowing_code_is_reported():
    t = np.full((1, 4), 1.5, np.float32)
    assert np.array_equal(
        group_quantize_decompress_numpy(*group_quantize_compress_numpy(t, 4, 1), 1), t
    )
    with pytest.warns(UserWarning, match="overflows"):
        group_quantize_compress_numpy(np.float32([1.0, 1.0005, 1.001, 1.0014]), 4, 0)


@pytest.mark.parametrize(
    ("values", "size"), [([np.nan] * 4, 4), ([0, 1, 2, np.inf], 4), (range(6), 6), (range(12), 8)]
)
def test_impossible_groups_are_refused(values, size):
    with pytest.raises(ValueError, match=r"finite|multiple of 4"):
        group_quantize_compress_numpy(np.float32(values), size, 0)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_the_op_decompresses_with_or_without_the_last_axis(device, dim):
    t = random(8, 16)
    packed, scale, bias = group_quantize_compress_numpy(t, 4, dim)
    with program() as ir:
        operands = [popxl.variable(a) for a in (packed, scale[..., 0], bias)]
        streams = store(group_quantize_decompress(*operands, dim))
        for bad in ([operands[0].flatten(), *operands[1:]], [*operands[:2], operands[2].flatten()]):
            with pytest.raises(ValueError, match="groups"):
                group_quantize_decompress(*bad)
    (found,) = run(ir, device, streams)
    assert found.dtype == np.float16 and np.array_equal(found, quantised(t, 4, dim))


@pytest.mark.parametrize(
    ("dim", "groups", "dtype", "bias"),
    [(-1, (8, 4), popxl.float16, True), (0, (16, 2), popxl.float32, False)],
)
@pytest.mark.filterwarnings("ignore:.*four-bit weights in float32")
def test_the_layer_is_a_linear_with_quantised_weights(device, dim, groups, dtype, bias):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(8, 16, bias).to(dtype.as_torch()), random(3, 8)
    with program() as ir:
        t = popxl.constant(x, dtype)
        factories, graph = LinearGQ(16, bias, group_size=4, dim=dim).create_graph(t)
        assert not any(factory.next_data().any() for factory in factories.values_flat())
        variables = factories.init()
        (stream,) = store(*graph.bind(variables).call(t))
        with pytest.raises(ValueError, match="group_size"):
            LinearGQ(16).create_graph(spec(3, 8))
    assert [v.shape for v in graph.graph.inputs[1:4]] == [(*groups, 1)] * 3
    with popxl.Session(ir, device) as session:
        session.write_variables_data(LinearGQ.torch_mapping(variables, linear, dtype, 4, dim))
        found = session.run()[stream]
    weight = quantised(linear.weight.detach().numpy().T, 4, dim).astype(np.float32)
    expected = x @ weight + (linear.bias.detach().numpy() if bias else 0)
    np.testing.assert_allclose(found, expected, atol=3e-3 if dtype is popxl.float16 else 1e-5)
