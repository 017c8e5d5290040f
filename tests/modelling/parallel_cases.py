"""Split layers beside their dense twins, and checks that run in one process or several."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import popxl
import popxl_addons as addons
import torch
import torch.nn.functional as F
from popxl import ops
from popxl_addons.patterns import apply_pre_alias_patterns
from torch import nn

from modelling.parallel import (
    ColumnParallelLinear,
    Columns,
    RowParallelLinear,
    Rows,
    Summed,
    TPModule,
    VocabParallelEmbedding,
    Vocabulary,
    vocab_parallel_cross_entropy,
)

UNFUSED = {"sequence_parallel": True}
FUSED = {"sequence_parallel": True, "fuse_sequence_parallel": True}
#: With repeats, both ends, and ids that are equal within their shards at every degree.
IDS = torch.tensor([0, 10, 3, 3, 6, 4, 10, 7, 3, 9, 1, 8, 4])


def same(t, tp, fill):
    return [t] * tp


def dealt(axis, unit=1, sections=1):
    def deal(t, tp, fill):
        shards = []
        for section in t.movedim(axis, 0).chunk(sections):
            missing = -len(section) % (tp * unit)
            padding = section.new_full((missing, *section.shape[1:]), fill)
            shards.append(torch.cat([section, padding]).chunk(tp))
        return [torch.cat(parts).movedim(0, axis) for parts in zip(*shards)]

    return deal


tokens, features = dealt(0), dealt(-1)


class Case(NamedTuple):
    layer: TPModule
    dense: nn.Module
    x: torch.Tensor
    takes: Any = same  # how the replicas hold the input
    gives: Any = same  # and each output
    forward: Any = None  # the twin's, if it is not the module's own
    arguments: dict = {}  # noqa: RUF012


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


def column(replicas, shape=(7, 6), out=10, bias=True, **options):
    several = isinstance(out, list)
    dense = randomised(nn.Linear(shape[-1], sum(out) if several else out, bias))
    layer = ColumnParallelLinear(shape[-1], out, replicas, bias=bias, **options)
    unit = options.get("unit", 1) * options.get("pad_to_multiple", 1)
    gives = same if options.get("gather_output") else dealt(-1, unit, options.get("sections", 1))
    forward = (lambda x: dense(x).split(out, -1)) if several else None
    if not options.get("sequence_parallel"):
        return Case(layer, dense, torch.randn(shape), same, gives, forward)
    return Case(layer, dense, torch.randn(shape), tokens, gives, forward, {"tokens": shape[0]})


def row(replicas, shape=(7, 10), bias=True, **options):
    dense = randomised(nn.Linear(shape[-1], 6, bias))
    layer = RowParallelLinear(shape[-1], 6, replicas, bias=bias, **options)
    takes = dealt(-1, options.get("unit", 1)) if options.get("input_is_parallel", True) else same
    gives = tokens if options.get("sequence_parallel") else same
    return Case(layer, dense, torch.randn(shape), takes, gives)


def embedding(replicas, ids=IDS, size=11, sequence_parallel=False, pad_to_multiple=1, **options):
    dense = randomised(nn.Embedding(size, 5, **options))
    options.update(sequence_parallel=sequence_parallel, pad_to_multiple=pad_to_multiple)
    layer = VocabParallelEmbedding(size, 5, replicas, **options)
    return Case(layer, dense, ids, same, tokens if sequence_parallel else same)


class Loss(TPModule):
    def build(self, logits, labels, options):
        labels = popxl.constant(np.array(labels))
        return vocab_parallel_cross_entropy(logits, labels, self.group.replicas, **dict(options))


def loss(replicas, shape=(6,), classes=5, **options):
    labels = torch.tensor([0, 4, options.get("ignore_index", -100), 2, 3, 4]).reshape(shape)

    def forward(x):
        flat = F.cross_entropy(x.reshape(6, -1), labels.flatten(), reduction="none", **options)
        return flat.reshape(shape)

    given = {"labels": labels.tolist(), "options": (*options.items(), ("vocab_size", classes))}
    logits = 3 * torch.randn(*shape, classes)
    return Case(Loss(replicas), nn.Identity(), logits, features, same, forward, given)


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.gate, self.up, self.down = nn.Linear(6, 7), nn.Linear(6, 7), nn.Linear(7, 6)
        self.temperature, self.gains = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(7))
        self.after = nn.Sequential(nn.Linear(6, 4), nn.GELU(), nn.Linear(4, 6, bias=False))

    def forward(self, x):
        normed = self.norm(x)
        hidden = (self.gate(normed) * self.temperature).tanh() * (self.up(normed) + self.gains)
        return x + self.after(self.down(hidden + 1))


class DenseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 11)
        self.words = nn.Embedding(11, 6, padding_idx=4)
        self.blocks = nn.ModuleList([DenseBlock(), DenseBlock()])
        self.head.weight = self.words.weight
        self.register_buffer("steps", torch.tensor(3))

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(TPModule):
    splits = {  # noqa: RUF012
        "both": Columns("gate", "up"),
        "down": Rows(),
        "temperature": Summed(),
        "gains": Columns(),
    }

    def build(self, x, count):
        gate, up = self.both(self.norm(x), count)
        temperature, gains = (self.parameter(name, x.dtype) for name in ("temperature", "gains"))
        return x + self.after(self.down(ops.tanh(gate * temperature) * (up + gains) + 1))


class Model(TPModule):
    splits = {"words": Vocabulary(), "blocks.*": Block, "head": Columns(gather_output=True)}  # noqa: RUF012

    def build(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, ids.shape[0])
        return self.head(x, ids.shape[0])


def model(replicas, **options):
    dense = randomised(DenseModel())
    return Case(Model.import_module(dense, replicas, **options), dense, IDS)


class SideBySide(TPModule):
    """Two branches in one region, as in GPT-J, and a term that is no product."""

    splits = {"0": Columns(), "1": Columns(), "2": Rows(), "3": Rows()}  # noqa: RUF012

    def build(self, share):
        x = self.group.open_tokens(share, 7, fused=True)
        # The 1 reaches the padding too, which must still not learn.
        first, second = (self.get(n + 2).local(ops.tanh(self.get(n).local(x) + 1)) for n in (0, 1))
        return self.group.close_tokens(first + x / self.group.size + second, fused=True)


def side_by_side(replicas):
    sizes = [(6, 5), (6, 8), (5, 6), (8, 6)]
    dense = randomised(nn.ModuleList(nn.Linear(*size, bias=size[0] == 6) for size in sizes))

    def forward(x):
        return dense[2]((dense[0](x) + 1).tanh()) + x + dense[3]((dense[1](x) + 1).tanh())

    layer = SideBySide.import_module(dense, replicas)
    return Case(layer, dense, torch.randn(7, 6), tokens, tokens, forward)


_OPTIONS = {
    column: [
        {},
        {"bias": False, "shape": (2, 3, 6)},
        {"shape": (6,), "gather_output": True},
        {"out": [5, 1, 8]},
        {"out": [6, 2], "unit": 2, "gather_output": True},
        {"out": 18, "unit": 2, "sections": 3},
        {"out": 18, "unit": 2, "sections": 3, "gather_output": True},
        {"pad_to_multiple": 8},
        UNFUSED,
        FUSED,
        {**UNFUSED, "shape": (1, 6), "gather_output": True},
        {**FUSED, "shape": (1, 6)},
        {**FUSED, "shape": (12, 6), "bias": False},
        {**FUSED, "shape": (5, 2, 6), "out": [3, 4], "gather_output": True},
    ],
    row: [
        {},
        {"bias": False, "shape": (2, 3, 10), "unit": 2},
        {"input_is_parallel": False},
        {"input_is_parallel": False, "shape": (7, 2)},
        UNFUSED,
        FUSED,
        {**UNFUSED, "shape": (1, 10)},
        {**FUSED, "shape": (1, 10)},
        {**FUSED, "shape": (12, 10), "bias": False},
        {**FUSED, "shape": (5, 2, 10), "input_is_parallel": False},
    ],
    embedding: [
        {},
        {"ids": IDS[:12].reshape(3, 4), "pad_to_multiple": 8},
        {"ids": IDS % 2, "size": 2},
        {"padding_idx": 3},
        {"padding_idx": -1, "scale_grad_by_freq": True},
        {"max_norm": 1.0},
        {"max_norm": 1.0, "norm_type": 1, "scale_grad_by_freq": True},
        {"max_norm": 0.7, "norm_type": float("inf"), "padding_idx": 0},
        UNFUSED,
    ],
    loss: [{}, {"ignore_index": 4}, {"label_smoothing": 0.2, "shape": (2, 3)}],
    model: [{}, UNFUSED, FUSED],
    side_by_side: [{}],
}
CASES = {
    f"{make.__name__}-{number}": functools.partial(make, **options)
    for make, every in _OPTIONS.items()
    for number, options in enumerate(every)
}


def from_every_replica(t):
    """A stream that gives every process every replica's value."""
    return addons.host_store(ops.collectives.replicated_all_gather(t, output_shape="new_axis"))


