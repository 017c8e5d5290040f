"""Each misuse of an op is refused with its advice, and the use that is advised works."""

import re
import warnings

import numpy as np
import popxl
import pytest
import torch
from core_programs import program, random, store
from popart import popart_exception as PE
from popxl import ops
from popxl.transforms import autodiff

from popxl_torch.engine.ir.notices import PortabilityWarning


def build(use):
    """`t` is float32 (2, 3), `half` is like it, and `cube` is (2, 3, 4), on two replicas."""
    with program(2) as ir:
        t, cube = popxl.variable(random(2, 3)), popxl.variable(random(2, 3, 4))

        def gradient(function, provided=None):
            graph = ir.create_graph(function, t)
            return autodiff(graph, provided and graph.outputs[:provided])

        names = {
            **vars(ops.collectives),
            **vars(ops.var_updates),
            "np": np,
            "torch": torch,
            "popxl": popxl,
            "ops": ops,
            "gradient": gradient,
            "t": t,
            "cube": cube,
            "half": ops.cast(t, popxl.float16),
            "one": t[0, 0],
            "seed": popxl.constant([1, 2], popxl.uint32),
            "zero": popxl.constant(0),
            "autodiff": autodiff,
            "alone": ir.replica_grouping(group_size=1),
            "negate": ir.create_graph(ops.negate, t),
            "add": ir.create_graph(ops.add, t, t),
        }
        exec(use, names)
        store(t)
    return ir


def compile_quietly(use):
    with warnings.catch_warnings():
        warnings.simplefilter("error", PortabilityWarning)
        popxl.Session(build(use), "ipu_model")


ADVISED = [
    (PE, "t + half", "ops.cast", "t + ops.cast(half, t.dtype)"),
    (PE, "t ** 2", "popxl.constant(2, t.dtype)", "t ** popxl.constant(2, t.dtype)"),
    (PE, "half ** 2.0", "popxl.constant(2.0, t.dtype)", "half ** popxl.constant(2.0, half.dtype)"),
    (
        ValueError,
        "popxl.constant(torch.ones(1).bfloat16())",
        ".float()",
        "popxl.constant(torch.ones(1))",
    ),
    (TypeError, "ops.add(t, 1.0)", "popxl.constant", "ops.add(t, popxl.constant(1.0))"),
    (TypeError, "ops.cast(t, np.float16)", "popxl.float32", "ops.cast(t, popxl.float16)"),
    (TypeError, "ops.concat([t, half])", "ops.cast", "ops.concat([t, ops.cast(half, t.dtype)])"),
    (ValueError, "t[:, -1]", "Write 2", "t[:, 2]"),
    (TypeError, "t[..., 0]", "colon", "t[:, 0]"),
    (TypeError, "t[None]", "t.reshape", "t.reshape((1, 2, 3))"),
    (TypeError, "t[:, zero]", "ops.gather", "ops.gather(t, zero, 1)"),
    (TypeError, "t[zero:]", "ops.dynamic_slice", "ops.dynamic_slice(t, zero, [0], [1], True)"),
    (
        TypeError,
        "t[0] = 1",
        "ops.dynamic_update_",
        "ops.dynamic_update_(t, zero, t[:1], [0], [1], True)",
    ),
    (TypeError, "t < t", "ops.greater", "ops.greater(t, t)"),
    (TypeError, "0 <= t", "~ops.greater", "~ops.greater(t, t)"),
    (TypeError, "t // t", "ops.floor", "ops.floor(t / t)"),
    (TypeError, "2.0 ** t", "popxl.constant", "popxl.constant(2, t.dtype) ** t"),
    (TypeError, "abs(t)", "ops.abs", "ops.abs(t)"),
    (TypeError, "list(t)", "ops.split", "ops.split(t, len(t))"),
    (TypeError, "1 in t", "ops.equal", "ops.equal(t, one)"),
    (TypeError, "t.reshape(3, 2)", "(3, 2)", "t.reshape((3, 2))"),
    (TypeError, "t.reshape(6)", "(6,)", "t.reshape((6,))"),
    (TypeError, "cube.transpose(1, 2)", "permutation", "cube.transpose((0, 2, 1))"),
    (AttributeError, "t.sum()", "ops.sum(t", "ops.sum(t)"),
    (AttributeError, "t.float()", "ops.cast(t, popxl.float)", "ops.cast(t, popxl.float)"),
    (PE, "cube @ cube.T", "T reverses all axes", "cube @ cube.transpose((0, 2, 1))"),
    (ValueError, "ops.split(t, 2, 1)", "number of equal pieces", "ops.split(t, [2, 1], 1)"),
    (ValueError, "ops.slice(t, step=2)", "Indexing", "t[::2]"),
    (ValueError, "replicated_slice(cube, -1)", "axis=2", "replicated_slice(cube, 2)"),
    (
        PE,
        "ops.layer_norm(cube, cube[0, 0], cube[0, 0])",
        "(tokens, hidden)",
        "ops.layer_norm(cube.reshape((6, 4)), cube[0, 0], cube[0, 0])",
    ),
    (PE, "gradient(lambda x: ops.add_(x, x))", "a = a + b", "gradient(lambda x: x + x)"),
    (PE, "gradient(lambda x: x.T_)", "without the underscore", "gradient(lambda x: x.T)"),
    (
        PE,
        "gradient(lambda x: ops.slice_(x, 1))",
        "without the underscore",
        "gradient(lambda x: ops.slice(x, 1))",
    ),
    (
        PE,
        "gradient(lambda x: ops.repeat(negate, 1, x))",
        "ops.call",
        "gradient(lambda x: ops.call(negate, x))",
    ),
    (
        PE,
        "gradient(lambda x: ops.scaled_add(x, x))",
        "a * X + b * Y",
        "gradient(lambda x: 2 * x + x)",
    ),
    (PE, "gradient(lambda x: (x, ~x))", "grads_provided", "gradient(lambda x: (x, ~x), 1)"),
    (
        ValueError,
        "ops.call(negate, np.ones((2, 3)))",
        "popxl.constant",
        "ops.call(negate, popxl.constant(np.ones((2, 3))))",
    ),
    (
        PE,
        "autodiff(t.ir.create_graph(ops.dropout, t, seed, 0.5))",
        "Leave indices, seeds",
        "g = t.ir.create_graph(ops.dropout, t, seed, 0.5); autodiff(g, None, g.inputs[:1])",
    ),
    (PE, "ops.repeat(add, 2, t, t)", "ops.identity", "ops.repeat(add, 2, t, ops.identity(t))"),
    (
        PE,
        "ops.call(negate, ops.init(t.shape, t.dtype, meta_shape=(12,)))",
        "their own spec",
        "ops.call(negate, ops.init(t.shape, t.dtype))",
    ),
]


