"""Shapes, values, gradients and refusals of every op in the table of cases."""

import contextlib
import inspect

import core_cases_collectives
import core_cases_elementwise
import core_cases_images
import core_cases_indexing
import core_cases_reductions
import core_cases_shaping
import core_cases_updates
import numpy as np
import popxl
import pytest
import torch
from core_programs import assert_close, evaluate, per_replica, program, random
from popart import popart_exception
from popxl import ops
from popxl.transforms import autodiff

pytestmark = pytest.mark.filterwarnings("ignore::popxl_torch.PortabilityWarning")

FAMILIES = (
    core_cases_elementwise,
    core_cases_shaping,
    core_cases_indexing,
    core_cases_reductions,
    core_cases_images,
    core_cases_updates,
    core_cases_collectives,
)
CASES = [case for family in FAMILIES for case in family.CASES]
#: These take graphs, buffers, streams or seeds, or make no op, and have tests of their own.
TESTED_APART = {
    *("call", "call_with_info", "conditional", "conditional_with_info", "repeat"),
    *("repeat_with_info", "remote_code_load", "code_copy"),
    *("host_load", "host_store", "remote_load", "remote_load_", "remote_store"),
    *("dropout", "shaped_dropout", "random_normal", "random_uniform"),
    *("create_random_seed", "split_random_seed"),
    *("multiply_tuple", "process_args", "reshape_handle_negative_axis", "to_collective_op"),
    "weight_decay_is_required",
}


def cases(wanted):
    return pytest.mark.parametrize("case", list(filter(wanted, CASES)), ids=lambda case: case.name)


def in_pytorch(array):
    return torch.tensor(array.astype(np.int64) if array.dtype == np.uint32 else array)


def assert_matches(actual, expected, case):
    expected = expected.detach().numpy()
    assert actual.dtype == (np.uint32 if expected.dtype == np.int64 else expected.dtype)
    if actual.dtype.kind == "f":
        is_half = np.float16 in [array.dtype for array in (actual, *case.inputs)]
        assert_close(actual, expected, 4e-3 if is_half else 1e-5)
    else:
        assert actual.shape == expected.shape
        np.testing.assert_array_equal(actual, expected)


def test_every_op_has_a_case():
    names = {
        name
        for module in (ops, ops.collectives, ops.var_updates)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name[0] != "_" and function.__module__.startswith(module.__name__)
    } - set(vars(ops._unsupported))
    assert names - {case.name.split(":")[0] for case in CASES} == TESTED_APART


@cases(lambda case: True)
def test_value(case, device):
    with program(case.replicas) as ir:
        inputs = [per_replica(array) for array in case.inputs]
        result = case.op(*inputs)
        actual, *after = evaluate(ir, device, result, *inputs[:1])
    expected = case.reference(*map(in_pytorch, case.inputs))
    assert result.shape == expected.shape[case.replicas > 1 :]
    assert_matches(actual, expected, case)
    for first in after:
        np.testing.assert_array_equal(first, actual if case.writes else case.inputs[0])


@cases(lambda case: case.grads)
def test_gradient(case, device):
    leaves = [in_pytorch(a).requires_grad_(i in case.grads) for i, a in enumerate(case.inputs)]
    result = case.reference(*leaves)
    weights = torch.tensor(random(*result.shape, seed=5)).to(result.dtype)
    expected = torch.autograd.grad(result, [leaves[index] for index in case.grads], weights)
    with program(case.replicas) as ir:
        inputs = [per_replica(array) for array in case.inputs]
        graph = ir.create_graph(lambda *ts: case.op(*ts), *inputs)
        site = ops.call_with_info(graph, inputs)
        info = autodiff(graph, grads_required=[graph.inputs[index] for index in case.grads])
        incoming = ops.init(**graph.outputs[0].spec) + per_replica(weights)  # it may be a shard
        grads = ops.call(info.graph, incoming, inputs_dict=info.inputs_dict(site))
        for actual, wanted in zip(evaluate(ir, device, *grads), expected):
            assert_matches(actual, wanted, case)


@cases(lambda case: case.blocked)
def test_no_gradient(case):
    with program(case.replicas) as ir:
        graph = ir.create_graph(lambda *ts: case.op(*ts), *map(per_replica, case.inputs))
        with pytest.raises(popart_exception, match="modifying op" if case.writes else "gradient"):
            autodiff(graph, grads_required=graph.inputs[:1])


@cases(lambda case: case.bad)
def test_refusal(case):
    for exception, *arrays in case.bad:
        with program(), pytest.raises(exception):
            case.op(*map(popxl.variable, arrays))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32])
def test_an_op_that_takes_a_dtype_when_it_is_built_can_run_with_it(dtype):
    """A refusal comes at the line that makes the op, never from inside PyTorch."""
    with program() as ir:
        results = []
        for case in CASES:
            if case.replicas == 1 and {array.dtype.name for array in case.inputs} == {"float32"}:
                inputs = [popxl.variable(np.ones(array.shape, dtype)) for array in case.inputs]
                with contextlib.suppress(popart_exception):
                    results.append(case.op(*inputs))
        assert len(results) > 50
        for result, actual in zip(results, evaluate(ir, "ipu_model", *results)):
            assert (actual.shape, actual.dtype) == (result.shape, result.dtype.as_numpy())


def test_indexing_agrees_with_numpy(device):
    rng, data = np.random.default_rng(0), random(4, 5, 3)

    def part(size):
        start, stop, step = (rng.choice([None, *range(-6, 0), *range(1, 7)]) for _ in range(3))
        return (
            rng.choice([*range(-size, -1), *range(size)])
            if rng.random() < 0.3
            else slice(start, stop, step)
        )

    keys = [tuple(map(part, data.shape[: rng.integers(4)])) for _ in range(150)]
    with program() as ir:
        t = popxl.variable(data)
        for key, actual in zip(keys, evaluate(ir, device, *(t[key] for key in keys))):
            assert_close(actual, data[key], 0)


def test_init_gives_zeros_on_each_execution_or_poison(device):
    def body(total):
        return total + ops.add_(ops.init((), popxl.float32), popxl.constant(1.0))

    with program() as ir:
        start = popxl.constant(0.0)
        (total,) = ops.repeat(ir.create_graph(body, start), 3, start)
        total, undefined = evaluate(ir, device, total, ops.init((2,), start.dtype, "t", "undef"))
    assert total == 3 and np.isnan(undefined).all()


@pytest.mark.parametrize("start", [-1, 2])
def test_a_window_may_not_overrun_its_axis(start, device):
    with program() as ir, pytest.raises(IndexError, match="overruns"):
        t = popxl.variable(random(3))
        evaluate(ir, device, ops.dynamic_slice(t, popxl.variable(start), [0], [2], False))