def new_ir(replicas):
    ir = popxl.Ir("popdist" if torch.distributed.is_initialized() else replicas)
    ir.replication_factor = replicas
    return ir


def run(ir, device, weights=None):
    """Every stream of `from_every_replica`, and the session."""
    apply_pre_alias_patterns(ir)
    with popxl.Session(ir, device) as session:
        session.write_variables_data(weights or {})
        return {s: found.reshape(-1, *s.shape)[0] for s, found in session.run().items()}, session


def assert_matches_its_twin(name, tp, device, copies=1, stride=1):
    """In outputs and all gradients. The padding of inputs is 9, which must reach nothing."""
    torch.manual_seed(0)
    ir = new_ir(tp * copies)
    grouping = ir.replica_grouping(stride, tp)
    positions = grouping.transpose().assignment
    layer, dense, x, takes, gives, forward, arguments = CASES[name](grouping)
    before = {key: value.clone() for key, value in dense.state_dict().items()}
    outputs = (forward or dense)(x.requires_grad_() if x.is_floating_point() else x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, upstream)

    def held(t, deal):
        shards = torch.stack(deal(t.detach(), tp, 9)).numpy()
        if deal is same or tp == 1:
            return popxl.variable(shards[0])
        return popxl.variable(shards, replica_grouping=grouping.transpose())

    with ir.main_graph:
        given = held(x, takes)
        factories, graph = layer.create_graph(given, **arguments)
        variables = factories.init()
        wanted = graph.args.to_dict()
        if x.is_floating_point():
            wanted["input"] = graph.graph.inputs[0]
        backward = addons.autodiff(graph, graph.graph.outputs, list(wanted.values()))
        call = graph.bind(variables).call_with_info(given)
        saved = backward.grad_graph_info.inputs_dict(call)
        gradients = backward.call(*(held(t, gives) for t in upstream), args=saved)
        results = itertools.chain(enumerate(call.outputs[: len(outputs)]), zip(wanted, gradients))
        streams = {key: from_every_replica(t) for key, t in results}
    found, session = run(ir, device, layer.import_weights(variables, before))

    expected = {index: gives(output.detach(), tp, 0) for index, output in enumerate(outputs)}
    if x.is_floating_point():
        expected["input"] = takes(x.grad, tp, 0)
    dense_gradients = {key: p.grad for key, p in dense.named_parameters(remove_duplicate=False)}
    arrays = layer.import_weights(variables, dense_gradients)
    for key, variable in variables.to_dict().items():
        expected[key] = np.broadcast_to(arrays[variable], (tp, *variable.shape))
    for key, stream in streams.items():
        each = np.stack([expected[key][position] for position in positions])
        np.testing.assert_allclose(
            found[stream],
            each,
            rtol=1e-4,
            atol=1e-5 * (1 + abs(each).max()),
            err_msg=f"{name} {key}",
        )
    exported = layer.export_weights(variables, session.get_tensors_data(variables.tensors))
    torch.testing.assert_close(exported, before, rtol=0, atol=0)
    return session


