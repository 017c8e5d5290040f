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

_SMALL = st.integers(1, 5)


@given(_SMALL, _SMALL, _SMALL | st.tuples(_SMALL, _SMALL), _SMALL, st.integers(0, 1))
def test_joining_undoes_splitting(size, unit, sections, shards, axis):
    shape = [3, 3]
    shape[axis] = size * sections if isinstance(sections, int) else sum(sections)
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
