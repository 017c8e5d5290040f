"""A feed-forward layer split over two replicas, as a raw addons.Module, with its gradients.

python -m popxl_torch examples/split_feed_forward.py

The first matrix is split by columns and the second by rows, so each replica computes a part of
the sum. The two all-reduces mark the region in which the replicas differ.
"""

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl import ops
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.patterns import apply_pre_alias_patterns

SHARDS, TOKENS, WIDTH, INNER = 2, 5, 8, 32


class FeedForward(addons.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group  # The replicas that communicate.
        holders = group.transpose()  # The replicas that hold the same shard.
        self.up = Linear(INNER // SHARDS, replica_grouping=holders)
        self.down = Linear(WIDTH, bias=False, replica_grouping=holders)

    def build(self, x):
        # Opens the region: nothing forwards, and backwards it sums the shards' gradients of x.
        x = replicated_all_reduce_identical_inputs(x, group=self.group)
        partial = self.down(ops.gelu(self.up(x)))
        # Closes it: a sum forwards, and nothing backwards. The plain replicated_all_reduce would
        # sum the gradient too, and make it SHARDS times too large.
        y = replicated_all_reduce_identical_grad_inputs(partial, group=self.group)
        # This bias is whole, so it is added once, outside the region.
        return y + self.add_variable_input("bias", lambda: np.zeros(WIDTH), x.dtype)


def run_split(weights, x, dy):
    """The output, and the gradients of x and of each weight, with a row for each replica."""
    ir = popxl.Ir(replication=SHARDS)
    with ir.main_graph, popxl.in_sequence():
        x, dy = popxl.constant(x), popxl.constant(dy)
        factories, forward = FeedForward(ir.replica_grouping(group_size=SHARDS)).create_graph(x)
        names, inputs = forward.args.unpack()
        backward = addons.autodiff(forward, grads_required=[forward.graph.inputs[0], *inputs])
        variables = factories.init()
        call = forward.bind(variables).call_with_info(x)
        gradients = backward.call(dy, args=backward.grad_graph_info.inputs_dict(call))
        streams = [addons.host_store(t) for t in (call.outputs[0], *gradients)]
    apply_pre_alias_patterns(ir)  # Last, once every graph is differentiated.

    session = popxl.Session(ir, "ipu_model")
    session.write_variables_data({variables[name]: weights[name] for name in names})
    with session:
        results = session.run()
    return dict(zip(["y", "x", *names], (results[stream] for stream in streams)))


def as_shards(up, up_bias, down, bias):
    """PopXL's weights are (inputs, outputs), and a split one has a row for each shard."""
    return {
        "up.weight": addons.shard(up, SHARDS, axis=1),
        "up.bias": addons.shard(up_bias, SHARDS, axis=0),
        "down.weight": addons.shard(down, SHARDS, axis=0),
        "bias": bias,
    }


def main():
    torch.manual_seed(0)
    shapes = [(WIDTH, INNER), (INNER,), (INNER, WIDTH), (WIDTH,)]
    up, up_bias, down, bias = weights = [torch.randn(s, requires_grad=True) for s in shapes]
    x, dy = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(TOKENS, WIDTH)
    y = torch.nn.functional.gelu(x @ up + up_bias, approximate="tanh") @ down + bias
    y.backward(dy)

    expected = {"y": y.detach().numpy(), "x": x.grad.numpy()}
    expected.update(as_shards(*(w.grad.numpy() for w in weights)))
    found = run_split(as_shards(*(w.detach().numpy() for w in weights)), x.detach(), dy)
    for name, value in found.items():
        error = np.abs(value - expected[name]).max()
        what = "output" if name == "y" else f"gradient of {name}"
        print(f"{what}: within {error:.0e} of PyTorch")
        assert error < 1e-4


if __name__ == "__main__":
    main()
