"""Declaring, importing, exporting and initialising split layers, and what they refuse."""

import functools
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from parallel_cases import (
    FUSED,
    IDS,
    UNFUSED,
    DenseModel,
    Model,
    from_every_replica,
    randomised,
    run,
)
from popxl import ops
from popxl_addons.layers import LayerNorm, Linear
from torch import nn
from transformers.pytorch_utils import Conv1D

from modelling.parallel import (
    ColumnParallelLinear,
    Columns,
    Group,
    Parameter,
    RowParallelLinear,
    Rows,
    Split,
    TPModule,
    VocabParallelEmbedding,
    Vocabulary,
    vocab_parallel_cross_entropy,
)


def forward(layer, x, weights=None):
    """The last replica's outputs, the exported weights, and the variables."""
    ir = popxl.Ir(layer.group.size)
    with ir.main_graph:
        given = popxl.constant(np.asarray(x))
        factories, graph = layer.create_graph(given)
        variables = factories.init()
        streams = [from_every_replica(y) for y in graph.bind(variables).call(given)]
    found, session = run(ir, "ipu_model", weights and layer.import_weights(variables, weights))
    state = layer.export_weights(variables, session.get_tensors_data(variables.tensors))
    return [torch.tensor(found[stream][-1]) for stream in streams], state, variables