@pytest.mark.parametrize("exception, use, advice, corrected", ADVISED, ids=[a[1] for a in ADVISED])
def test_a_refusal_says_what_works(exception, use, advice, corrected):
    with pytest.raises(exception, match=re.escape(advice)):
        build(use)
    compile_quietly(corrected)


@pytest.mark.parametrize(
    "use, advice, corrected",
    [
        ("ops.softmax(cube, 1)", "transpose", "ops.softmax(cube.transpose((0, 2, 1)), 2)"),
        ("ops.layer_norm(cube, t[0], t[0])", "tokens", "ops.group_norm(cube, t[0], t[0], 1)"),
        ("replicated_all_gather(t, -1)", "write 1", "replicated_all_gather(t, 1)"),
        ("replicated_slice(t.T, 1)", "Transpose", "replicated_slice(t, 0)"),
        ("gradient(lambda x: x * x.T_.T)", "underscore", "gradient(lambda x: x * x.detach_())"),
        (
            "gradient(lambda x: x + replicated_all_reduce(x))",
            "replicated_all_reduce_TP",
            "gradient(lambda x: x + replicated_all_reduce(x.detach()))",
        ),
    ],
)
def test_what_the_sdk_accepts_but_few_would_mean_is_warned_of(use, advice, corrected):
    with pytest.warns(PortabilityWarning, match=advice):
        build(use)
    compile_quietly(corrected)


@pytest.mark.parametrize(
    "use, message",
    [
        ("half @ t.T", "never promotes"),
        ("accumulate_(t, t, 0.0)", "constant 0"),
        ("accumulate_square_(t, t, 0)", "constant 0"),
        ("adam_var_update(t, t, one, one, 0.1, 0.0)", "constant 0"),
        ("ops.call_with_info(add, t, check_inputs=False)", "lacks the inputs"),
        ("ops.repeat_with_info(add, 2, t, check_inputs=False)", "lacks the inputs"),
        (
            "ops.conditional_with_info(~one, negate, add, [t], [t], check_inputs=False)",
            "lacks the inputs",
        ),
        ("ops.call(negate, t)\nwith negate: popxl.graph_input((), t.dtype)", "gained an input"),
    ],
)
def test_some_programs_build_and_then_do_not_compile(use, message, device):
    ir = build(use)
    with pytest.raises(PE, match=message):
        popxl.Session(ir, device)