def assert_sparse_step_matches(tp, device, copies=1, **options):
    """Renormalise, look up, and add a sparse gradient. Each copy of the layer has its own ids."""
    torch.manual_seed(0)
    on_shares = options.pop("sequence_parallel", False)
    dense = randomised(nn.Embedding(11, 5, max_norm=1.0, **options))
    dense.weight.data[3] *= 1e6
    start = {"weight": dense.weight.detach().clone()}
    layer = VocabParallelEmbedding(
        11, 5, tp, max_norm=1.0, sparse=True, sequence_parallel=on_shares, **options
    )
    ids, upstream = torch.stack([IDS[:7], IDS[6:]])[:copies], torch.randn(7, 5)
    expected = []
    for own in ids:
        dense.weight.grad = None
        expected.append(dense(own))
        expected[-1].backward(upstream)
        expected[-1] = expected[-1].detach(), dense.weight.grad

    ir = new_ir(tp * copies)
    with ir.main_graph, popxl.in_sequence():
        given = popxl.variable(ids.squeeze(0).numpy(), replica_grouping=layer.group.grouping)
        factories, graph = layer.create_graph(given)
        variables = factories.init()
        layer.renormalise_(variables.weight, given)
        (y,) = graph.bind(variables).call(given)
        gradient = popxl.constant(upstream.numpy())
        if on_shares:
            y, gradient = layer.group.whole_of(y, 7), layer.group.share_of(gradient)
        total = ops.init(variables.weight.shape, popxl.float32)
        ops.var_updates.sparse_accumulate_(total, *layer.sparse_gradient(given, gradient))
        streams = [from_every_replica(t) for t in (y, total, variables.weight)]
    found, _ = run(ir, device, layer.import_weights(variables, start))
    for replica in range(tp * copies):
        (output, gradient), shard = expected[replica // tp], replica % tp
        tables = (tokens(t.detach(), tp, 0)[shard] for t in (gradient, dense.weight))
        for stream, value in zip(streams, (output, *tables)):
            np.testing.assert_allclose(found[stream][replica], value, atol=1e-5)