def assert_is(layer, dense, x, weights=None, expected=None):
    outputs, state, _ = forward(layer, x, weights)
    torch.testing.assert_close(outputs, expected or [dense(x)], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(state, dict(dense.state_dict()), rtol=0, atol=0)


def test_the_guides_example():
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    expected = names["dense"](torch.arange(0, 100, 10)).detach().expand(4, -1, -1)
    np.testing.assert_allclose(names["logits"], expected, atol=1e-4)


def test_an_imported_module_starts_with_its_weights_and_keeps_its_ties():
    dense = randomised(DenseModel())
    layer = Model.import_module(dense, 3)
    assert "words.weight" in layer.parameters() and "head.weight" not in layer.parameters()
    assert_is(layer, dense, IDS)


@pytest.mark.parametrize("dropped", ["head.weight", "words.weight"])
def test_a_module_without_values_takes_them_from_a_file_with_either_tied_name(dropped):
    dense = randomised(DenseModel())
    with torch.device("meta"):
        empty = DenseModel()
    empty.steps = dense.steps
    state = {name: t for name, t in dense.state_dict().items() if name != dropped}
    assert_is(Model.import_module(empty, 2), dense, IDS, state)


def test_a_layer_imports_its_own_twin():
    x, linears = torch.randn(3, 4), randomised(nn.ModuleList([nn.Linear(4, 5), nn.Linear(4, 2)]))
    joined = ColumnParallelLinear.import_module(list(linears), 3, gather_output=True)
    assert_is(joined, linears, x, expected=[linear(x) for linear in linears])
    square = randomised(Conv1D(4, 4))
    assert_is(RowParallelLinear.import_module(square, 3, input_is_parallel=False), square, x)
    (y,), _, _ = forward(ColumnParallelLinear(4, 4, 2, gather_output=True), x, square)
    torch.testing.assert_close(y, square(x))
    table = nn.Embedding(11, 4, max_norm=1.0).bfloat16()
    (y,), _, _ = forward(VocabParallelEmbedding.import_module(table, 2), IDS)
    torch.testing.assert_close(y, table.float()(IDS))


class ByHand(TPModule):
    """Split layers within a plain container, and plain layers of which two hold shards."""

    splits = {"up": Columns(), "down": Rows()}  # noqa: RUF012

    def __init__(self, replica_grouping):
        super().__init__(replica_grouping)
        holders, units = replica_grouping.transpose(), 8 // self.group.size
        first = ColumnParallelLinear(4, 4, replica_grouping, gather_output=True)
        self.stack = addons.Module.from_list([first, LayerNorm(), Linear(4)])
        self.up = Linear(units, replica_grouping=holders)
        self.down = Linear(4, bias=False, replica_grouping=holders)

    def build(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.group.close(self.down(ops.relu(self.up(self.group.open(x)))))


def test_plain_layers_are_copied_whole_or_split_as_declared():
    stack = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    parts = {"stack": stack, "up": nn.Linear(4, 8), "down": nn.Linear(8, 4, bias=False)}
    dense, x, ir = randomised(nn.ModuleDict(parts)), torch.randn(3, 4), popxl.Ir(2)
    layer = ByHand(ir.replica_grouping())
    with ir.main_graph:
        factories, graph = layer.create_graph(popxl.constant(x.numpy()))
        variables = factories.init()
        stream = from_every_replica(*graph.bind(variables).call(popxl.constant(x.numpy())))
    found, session = run(ir, "ipu_model", layer.import_weights(variables, dense))
    expected = dense.down(dense.up(stack(x)).relu())
    np.testing.assert_allclose(found[stream][1], expected.detach(), atol=1e-4)
    state = layer.export_weights(variables, session.get_tensors_data(variables.tensors))
    torch.testing.assert_close(state, dict(dense.state_dict()), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"to take down\.weight.*import_weights"):
        ByHand.import_module(dense, ir.replica_grouping())


def test_a_layer_that_is_called_twice_has_one_set_of_weights():
    class Twice(TPModule):
        splits = {"0": Rows(input_is_parallel=False)}  # noqa: RUF012

        def build(self, x):
            return self.get(0)(self.get(0)(x))

    dense, x = randomised(nn.Sequential(nn.Linear(5, 5))), torch.randn(2, 5)
    assert_is(Twice.import_module(dense, 2), dense, x, expected=[dense(dense(x))])


class Chain(TPModule):
    splits = {"0.1": Columns(), "0.3": Rows()}  # noqa: RUF012

    def build(self, x):
        return self.get(0)(x)


def chain():
    split = [nn.LayerNorm(4, elementwise_affine=False), nn.Linear(4, 7), nn.ReLU(), nn.Linear(7, 4)]
    others = [nn.Dropout(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Identity()]
    return randomised(nn.Sequential(nn.Sequential(*split, *others)))


def test_common_modules_can_be_called_as_they_are():
    dense = chain().eval()
    assert_is(Chain.import_module(dense, 3), dense, torch.randn(2, 3, 4))


def test_a_shard_is_a_view_of_its_own_rows():
    table = torch.randn(12, 4)
    shard = VocabParallelEmbedding(12, 4, 3).import_shard({"weight": table}, 1)["weight"]
    assert shard.shape == (4, 4) and shard.data_ptr() == table[4].data_ptr()


def test_ids_outside_the_vocabulary_give_zeros():
    layer = VocabParallelEmbedding(5, 2, 2, init_method=np.ones, pad_to_multiple=4)
    (y,), _, _ = forward(layer, [4, 5, -1, 99])
    assert y[:, 0].tolist() == [1, 0, 0, 0]


def test_a_label_beyond_the_vocabulary_has_an_infinite_loss():
    class Loss(TPModule):
        def build(self, labels):
            return vocab_parallel_cross_entropy(
                ops.init((3, 3), popxl.float32), labels, 2, vocab_size=5
            )

    (losses,), _, _ = forward(Loss(2), [4, 5, -7])
    assert losses.tolist() == pytest.approx([np.log(5), np.inf, 0])


@pytest.mark.parametrize(
    "make, x, std",
    [
        (functools.partial(ColumnParallelLinear, 40, 50), np.ones((1, 40)), (2 / 90) ** 0.5),
        (functools.partial(ColumnParallelLinear, 40, [50, 50]), np.ones((1, 40)), (2 / 90) ** 0.5),
        (
            functools.partial(
                RowParallelLinear,
                50,
                20,
                input_is_parallel=False,
                init_method=nn.init.kaiming_normal_,
            ),
            np.ones((1, 50)),
            (2 / 50) ** 0.5,
        ),
        (
            functools.partial(
                VocabParallelEmbedding,
                50,
                40,
                init_method=functools.partial(nn.init.normal_, std=3),
            ),
            [0],
            3,
        ),
        (
            functools.partial(  # as PyTorch's libraries take it: in place, and (out, in)
                ColumnParallelLinear, 40, 50, init_method=lambda w: w.normal_(0, w.shape[1])
            ),
            np.ones((1, 40)),
            40,
        ),
    ],
)
def test_one_seed_gives_one_weight_at_any_split(make, x, std):
    wholes = []
    for tp in (1, 2, 3, 4):
        np.random.seed(0)
        torch.manual_seed(0)
        wholes.append(forward(make(tp), x)[1]["weight"])
    assert all(torch.equal(whole, wholes[0]) for whole in wholes)
    assert wholes[0].std() == pytest.approx(std, rel=0.1)
    assert len(wholes[0].unique()) > 0.99 * wholes[0].numel()


def test_the_padding_token_starts_at_zero():
    table = forward(VocabParallelEmbedding(7, 3, 3, padding_idx=-2), [0])[1]["weight"]
    assert table.any(1).tolist() == [True] * 5 + [False, True]


@pytest.mark.parametrize("options", [UNFUSED, FUSED])
def test_only_a_share_is_saved_for_the_backward_pass(options):
    with popxl.Ir(4).main_graph:
        share = popxl.constant(np.ones((3, 6)))
        _, graph = ColumnParallelLinear(6, 8, 4, **options).create_graph(share, tokens=11)
        backward = addons.autodiff(graph, grads_required=[graph.args.weight])
    assert [t.nelms for t in backward.graph.inputs if t.shape[-1] == 6] == [share.nelms]


def traced(layer, *shapes, replicas=2, **arguments):
    with popxl.Ir(replicas).main_graph:
        return layer.create_graph(*(popxl.constant(np.ones(s)) for s in shapes), **arguments)


def loss_of(shape, labels, **options):
    with popxl.Ir(2).main_graph:
        logits = ops.init(shape, popxl.float32)
        vocab_parallel_cross_entropy(logits, ops.init(labels, popxl.int32), 2, **options)


def test_the_loss_does_not_guess_where_the_padding_starts():
    with pytest.raises(TypeError, match="vocab_size"):
        loss_of((3, 5), (3,))


def imported(**splits):
    return type("Split", (Model,), {"splits": splits}).import_module(DenseModel(), 2)


def loaded(**changes):
    dense = DenseModel()
    state = {name: t for name, t in {**dense.state_dict(), **changes}.items() if t is not None}
    forward(Model.import_module(dense, 2), IDS, state)


def uneven():
    return popxl.Ir(4).replica_grouping_from_assignments([0, 1, 1, 0])


class Square(TPModule):
    def __init__(self, group):
        super().__init__(group)
        self.first, self.again = (
            ColumnParallelLinear(4, 4, group, gather_output=True) for _ in range(2)
        )
        self.again.tie("weight", self.first)

    def build(self, x):
        return self.again(self.first(x))


class Stack(TPModule):
    """One graph for all its layers, as PopXL models are written."""

    def build(self, x):
        factories, graph = Square(self.group.replicas).create_graph(x)
        for index in range(2):
            (x,) = graph.bind(self.add_variable_inputs(index, factories)).call(x)
        return x


def square():
    dense = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), again=nn.Linear(4, 4)))
    dense.again.weight = dense.first.weight
    return dense


