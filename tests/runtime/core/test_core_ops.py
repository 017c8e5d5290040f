"""Shapes, values, gradients and refusals of every op in the table of cases."""

import inspect

import numpy as np
import popxl
import pytest
import torch
from core_op_cases import CASES, TESTED_APART
from core_programs import assert_close, evaluate, per_replica, program, random
from popart import popart_exception
from popxl import ops
from popxl.transforms import autodiff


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
    names = {name for name in vars(ops) if name[0] != "_"} - {"collectives", "var_updates"}
    for module in (ops.collectives, ops.var_updates):
        functions = inspect.getmembers(module, inspect.isfunction)
        names |= {n for n, f in functions if f.__module__ == module.__name__ and n[0] != "_"}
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
        grads = ops.call(info.graph, per_replica(weights), inputs_dict=info.inputs_dict(site))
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


@pytest.mark.parametrize(
    "exception, use",
    [
        (popart_exception, "t ** 2"),
        (popart_exception, "ops.var_updates.accumulate_(t, t, 0.0)"),
        (TypeError, "ops.add(t, 1.0)"),
        (TypeError, "t < t"),
        (TypeError, "t // t"),
        (TypeError, "abs(t)"),
        (TypeError, "list(t)"),
        (TypeError, "1 in t"),
        (TypeError, "t[None]"),
        (TypeError, "t[..., 0]"),
        (TypeError, "t.reshape(3, 2)"),
        (ValueError, "t[-1]"),
        (ValueError, "len(t[0, 0])"),
        (ValueError, "t.reshape((0, 6))"),
        (ValueError, "t.reshape((-1, -1))"),
        (ValueError, "ops.split(t, 0)"),
        (ValueError, "ops.slice(t, step=2)"),
        (ValueError, "ops.init((2,), t.dtype, init_type='ones')"),
        (ValueError, "ops.dropout(t, t, 0.5)"),
        (ValueError, "ops.split_random_seed(t)"),
        (ValueError, "ops.var_updates.adam_updater(t, t, weight_decay=0.1)"),
        (ValueError, "ops.var_updates.adam_updater(t, t, time_step=t[0, 0])"),
        (ValueError, "ops.collectives.replicated_all_reduce(t, 'median')"),
        (ValueError, "ops.collectives.replicated_slice(t, 1)"),
        (NotImplementedError, "ops.collectives.replicated_all_gather(t, 1, None, 'new_axis')"),
    ],
)
def test_misuse(exception, use):
    with program(2), pytest.raises(exception):
        eval(use, {"ops": ops, "t": popxl.variable(random(2, 3))})


def seed(*words):
    return popxl.constant(words, popxl.uint32)


def test_dropout_scales_what_it_keeps_and_its_gradient_keeps_the_same(device):
    with program(2) as ir:
        x = popxl.variable(np.ones(10_000, np.float32))
        graph = ir.create_graph(ops.dropout, x, seed(1, 2), 0.2)
        site = ops.call_with_info(graph, x, seed(1, 2))
        info = autodiff(graph, grads_required=graph.inputs[:1])
        (grad,) = ops.call(info.graph, x * 2, inputs_dict=info.inputs_dict(site))
        others = [ops.dropout(x, seed(*words), 0.2) for words in ((1, 3), (2, 2))]
        y, dx, *others = evaluate(ir, device, site.outputs[0], grad, *others)
    assert set(y.flat) == {0, 1.25} and abs(y.mean() - 1) < 0.02
    assert_close(y[0], y[1])
    assert_close(dx, 2 * y)
    assert all(abs((other == y).mean() - 0.68) < 0.02 for other in others)


def test_draws_follow_their_distributions(device):
    with program() as ir:
        draws = ops.random_uniform(seed(1, 2), [10_000], -1, 3)
        uniform, normal = evaluate(ir, device, draws, ops.random_normal(seed(1, 2), [10_000], 5, 2))
    assert_close(np.quantile(uniform, [0, 0.25, 1]), [-1, 0, 3], 0.05)
    assert_close(np.quantile(normal, [0.159, 0.5, 0.841]), [3, 5, 7], 0.03)


def test_neighbouring_seeds_have_overlapping_children(device):
    with program() as ir:
        children = ops.split_random_seed(seed(7, 2**32 - 1), 3) + ops.split_random_seed(seed(7, 0))
        values = [tuple(child) for child in evaluate(ir, device, *children)]
    assert {high for high, _ in values} == {7}
    assert len(set(values)) == 3 and values[1:3] == values[3:]


def test_host_seeds_are_numpys_draws_split_in_two():
    draws = np.random.default_rng(7).integers(2**64, size=(2, 3), dtype=np.uint64)
    seeds = popxl.create_seeds(3, 4, batches_per_step=2, replicas=3)
    assert seeds.dtype == np.uint32
    assert seeds.tolist() == [[list(divmod(n, 2**32)) for n in row] for row in draws.tolist()]