@pytest.mark.parametrize(
    "exception, use",
    [
        (PE, "ops.onehot(zero, popxl.variable(3), t[:, 0], 0)"),
        (PE, "ops.onehot(zero, popxl.constant([2, 3]), t[:, 0], 0)"),
        (PE, "ops.onehot(seed, popxl.constant(3), t[:, 0], -2)"),
        (PE, "ops.dynamic_slice(t, zero, [0], [3], True)"),
        (PE, "ops.shaped_dropout(t, seed, (2, 2, 3), 0.5)"),
        (PE, "ops.call(negate, half)"),
        (PE, "ops.conditional(one, negate, negate, [t], [t])"),
        (PE, "gradient(lambda x: all_reduce([x], [0], 'max'))"),
        (PE, "-~t"),
        (PE, "gradient(replicated_reduce_scatter)"),
        (TypeError, "t[t]"),
        (TypeError, "t.reshape((1.5, 4))"),
        (TypeError, "popxl.constant(t)"),
        (TypeError, "ops.call(ops.negate, t)"),
        (TypeError, "ops.repeat(negate, 1.5, t)"),
        (TypeError, "replicated_all_reduce(t, group=2)"),
        (ValueError, "t[2]"),
        (ValueError, "t[-3]"),
        (ValueError, "t[0, 0, 0]"),
        (ValueError, "len(one)"),
        (ValueError, "bool(one)"),
        (ValueError, "t.reshape((0, 6))"),
        (ValueError, "t.reshape((-1, -1))"),
        (ValueError, "ops.split(t, 0)"),
        (ValueError, "ops.split(t, [3, -1])"),
        (ValueError, "ops.concat([])"),
        (ValueError, "ops.slice(t, [0, 1], [1])"),
        (ValueError, "ops.slice(t, [0, 1], axis=[1, -1])"),
        (ValueError, "ops.sum(t, [0, -2])"),
        (ValueError, "ops.clip(t, 1, 0)"),
        (ValueError, "ops.increment_mod(t, 1, 0)"),
        (ValueError, "ops.matmul(t, t.T, 1.5)"),
        (ValueError, "ops.matmul(t, t.T, partials_type=popxl.int32)"),
        (ValueError, "ops.gather(t, zero, available_memory_proportion=-1)"),
        (ValueError, "ops.nll_loss(t, seed, reduction='max')"),
        (ValueError, "ops.scatter_reduce(t, seed, 'median')"),
        (ValueError, "ops.print_tensor(t, float_format='roman')"),
        (ValueError, "ops.init((2,), t.dtype, init_type='ones')"),
        (ValueError, "ops.init((-1,), t.dtype)"),
        (ValueError, "ops.dropout(t, t, 0.5)"),
        (ValueError, "ops.dropout(t, seed, 1)"),
        (ValueError, "ops.split_random_seed(t)"),
        (ValueError, "ops.create_random_seed(seed, one)"),
        (ValueError, "ops.remote_load(popxl.remote_buffer((), t.dtype), 0.5)"),
        (ValueError, "ops.remote_store(popxl.remote_buffer((), t.dtype), 0, t)"),
        (ValueError, "ops.remote_load_(popxl.remote_buffer(t.shape, t.dtype), 0, half)"),
        (ValueError, "ops.host_store(popxl.d2h_stream(t.shape, t.dtype), half)"),
        (ValueError, "ops.remote_code_load(popxl.gcg(), 'executable')"),
        (ValueError, "ops.code_copy(add, 'tape', 'executable')"),
        (ValueError, "adam_updater(t, t, weight_decay=0.1)"),
        (ValueError, "adam_updater(t, t, time_step=one, beta1=0.9)"),
        (ValueError, "replicated_all_reduce(t, 'median')"),
        (ValueError, "replicated_slice(t, 1)"),
        (ValueError, "replicated_all_gather(t, output_shape='meta_shape')"),
        (
            ValueError,
            "replicated_all_gather(replica_sharded_slice(t), 0, alone)",
        ),
        (ValueError, "replicated_all_reduce(t, group=popxl.Ir(2).replica_grouping())"),
        (NotImplementedError, "ops.remote_code_load(add, 'buffer')"),
        (NotImplementedError, "replicated_all_gather(t, 1, None, 'new_axis')"),
    ],
)
def test_misuse(exception, use):
    with pytest.raises(exception):
        build(use)


def test_hints_about_code_add_nothing_to_a_program():
    hinted = build(
        "ops.remote_code_load(add, 'executable'); ops.code_copy(add, 'remote', 'executable')"
    )
    assert len(hinted.main_graph.tensors) == len(build("").main_graph.tensors)
    assert popxl.transforms.decompose_sum(hinted.main_graph) is hinted.main_graph


def test_collectives_need_a_constant_stride():
    with program(8) as ir, pytest.raises(NotImplementedError):
        group = ir.replica_grouping(2, 2).transpose()
        ops.collectives.replicated_all_reduce(popxl.constant(1.0), group=group)
