import numpy as np
import popxl
import pytest
import torch
import torch.nn.functional as F
from addons_programs import assert_close, output_and_gradients, program, random, spec
from popxl_addons.layers import Conv2D


@pytest.mark.parametrize(
    "options, reference_options, pads",  # PyTorch pads left, right, top, bottom
    [
        ({"kernel_size": 3}, {}, (0, 0, 0, 0)),
        ({"kernel_size": (2, 3), "bias": False}, {"bias": False}, (0, 0, 0, 0)),
        ({"kernel_size": (2, 4), "paddings": "same_lower"}, {}, (2, 1, 1, 0)),
        (
            {"kernel_size": 2, "strides": (2, 3), "paddings": (0, 1, 2, 3), "dilations": (3, 1)},
            {"stride": (2, 3), "dilation": (3, 1)},
            (1, 3, 0, 2),
        ),
        ({"kernel_size": 1, "groups": 2, "partials_types": ["half"]}, {"groups": 2}, (0, 0, 0, 0)),
    ],
)
def test_values_and_gradients_match_pytorch(device, options, reference_options, pads):
    reference = torch.nn.Conv2d(4, 6, options["kernel_size"], **reference_options)
    for parameter in reference.parameters():
        parameter.data = torch.from_numpy(random(*parameter.shape))
    x = torch.tensor(random(2, 4, 5, 6), requires_grad=True)
    y = reference(F.pad(x, pads))
    dy = random(*y.shape, seed=1)
    y.backward(torch.from_numpy(dy))

    results = output_and_gradients(device, Conv2D(6, **options), reference, x, dy)
    grads = [p.grad.view(1, 6, 1, 1) if p.ndim == 1 else p.grad for p in reference.parameters()]
    assert len(results) == 2 + len(grads)
    for actual, expected in zip(results, [y, x.grad, *grads]):
        assert_close(actual, expected)


def test_variables_start_small_with_the_inputs_dtype_and_the_layers_grouping():
    np.random.seed(0)
    with program(4) as ir:
        layer = Conv2D(6, (2, 3), groups=2, replica_grouping=ir.replica_grouping(stride=2))
        factories, _ = layer.create_graph(spec(1, 8, 5, 5, dtype=popxl.float16))
    weight, bias = factories.weight.next_data(), factories.bias.next_data()
    assert (weight.shape, bias.shape) == ((2, 6, 4, 2, 3), (2, 1, 6, 1, 1))
    assert weight.dtype == bias.dtype == np.float16
    assert weight.std() > 0.015 and abs(weight).max() <= np.float16(0.04) and not bias.any()


def test_it_refuses_an_input_without_a_batch_and_passes_on_its_hints():
    with program():
        with pytest.raises(ValueError, match=r"\(4, 5, 5\)"):
            Conv2D(2, 1).create_graph(spec(4, 5, 5))
        with pytest.raises(ValueError, match="proportion"):
            Conv2D(2, 1, available_memory_proportions=[2]).create_graph(spec(1, 4, 5, 5))
