"""Both modes train random models as PyTorch does. PODTUNE_PROGRAMS sets how many."""

import os

import core_random_gradients as language
import numpy as np
import popxl
import pytest
import torch
from core_programs import program, store
from core_random_programs import GROUPS, NESTED, REPLICAS, SHAPE, Statement, peers_in
from hypothesis import given, settings
from hypothesis import strategies as st
from popxl import TensorByRef, ops
from popxl_addons.patterns import apply_pre_alias_patterns

from popxl_torch.fast import Device

STEPS, RATE = 2, 0.01


def block(rng, depth):
    def statement():
        choices = [int(rng.geometric(0.5)) - 1, int(rng.integers(5)), int(rng.integers(12))]
        if depth and rng.random() < 0.25:
            bodies = block(rng, depth - 1), block(rng, depth - 1)
            return Statement(str(rng.choice(NESTED)), *choices, *bodies)
        kinds = language.ACROSS if rng.random() < 0.2 else language.SMOOTH
        return Statement(str(rng.choice(list(kinds))), *choices)

    return tuple(statement() for _ in range(rng.integers(depth, 4 + 2 * depth)))


def record(statements, weight, group, flags):
    """A loop of steps, each of which streams its results out and updates the weight in place."""
    outputs = []

    def step(w: TensorByRef, flags):
        x, *seeds = (ops.host_load(stream) for stream in inputs)
        graph = language.Recorder().graph(statements, x, w, flags)
        site = ops.call_with_info(graph, x, w, flags)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:2])
        dx, dw = ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))
        outputs.extend(map(store, (*site.outputs[:2], dx, dw)))
        total = ops.collectives.replicated_all_reduce_(dw, group=grouping)
        ops.scaled_add_(w.T_, total.T, b=-RATE)

    with program(REPLICAS) as ir:
        ir.num_host_transfers, grouping = STEPS, ir.replica_grouping(*group)
        inputs = [popxl.h2d_stream(SHAPE, popxl.float32) for _ in range(3)]
        w = popxl.variable(weight.squeeze(), replica_grouping=grouping)
        choices = popxl.variable(flags, replica_grouping=ir.replica_grouping(group_size=1))
        ops.repeat(ir.create_graph(step, w, choices), STEPS, w, choices)
    apply_pre_alias_patterns(ir)
    return ir, inputs, outputs


def expect(statements, weight, group, flags, data):
    w, results = torch.tensor(weight[GROUPS[group]]), []
    for x, *seeds in torch.tensor(data).unbind(1):
        x, w = (t.detach().requires_grad_() for t in (x, w))
        values = language.Reference().block(statements, x, w, torch.tensor(flags))
        dx, dw = torch.autograd.grad(values, (x, w), seeds)
        results.append(torch.stack([*values, dx, dw]).detach())
        w = w - RATE * language.summed(dw, peers_in(group))
    return torch.stack(results, 1).numpy()


@pytest.mark.filterwarnings("ignore:.*gradient:popxl_torch.PortabilityWarning")
@settings(max_examples=int(os.environ.get("PODTUNE_PROGRAMS", 30)))
@given(st.integers(0, 2**32))
def test_both_modes_agree_with_pytorch_in_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    statements, group = block(rng, depth=2), list(GROUPS)[rng.integers(len(GROUPS))]
    weight = rng.normal(0, 0.5, (REPLICAS // group[1], *SHAPE))
    flags = np.stack([rng.random(REPLICAS)[groups] < 0.5 for groups in GROUPS.values()], 1)
    data = rng.normal(0, 0.5, (3, STEPS, REPLICAS, *SHAPE))
    expected = expect(statements, weight, group, flags, data)

    ir, inputs, outputs = record(statements, weight, group, flags)
    for device in ("ipu_model", Device("cpu")):
        with popxl.Session(ir, device) as session:
            results = session.run(dict(zip(inputs, data)))
        for stream, values in zip(outputs, expected):
            slack, context = 1e-4 * abs(values).max(), f"on {device}: {statements}"
            np.testing.assert_allclose(results[stream], values, 0, slack, err_msg=context)
