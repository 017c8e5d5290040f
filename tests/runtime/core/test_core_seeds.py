"""Random ops and their seeds."""

import numpy as np
import popxl
from core_programs import assert_close, evaluate, program, store
from popxl import ops
from popxl.transforms import autodiff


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


def test_words_join_as_they_were_split():
    number = 0xFFFFFFFE_00000003
    assert popxl.uint64_to_two_uint32(number) == (0xFFFFFFFE, 3)
    assert int(popxl.two_uint32_to_uint64(0xFFFFFFFE, 3)) == number
    assert popxl.create_seeds(1).shape == (2,)


def test_a_modifier_picks_a_child_and_leaves_the_seed_alone(device):
    with program() as ir:
        parent = popxl.variable([7, 9], popxl.uint32)
        modified = ops.create_random_seed(parent, popxl.variable(2, popxl.uint32))
        child = ops.split_random_seed(parent, 3)[2]
        modified, child, parent = evaluate(ir, device, modified, child, parent)
    assert modified.tolist() == child.tolist() != parent.tolist() == [7, 9]


def test_a_seed_gives_the_same_draws_on_every_run_and_replica(device):
    with program(2) as ir:
        stream = store(ops.random_normal(seed(3, 4), [50], dtype=popxl.float16))
    with popxl.Session(ir, device) as session:
        first, second = session.run()[stream], session.run()[stream]
    assert first.dtype == np.float16 and len(set(first[0])) > 40
    assert (first == second).all() and (first[0] == first[1]).all()


def test_a_shaped_mask_is_shared_along_its_broadcast_axes(device):
    with program() as ir:
        x = popxl.variable(np.ones((3, 2000, 2), np.float32))
        graph = ir.create_graph(lambda t: ops.shaped_dropout(t, seed(1, 2), (2000, 1), 0.75), x)
        (y,) = ops.call(graph, x)
        y, dx = evaluate(ir, device, y, *ops.call(autodiff(graph).graph, x))
    assert set(y.flat) == {0, 4} and abs(y.mean() - 1) < 0.15
    assert (y == y[:1, :, :1]).all() and (dx == y).all()
