"""How the time to build and compile a PopXL program grows with its size."""

import argparse
import gc
import time
from typing import Any, Callable, Dict, Tuple

import numpy as np

import popxl_torch

popxl_torch.activate()

import popxl  # noqa: E402
from popxl import Tensor, TensorByRef, ops  # noqa: E402

from popxl_torch.fast import Device  # noqa: E402

#: Makes about that many ops in the current graph, from a square tensor, and returns a result.
Builder = Callable[[Tensor, int], Tensor]


def _weight() -> Tensor:
    return popxl.variable(np.eye(2, dtype=np.float32))


def _layer(x: Tensor, w: Tensor) -> Tensor:
    return ops.tanh(x @ w)


def chain(x: Tensor, count: int) -> Tensor:
    for _ in range(count // 2):
        x = ops.tanh(x) + x
    return x


def writes_in_place(x: Tensor, count: int) -> Tensor:
    for _ in range(count):
        x = ops.relu_(x)
    return x


def writes_through_views(x: Tensor, count: int) -> Tensor:
    for _ in range(count // 2):
        x = ops.relu_(x.T_)
    return x


def variables(x: Tensor, count: int) -> Tensor:
    weights = [_weight() for _ in range(count // 2)]
    for w in weights:
        x = x * w
    for w in weights:
        w += x
    return x


def remote_updates(x: Tensor, count: int) -> Tensor:
    buffer = popxl.remote_buffer(x.shape, x.dtype, count)
    for entry in range(count // 3):
        total = ops.var_updates.accumulate_(ops.remote_load(buffer, entry), x)
        ops.remote_store(buffer, entry, total)
    return x


def streams(x: Tensor, count: int) -> Tensor:
    for _ in range(count // 2):
        x = x + ops.host_load(popxl.h2d_stream(x.shape, x.dtype))
    return x


def calls(x: Tensor, count: int) -> Tensor:
    w = _weight()
    layer = popxl.gir().create_graph(_layer, x, w)
    for _ in range(count // 2):
        (x,) = ops.call(layer, x, w)
    return x


def loops_and_branches(x: Tensor, count: int) -> Tensor:
    ir, flag = popxl.gir(), popxl.variable(True)
    for _ in range(count // 5):
        w = _weight()
        (x,) = ops.repeat(ir.create_graph(_layer, x, w), 2, x, w)
        branch = ir.create_graph(ops.negate, x)
        (x,) = ops.conditional(flag, branch, branch, [x], [x])
    return x


def one_wide_loop(x: Tensor, count: int) -> Tensor:
    def shift(*weights: TensorByRef) -> None:
        for w, following in zip(weights, weights[1:]):
            w += following

    weights = [*(_weight() for _ in range(count)), x]
    ops.repeat(popxl.gir().create_graph(shift, *weights), 2, *weights)
    return weights[0]


def _gradient(model: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    graph = popxl.gir().create_graph(model, *inputs)
    site = ops.call_with_info(graph, *inputs)
    info = popxl.transforms.autodiff(graph)
    return ops.concat(ops.call(info.graph, inputs[0], inputs_dict=info.inputs_dict(site)))


def autodiff_of_a_chain(x: Tensor, count: int) -> Tensor:
    return _gradient(lambda t: chain(t, count // 2), x)


def autodiff_of_calls(x: Tensor, count: int) -> Tensor:
    layer = popxl.gir().create_graph(_layer, x, x)

    def model(t: Tensor, *weights: Tensor) -> Tensor:
        for w in weights:
            (t,) = ops.call(layer, t, w)
        return t

    return _gradient(model, x, *(_weight() for _ in range(count // 6)))


BUILDERS: Dict[str, Builder] = {
    builder.__name__: builder
    for builder in (
        *(chain, writes_in_place, writes_through_views, variables, remote_updates, streams),
        *(calls, loops_and_branches, one_wide_loop, autodiff_of_a_chain, autodiff_of_calls),
    )
}
MODES: Dict[str, Any] = {"strict": "ipu_model", "fast": Device("cpu")}


def build(builder: Builder, count: int) -> popxl.Ir:
    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        result = builder(ops.host_load(popxl.h2d_stream((2, 2), popxl.float32)), count)
        ops.host_store(popxl.d2h_stream(result.shape, result.dtype), result)
    return ir


def _seconds(builder: Builder, count: int, mode: str) -> Tuple[float, float]:
    """The processor time of building, and of compiling."""
    gc.collect()
    start = time.process_time()
    ir = build(builder, count)
    built = time.process_time()
    popxl.Session(ir, MODES[mode])
    return built - start, time.process_time() - built


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=list(BUILDERS), default=list(BUILDERS))
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--ops", nargs=2, type=int, default=[1000, 10000], metavar=("FEW", "MANY"))
    parser.add_argument("--rounds", type=int, default=3, help="the fastest is reported")
    options = parser.parse_args()

    sizes = " | ".join(f"{count:,} ops: build + compile (s)" for count in options.ops)
    print(f"| Graph | Mode | {sizes} | Ratio |\n{'|---' * 5}|")
    for name in options.graphs:
        for mode in options.modes:
            _seconds(BUILDERS[name], 30, mode)  # PyTorch imports some rules on their first use
            few, many = (
                min((_seconds(BUILDERS[name], count, mode) for _ in range(options.rounds)), key=sum)
                for count in options.ops
            )
            cells = ["{:.3f} + {:.3f}".format(*times) for times in (few, many)]
            cells = [name.replace("_", " "), mode, *cells, f"{sum(many) / sum(few):.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
