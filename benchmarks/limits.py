"""How fast this machine can multiply and read. Each limit is the best of several routes."""

import time
from functools import partial
from typing import Any, Callable, List, Tuple


def matmul(device: str, precision: str, tiny: bool) -> Tuple[float, str]:
    import torch

    from popxl_torch.engine.backends.cpu.processor import has_native_bfloat16
    from popxl_torch.engine.ir.dtypes import float_type
    from popxl_torch.engine.ops.products import MATMUL

    size = 256 if tiny else 1536 if device == "cpu" else 8192
    a, b = torch.rand(2, size, size, device=device)
    pairs = [(a, b), (a, b.T)]
    if precision == "bfloat16" and (device == "cuda" or has_native_bfloat16()):
        pairs += [(x.bfloat16(), y.bfloat16()) for x, y in pairs]
    routes: List[Callable[[], Any]] = [partial(torch.mm, x, y) for x, y in pairs]
    if device == "cpu":
        for x, y in pairs:
            to = float_type(x)
            routes += [partial(k.run, x, y, to=to) for k in _kernels(MATMUL, x, y, to=to)]
        routes.append(partial(a.numpy().dot, b.numpy()))  # Last, since its threads spin on.
    return 2 * size**3 / _least_seconds(routes, device), "FLOP/s"


def memory(device: str, tiny: bool) -> Tuple[float, str]:
    import torch

    from popxl_torch.engine.ops.products import PACKED_MATMUL

    weight = torch.ones(4096, 256 if tiny else 32768, device=device)  # Larger than any cache.
    routes = [weight.sum, weight.amax, partial(torch.mv, weight, weight[0].clone())]
    if device == "cpu":
        x = torch.ones(1, len(weight))
        kernel = _kernels(PACKED_MATMUL, x, weight)[0]
        routes.append(partial(kernel.run, x, kernel.weight_layout(weight)))
    return weight.nbytes / _least_seconds(routes, device), "B/s"


def _kernels(op: Any, *tensors: Any, **attrs: Any) -> List[Any]:
    """The CPU's kernels for an op that pay on this processor, best first."""
    from popxl_torch.engine.backends.cpu import default_backend
    from popxl_torch.engine.backends.protocol import Operand

    operands = [Operand(tuple(t.shape), t.dtype) for t in tensors]
    return [
        kernel
        for kernel in default_backend().kernels
        if kernel.op is op
        and kernel.accepts(*operands, **attrs)
        and kernel.pays(*operands, **attrs)
    ]


def _least_seconds(routes: List[Callable[[], Any]], device: str) -> float:
    import torch

    def seconds(route: Callable[[], Any]) -> float:
        start = time.perf_counter()
        route()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(seconds(route) for route in routes for _ in range(6))
