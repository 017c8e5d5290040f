import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
import torch.nn.functional as F
from addons_programs import assert_close, program, random, run, spec, store, with_gradient
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss

pytestmark = pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")

LOGITS, LABELS = 4 * random(2, 5, 6), np.array([[0, 5, 2, 3, 2], [4, 2, 1, 1, 5]], np.int32)
OFFSETS = np.array([0, 3, 0, 3], np.int32)


def reference(logits, labels, upstream, **options):
    leaf = torch.tensor(logits, requires_grad=True)
    loss = F.cross_entropy(leaf, torch.tensor(labels).long(), **options)
    loss.backward(torch.tensor(upstream))
    return loss.detach().numpy(), leaf.grad.numpy()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("ignored", "dtype"), [(None, np.int32), (2, np.int32), (2, np.uint32)])
def test_the_sharded_loss_matches_pytorch_in_each_group(device, reduction, ignored, dtype):
    def loss(logits, labels, ignore):
        group = popxl.gir().replica_grouping(group_size=2)
        ignore = None if ignored is None else ignore
        return cross_entropy_sharded_loss(logits, labels, ignore, group, reduction)

    upstream = random(2, 5) if reduction == "none" else np.float32([2, -3])
    losses, grads = with_gradient(
        device,
        loss,
        np.concatenate([addons.shard(logits, 2, 1) for logits in LOGITS]),
        upstream.repeat(2, 0),
        (LABELS.repeat(2, 0) - OFFSETS[:, None]).astype(dtype),
        (2 - OFFSETS).astype(dtype),
    )
    for k in range(2):
        expected, grad = reference(
            LOGITS[k], LABELS[k], upstream[k], ignore_index=ignored or -100, reduction=reduction
        )
        assert_close(losses[2 * k : 2 * k + 2], [expected] * 2)
        assert_close(addons.unshard(grads[2 * k : 2 * k + 2], 1), grad)


def test_the_shards_need_not_be_neighbours(device):
    def loss(logits, labels):
        group = popxl.gir().replica_grouping(stride=2)
        return cross_entropy_sharded_loss(logits, labels, replica_grouping=group)

    logits, labels = np.concatenate(np.split(LOGITS, 2, 2)), np.concatenate([LABELS, LABELS - 3])
    losses, grads = with_gradient(device, loss, logits, np.ones(4, np.float32), labels)
    for k in range(2):
        expected, grad = reference(LOGITS[k], LABELS[k], 1.0)
        assert_close(losses[k::2], [expected] * 2)
        assert_close(addons.unshard(grads[k::2], 1), grad)


def test_the_ops_package_has_the_losses_and_transfers():
    for name in ("cross_entropy", "cross_entropy_with_grad", "host_load", "host_store"):
        assert getattr(addons.ops, name) is getattr(addons, name)


def test_a_shard_may_mark_the_labels_of_others_in_its_own_way(device):
    local = LABELS[0] - OFFSETS[:2, None]
    marked = np.where((local >= 0) & (local < 3), local, -1).astype(np.int32)
    logits, ones = addons.shard(LOGITS[0], 2, 1), np.ones(2, np.float32)
    _, grads = with_gradient(device, cross_entropy_sharded_loss, logits, ones, marked)
    assert_close(addons.unshard(grads, 1), reference(LOGITS[0], LABELS[0], 1.0)[1])


def test_float16_logits_give_a_float16_loss_without_overflow(device):
    logits = np.float16([[60000, 59968, -60000], [-200, -201, -202]])
    labels = np.int32([1, 2])
    loss, grad = with_gradient(
        device, cross_entropy_sharded_loss, logits[None], np.float16([1]), labels[None]
    )
    assert loss.dtype == grad.dtype == np.float16
    for found, expected in zip((loss, grad), reference(logits.astype(np.float32), labels, 1.0)):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


def test_a_mean_of_no_rows_is_nan_with_no_gradient(device):
    labels = np.full((1, 5), -100, np.int32)
    loss, grad = with_gradient(
        device, cross_entropy_sharded_loss, LOGITS[:1], np.float32([1]), labels, labels[:, 0]
    )
    assert np.isnan(loss) and not grad.any()


def test_the_sharded_loss_refuses_bad_arguments():
    with program(4) as ir:
        logits, labels = spec(5, 3), spec(5, dtype=popxl.int32)
        uneven = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        for arguments, options, error, message in [
            ((logits, labels), {"reduction": "max"}, ValueError, "reduction"),
            ((logits, labels), {"replica_grouping": uneven}, NotImplementedError, "stride"),
            ((logits, labels), {"available_memory_proportion": 2}, ValueError, "proportion"),
            ((logits, labels, -100), {}, TypeError, "Tensor"),
            ((spec(1, 5, 3), labels), {}, ValueError, "rows, classes"),
            ((logits, spec(5)), {}, ValueError, "integers"),
        ]:
            with pytest.raises(error, match=message):
                ir.create_graph(cross_entropy_sharded_loss, *arguments, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_whole_loss_matches_pytorch_with_and_without_autodiff(device, reduction):
    options = {"ignore_index": 2, "reduction": reduction}
    loss, grad = reference(LOGITS[0], LABELS[0], 8.0, **options)
    by_autodiff = with_gradient(
        device,
        lambda x, labels: addons.cross_entropy(x, labels, **options),
        LOGITS[:1],
        np.float32([8]),
        LABELS[:1],
    )
    with program() as ir:
        x, labels = popxl.variable(LOGITS[0]), popxl.variable(LABELS[0])
        streams = store(*addons.cross_entropy_with_grad(x, labels, 8, **options))
    for found in (by_autodiff, run(ir, device, streams)):
        assert_close(found[0], loss)
        assert_close(found[1], grad)
