import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
import torch.nn.functional as F
from addons_programs import assert_close, program, random, spec, store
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

    with program() as ir:
        factories, graph = Conv2D(6, **options).create_graph(spec(*x.shape))
        variables = factories.init()
        site = graph.bind(variables).call_with_info(popxl.constant(x.detach()))
        gradient = addons.autodiff(graph)
        saved = gradient.grad_graph_info.inputs_dict(site)
        streams = store(site.outputs[0], *gradient.call(popxl.constant(dy), args=saved))
    with popxl.Session(ir, device) as session:
        session.write_variables_data(Conv2D.torch_mapping(variables, reference))
        results = session.run()
    grads = [p.grad.view(1, 6, 1, 1) if p.ndim == 1 else p.grad for p in reference.parameters()]
    assert len(streams) == 2 + len(grads)
    for stream, expected in zip(streams, [y, x.grad, *grads]):
        assert_close(results[stream], expected)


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