@pytest.mark.parametrize("tp", [1, 3])
def test_layers_that_share_a_graph_are_imported_and_exported(tp):
    dense = nn.Sequential(square(), square())
    assert_is(Stack(tp), dense, torch.randn(2, 4), weights=dense)


def test_a_subclass_may_call_its_grouping_anything():
    dense = square()
    assert_is(Square.import_module(dense, 3), dense, torch.randn(2, 4))


def tied_to_a_stranger():
    head = ColumnParallelLinear(4, 9, 2)
    head.tie("weight", VocabParallelEmbedding(9, 4, 2))
    return head


class Misspelt(TPModule):
    splits = {"upp": Columns()}  # noqa: RUF012

    def __init__(self):
        super().__init__(2)
        self.up = Linear(4)

    def build(self, x):
        return self.up(x)


REFUSALS = {
    r"tied to a VocabParallelEmbedding outside": lambda: traced(tied_to_a_stranger(), (1, 4)),
    r"names upp, which Misspelt lacks.*'up'": lambda: forward(Misspelt(), np.ones((1, 4))),
    r"head: .*'gather'": lambda: imported(head=Columns(gather=True)),
    r"floating-point features": lambda: forward(ColumnParallelLinear(2, 4, 2), [[1, 2]]),
    r"padding_idx 1\.5": lambda: VocabParallelEmbedding(5, 2, 2, padding_idx=1.5),
    r"must be a function, not None": lambda: RowParallelLinear(4, 4, 2, init_method=None),
    r"did not fill .* \(6, 4\)": lambda: traced(
        ColumnParallelLinear(4, 6, 2, init_method=lambda w: w[0].zero_() is None), (1, 4)
    ),
    r"in_features .* not 0": lambda: ColumnParallelLinear(0, 4, 2),
    r"out_features .* not 2\.5": lambda: ColumnParallelLinear(4, [4, 2.5], 2),
    r"not \[\]": lambda: ColumnParallelLinear(4, [], 2),
    r"\[4, 4\] with sections=2": lambda: ColumnParallelLinear(4, [4, 4], 2, sections=2),
    r"20 .* 3 equal sections .* of 4": lambda: ColumnParallelLinear(4, 20, 2, unit=4, sections=3),
    r"in_features of 10 .* of 4": lambda: RowParallelLinear(10, 4, 2, unit=4),
    r"needs sequence_parallel": lambda: RowParallelLinear(4, 4, 2, fuse_sequence_parallel=True),
    r"=True needs": lambda: Model.import_module(DenseModel(), 2, fuse_sequence_parallel=True),
    r"padding_idx 5 .* 5 embeddings": lambda: VocabParallelEmbedding(5, 2, 2, padding_idx=5),
    r"max_norm -1": lambda: VocabParallelEmbedding(5, 2, 2, max_norm=-1),
    r"must be integers": lambda: traced(VocabParallelEmbedding(5, 2, 2), (3,)),
    r"1 or more, not 0": lambda: Group(0),
    r"evenly spaced.*\[0, 1, 1, 0\]": lambda: Group(uneven()),
    r"multiple of 2 .* has 3": lambda: traced(ColumnParallelLinear(4, 4, 2), (1, 4), replicas=3),
    r"of 4 replicas.* has 2": lambda: traced(
        ColumnParallelLinear(4, 4, popxl.Ir(4).replica_grouping(group_size=2)), (1, 4)
    ),
    r"takes 4 .* \(3, 5\)": lambda: traced(ColumnParallelLinear(4, 4, 2), (3, 5)),
    r"takes 4 .* 2 shards of 8.* \(3, 8\)": lambda: traced(RowParallelLinear(8, 4, 2), (3, 8)),
    r"takes 8 .* False.* \(3, 4\)": lambda: traced(
        RowParallelLinear(8, 4, 2, input_is_parallel=False), (3, 4)
    ),
    r"9 tokens make shares of 5.* has 3": lambda: traced(
        ColumnParallelLinear(4, 4, 2, **UNFUSED), (3, 4), tokens=9
    ),
    r"tokens=6 .* of 3": lambda: traced(ColumnParallelLinear(4, 4, 2), (3, 4), tokens=6),
    r"axis of tokens": lambda: traced(RowParallelLinear(8, 4, 2, **UNFUSED), (4,)),
    r"shape \(4, 6\), not \(1,\)": lambda: traced(
        ColumnParallelLinear(4, 6, 2, init_method=lambda shape: [0]), (1, 4)
    ),
    r"labels of shape \(3,\).* \(4,\)": lambda: loss_of((3, 5), (4,), vocab_size=9),
    r"vocab_size is 5, and each of 2 shards": lambda: loss_of((3, 5), (3,), vocab_size=5),
    r"vocab_size .* not None": lambda: loss_of((3, 5), (3,), vocab_size=None),
    r"w is split 2 ways, but its layer 4": lambda: TPModule(4).declare(
        "w", Parameter((8,), Split(0, 2))
    ),
    r"w, of shape \(8,\), has no axis 1": lambda: TPModule(2).declare(
        "w", Parameter((8,), Split(1, 2))
    ),
    r"2 shards of 5 .* 11 classes": lambda: loss_of((3, 5), (3,), vocab_size=11),
    r"0 to 1, not 2": lambda: loss_of((3, 5), (3,), vocab_size=9, label_smoothing=2),
    r"names blocks\.\*\.dwon": lambda: imported(**{"blocks.*.dwon": Rows()}),
    r"joins blocks\.0\.upp": lambda: imported(**{"blocks.*.both": Columns("gate", "upp")}),
    r"blocks\.0\.both: .*\[6, 7\]": lambda: imported(**{"blocks.*.both": Columns("up", "down")}),
    r"blocks\.0\.norm: .* LayerNorm": lambda: imported(**{"blocks.*.norm": Columns()}),
    r"blocks\.0\.gains: .* axis 1": lambda: imported(**{"blocks.*.gains": Rows(axis=1)}),
    r"blocks\.0\.up twice": lambda: imported(**{"blocks.*.up": Rows(), "blocks.0.u?": Columns()}),
    r"Name its layer, head": lambda: imported(**{"head.bias": Columns()}),
    r"gains, of shape \(7,\).* sections 2": lambda: imported(
        **{"blocks.*.gains": Rows(sections=2)}
    ),
    r"Dropout of 0\.5": lambda: forward(Chain.import_module(chain(), 2), np.ones((1, 4))),
    r"gives head 'columns'": lambda: imported(head="columns"),
    r"head\.weight is words\.weight.*whole.* 2 of \(6, 6\)": lambda: imported(words=Vocabulary()),
    r"DenseBlock has no forward": lambda: forward(
        type("Split", (TPModule,), {"build": lambda self, x: self.blocks[0](x)}).import_module(
            DenseModel(), 2
        ),
        IDS,
    ),
    r"no blocks\.1\.after\.0\.bias": lambda: loaded(**{"blocks.1.after.0.bias": None}),
    r"blocks\.0\.up\.weight .* \(7, 6\), not \(6, 7\)": lambda: loaded(
        **{"blocks.0.up.weight": torch.ones(6, 7)}
    ),
    r"has no shard 2": lambda: RowParallelLinear(4, 4, 2).import_shard(nn.Linear(4, 4), 2),
    r"split 4 ways.* 2 groups": lambda: ColumnParallelLinear(4, 8, 4).import_weights(
        forward(ColumnParallelLinear(4, 8, 2), np.ones((1, 4)))[2], nn.Linear(4, 8)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_gets_a_message_with_the_numbers(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
