import numpy as np
import popart
import popxl
import pytest
from addons_programs import assert_close, per_replica, program, random, run, store, with_gradient
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops import replicated_strided_collectives as strided
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add

X, UPSTREAM = random(4, 2, 3), random(4, 2, 3, seed=1)
PEERS = {1: [1, 0, 3, 2], 2: [2, 3, 0, 1]}  # each replica's partner in a pair, by stride


def pairs(stride):
    return popxl.gir().replica_grouping(stride, 2)


def reduced(data, stride, op):
    return (data + data[PEERS[stride]]) / (2 if op == "mean" else 1)


@pytest.mark.parametrize(
    ("package", "stem", "op", "stride"),
    [
        (tp, "replicated_all_reduce", "add", 1),
        (strided, "replicated_all_reduce_strided", "add", 2),
        (strided, "replicated_all_reduce_strided", "mean", 2),
    ],
)
@pytest.mark.parametrize(
    ("suffix", "forwards", "backwards"),
    [("", True, True), ("_identical_inputs", False, True), ("_identical_grad_inputs", True, False)],
)
def test_all_reduces_work_in_their_directions(
    device, package, stem, op, stride, suffix, forwards, backwards
):
    reduce = getattr(package, stem + suffix)
    y, grad = with_gradient(device, lambda t: reduce(t, op, pairs(stride)), X, UPSTREAM)
    assert_close(y, reduced(X, stride, op) if forwards else X)
    assert_close(grad, reduced(UPSTREAM, stride, op) if backwards else UPSTREAM)
    with program(2), pytest.raises(ValueError, match="add"):
        reduce(per_replica(X[:2]), "mean" if package is tp else "max")


@pytest.mark.parametrize("op", ["add", "mean"])
def test_strided_scatter_and_gather(device, op):
    odd = random(4, 1, 5)
    with program(4) as ir:
        flat = strided.replicated_reduce_scatter_strided(per_replica(odd), op, pairs(2))
        shard = strided.replicated_reduce_scatter_strided(per_replica(odd), op, pairs(2), True)
        gathered = [
            strided.replicated_all_gather_strided(t, pairs(2)) for t in (shard, per_replica(X))
        ]
        streams = store(flat, *gathered)
    assert (flat.shape, flat.meta_shape, shard.meta_shape) == ((3,), (), (1, 5))
    slices, whole, joined = run(ir, device, streams)
    total = reduced(odd, 2, op)
    assert_close(np.concatenate([slices[1], slices[3]]), [*total[1, 0], 0])
    assert_close(whole, total)
    assert_close(joined[2], X[[0, 2]].ravel())


@pytest.mark.parametrize(
    "collective", [strided.replicated_all_gather_strided, strided.replicated_reduce_scatter_strided]
)
def test_strided_scatter_and_gather_have_no_gradient(collective):
    with pytest.raises(popart.popart_exception, match="No gradient reaches"):
        with_gradient("ipu_model", lambda t: collective(t), X, UPSTREAM)


def test_the_sum_of_squares_stays_on_its_replica_and_has_no_gradient(device):
    with program(4) as ir:
        streams = store(grad_reduce_square_add(per_replica(X), 2))
    assert_close(run(ir, device, streams)[0], (X * X).sum((1, 2)) / 4)
    with pytest.raises(popart.popart_exception, match="No gradient reaches"):
        with_gradient(device, lambda t: grad_reduce_square_add(t, 2), X, np.ones(4, np.float32))
