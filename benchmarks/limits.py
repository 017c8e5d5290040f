"""How fast this machine can multiply and read. Each limit is the best of several routes."""

import time
from functools import partial
from typing import Any, Callable, List, Tuple


def matmul(device: str, precision: str, tiny: bool) -> Tuple[float, str]:
    import torch

    from popxl_torch.engine.backends.cpu import matmul as engine

    size = 256 if tiny else 1536 if device == "cpu" else 8192
    a, b = torch.rand(2, size, size, device=device)
    pairs = [(a, b), (a, b.T)]
    if precision == "bfloat16" and (device == "cuda" or engine.has_native_bfloat16()):
        pairs += [(x.bfloat16(), y.bfloat16()) for x, y in pairs]
    routes: List[Callable[[], Any]] = [partial(torch.mm, x, y) for x, y in pairs]
    routes += [partial(engine.matmul, x, y, None, x.dtype) for x, y in pairs]
    if device == "cpu":
        if engine.has_onednn(torch.float32):
            routes.append(partial(engine.onednn_linear, a, b, None))
        routes.append(partial(a.numpy().dot, b.numpy()))  # Last, since its threads spin on.
    return 2 * size**3 / _least_seconds(routes, device), "FLOP/s"


def memory(device: str, tiny: bool) -> Tuple[float, str]:
    import torch

    from popxl_torch.engine.backends.cpu import packing

    weight = torch.ones(4096, 256 if tiny else 32768, device=device)  # Larger than any cache.
    routes = [weight.sum, weight.amax, partial(torch.mv, weight, weight[0].clone())]
    if device == "cpu":
        routes.append(partial(packing.pack(weight).multiply, torch.ones(1, len(weight)), None))
    return weight.nbytes / _least_seconds(routes, device), "B/s"


def _least_seconds(routes: List[Callable[[], Any]], device: str) -> float:
    import torch

    def seconds(route: Callable[[], Any]) -> float:
        start = time.perf_counter()
        route()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(seconds(route) for route in routes for _ in range(6))
