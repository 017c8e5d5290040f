"""The split layers against their dense PyTorch twins."""

import numpy as np
import popxl
import pytest
import torch
import torch.nn.functional as F
from harness import run_layer
from hypothesis import given
from hypothesis import strategies as st
from parallel_cases import CASES, assert_matches_its_twin, assert_sparse_step_matches

from modelling.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    TPModule,
    VocabParallelEmbedding,
    vocab_parallel_cross_entropy,
)
from modelling.parallel.parameter import Parameter, Split


@given(*[st.integers(1, 5)] * 4, st.integers(0, 1))
def test_joining_undoes_splitting(units, unit, sections, shards, axis):
    shape = [3, 3]
    shape[axis] = units * unit * sections
    parameter = Parameter(tuple(shape), Split(axis, shards, unit, sections))
    whole = torch.arange(1.0, np.prod(shape) + 1).reshape(shape)
    pieces = [parameter.shard(whole, index) for index in range(shards)]
    assert {piece.shape for piece in pieces} == {parameter.shard_shape}
    assert sum(piece.count_nonzero() for piece in pieces) == whole.numel()
    assert torch.equal(parameter.join(pieces), whole)


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("name", CASES)
def test_each_layer_matches_its_dense_twin(name, tp, device):
    assert_matches_its_twin(name, tp, device)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_grouping_may_have_copies_and_a_stride(stride, device):
    assert_matches_its_twin("model-2", 3, device, copies=2, stride=stride)


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"copies": 2, "padding_idx": 10}, {"scale_grad_by_freq": True, "sequence_parallel": True}],
)
def test_renormalising_and_sparse_gradients_touch_only_their_own_rows(options, tp, device):
    assert_sparse_step_matches(tp, device, **options)


class Classifier(TPModule):
    def __init__(self, tp):
        super().__init__(tp)
        self.embedding = VocabParallelEmbedding(11, 6, tp)
        self.up = ColumnParallelLinear(6, 7, tp)
        self.down = RowParallelLinear(7, 6, tp)
        self.head = ColumnParallelLinear(6, 5, tp)

    def build(self, ids, labels):
        hidden = self.down(popxl.ops.relu(self.up(self.embedding(ids))))
        grouping = popxl.gir().replica_grouping()
        return vocab_parallel_cross_entropy(self.head(hidden), labels, grouping, vocab_size=5)


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_a_model_of_ones_own(tp, device):
    torch.manual_seed(0)
    layer, ids, labels = Classifier(tp), torch.arange(11), torch.randint(-1, 5, (11,))
    declared = layer.parameters()
    dense = {name: torch.randn(p.shape, requires_grad=True) for name, p in declared.items()}
    x = (dense["embedding.weight"][ids] @ dense["up.weight"] + dense["up.bias"]).relu()
    logits = (x @ dense["down.weight"] + dense["down.bias"]) @ dense["head.weight"]
    losses = F.cross_entropy(logits + dense["head.bias"], labels, ignore_index=-1, reduction="none")
    losses.sum().backward()

    def on_host(name, whole):
        shards = [declared[name].shard(whole.detach(), i) for i in range(declared[name].shards)]
        return (torch.stack(shards) if len(shards) > 1 else shards[0]).numpy()

    def mapping(variables):
        return {variables[name]: on_host(name, whole) for name, whole in dense.items()}

    outcome = run_layer(layer, device, mapping, ids, np.ones(11), labels=labels)
    np.testing.assert_allclose(outcome.outputs[-1], losses.detach(), atol=1e-4)
    for name, whole in dense.items():  # the padding's gradient is zero too
        np.testing.assert_allclose(outcome.gradients[name], on_host(name, whole.grad), atol=1e-4)


def test_initial_weights_are_the_same_at_any_split():
    wholes = []
    for tp in (1, 3):
        np.random.seed(0)
        layer = ColumnParallelLinear(40, 50, tp)
        shards = run_layer(layer, "ipu_model", lambda _: {}, np.ones((1, 40))).weights["weight"]
        wholes.append(layer.parameters()["weight"].join(torch.tensor(shards).reshape(tp, 40, -1)))
    assert torch.equal(*wholes)
    assert wholes[0].std() == pytest.approx((2 / 90) ** 0.5, rel=0.1)


def test_a_split_that_does_not_suit_the_ir_gives_both_numbers():
    with popxl.Ir(3).main_graph, pytest.raises(ValueError, match=r"multiple of 2 .* has 3"):
        ColumnParallelLinear(4, 4, 2).create_graph(popxl.constant(np.ones((1, 4))))
