"""Kernels for matrix products whose weights are not packed, as in training."""

import functools
import math
from functools import partial
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from ...ir.dtypes import dtype, float32
from ...ops.products import MATMUL, MATMUL_INTO, THIN, add_product, matmul, widen_half
from ..protocol import Kernel, Operand, always
from . import allocator
from .library import TYPES, Library
from .processor import Processor, has_onednn, onednn_linear

_MOST_ROWS = 1026  # of a thread's copy of `a`, which then takes 3 MiB
# From so many multiplications and columns, product.c beats PyTorch's BLAS.
_WORTH_BLOCKING, _LEAST_COLUMNS = 1 << 24, 64
# Up to this size, thin.c beats the blocked products, given a matrix of so many elements.
_VERY_THIN, _WORTH_STREAMING = 32, 1 << 17


class Route(NamedTuple):
    """One way to multiply, which serves matmuls, accumulating matmuls and the head."""

    name: str
    matmul: Callable[..., Tensor]
    add_product: Callable[..., Tensor]
    accepts: Callable[[Operand, Operand], bool]
    pays: Callable[[Operand, Operand], bool]
    #: Converts the left operand to the type in which the route multiplies.
    widen: Callable[[Tensor], Tensor] = widen_half


def _are_matrices(a: Operand, b: Operand) -> bool:
    return a.dtype in TYPES and len(a.shape) == len(b.shape) == 2 and all(a.shape + b.shape)


PLAIN_ROUTE = Route("torch", matmul, add_product, _are_matrices, always)


def routes(processor: Processor, library: Optional[Library]) -> List[Route]:
    """Best first. PyTorch's default BLAS leaves AVX-512 unused on AMD, and is slow with AVX2."""
    found = [
        Route(
            "bfloat16",
            partial(matmul, widen=_unchanged),
            partial(add_product, widen=_unchanged),
            lambda a, b: a.dtype is torch.bfloat16,
            lambda a, b: processor.bfloat16,
            _unchanged,
        )
    ]
    if has_onednn(torch.float32):
        add = partial(_add_result, _onednn)
        found.append(Route("onednn", _onednn, add, _are_matrices, lambda a, b: processor.avx512))
    if library:
        lanes, amd = library.sizes.lanes, processor.amd
        found += [
            _c_route(
                "thin",
                partial(thin_product, library),
                lambda a, b: _are_matrices(a, b) and b.shape[1] % lanes == 0,
                lambda a, b: amd and _is_worth_streaming(a, b),
            ),
            _c_route(
                "blocked",
                partial(blocked_product, library),
                _are_matrices,
                lambda a, b: amd and _is_worth_blocking(a, b),
            ),
        ]
    return found


def kernels(processor: Processor, library: Optional[Library]) -> Iterator[Kernel]:
    found = routes(processor, library)
    yield from map(_matmul_kernel, found)
    in_c = [route for route in found if route.name in ("thin", "blocked")]
    yield from (_accumulating_kernel(route) for route in found if route not in in_c)
    yield from map(_transposing_kernel, [*in_c, PLAIN_ROUTE])
    yield from map(_accumulating_kernel, in_c)


def _matmul_kernel(route: Route) -> Kernel:
    def accepts(a: Operand, b: Operand, *bias: Operand, to: dtype) -> bool:
        is_widened = to is float32 and a.dtype in TYPES  # as the plain form would, beforehand
        return route.accepts(a._replace(dtype=torch.float32) if is_widened else a, b)

    return Kernel(
        route.name, MATMUL, route.matmul, accepts, lambda a, b, *bias, to: route.pays(a, b)
    )


def _accumulating_kernel(route: Route) -> Kernel:
    return Kernel(
        route.name,
        MATMUL_INTO,
        route.add_product,
        lambda total, a, b: route.accepts(a, b),
        lambda total, a, b: route.pays(a, b),
    )


def _transposing_kernel(route: Route) -> Kernel:
    """Add `(b.T @ a.T).T`, which reads a transposed `a` in order, as for an adapter's gradient."""

    def run(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _add_result(route.matmul, total.T, b.T, a.T).T

    def pays(total: Operand, a: Operand, b: Operand) -> bool:
        return a.transposed and b.shape[1] <= THIN < a.shape[0] and route.pays(*_swapped(a, b))

    def accepts(total: Operand, a: Operand, b: Operand) -> bool:
        return route.accepts(*_swapped(a, b))

    return Kernel(f"{route.name}_transposed", MATMUL_INTO, run, accepts, pays)


def _swapped(a: Operand, b: Operand) -> List[Operand]:
    return [Operand(t.shape[::-1], t.dtype, not t.transposed) for t in (b, a)]


def _unchanged(t: Tensor) -> Tensor:
    return t


def _is_worth_streaming(a: Operand, b: Operand) -> bool:
    (m, k), n = a.shape, b.shape[1]
    least, large = min(m, k, n), b if m < n else a
    reads_in_order = least == k or not (large.transposed or (m < n and b.dtype.itemsize < 4))
    return least <= _VERY_THIN and m * k * n >= least * _WORTH_STREAMING and reads_in_order


def _is_worth_blocking(a: Operand, b: Operand) -> bool:
    return math.prod(a.shape) * b.shape[1] >= _WORTH_BLOCKING and b.shape[1] >= _LEAST_COLUMNS


def _onednn(a: Tensor, b: Tensor, bias: Optional[Tensor] = None, *, to: dtype) -> Tensor:
    bias = bias if bias is None else bias.float()
    return onednn_linear(a.float(), b.float().T, bias).to(to.storage)


def _add_result(multiply: Callable[..., Tensor], total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return total.add_(multiply(a, b, to=float32))


def _c_route(name: str, product: Callable[..., Tensor], *conditions: Any) -> Route:
    def multiply(a: Tensor, b: Tensor, bias: Optional[Tensor] = None, *, to: dtype) -> Tensor:
        out = allocator.activation((len(a), b.shape[1]))
        start = bias if bias is None else bias.float().contiguous()
        return product(out, a.float(), b, start).to(to.storage)

    def add(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if total.dtype is torch.float32 and total.is_contiguous():
            return product(total, a.float(), b, total)
        return _add_result(multiply, total, a, b)

    return Route(name, multiply, add, *conditions)


def blocked_product(
    library: Library, out: Tensor, a: Tensor, b: Tensor, start: Optional[Tensor]
) -> Tensor:
    """Set `out` to `start + a @ b`, where `start` is None, a row, or `out` itself."""
    assert out.shape == (len(a), b.shape[1]) and a.shape[1] == len(b) > 0
    assert out.dtype == a.dtype == torch.float32  # `b` is widened as it is read.
    assert start is None or start is out or start.shape == out.shape[1:]
    threads, sizes = torch.get_num_threads(), library.sizes
    height, width = _rectangle(len(a), b.shape[1], threads, sizes.tile_rows, sizes.tile_columns)
    extents = (*a.shape, b.shape[1], height, width, *a.stride(), *b.stride())
    workspace = allocator.activation((threads, height, sizes.block_depth))
    library.call("product", a, b, start, out, workspace, *extents, TYPES[b.dtype])
    return out


@functools.lru_cache(maxsize=1024)
def _rectangle(
    rows: int, columns: int, threads: int, tile_rows: int, tile_columns: int
) -> Tuple[int, int]:
    """Return the size that gives each thread equally many, and the least to copy."""
    divisors = (count for count in range(threads, 0, -1) if threads % count == 0)
    bands = min(divisors, key=lambda count: rows / count + columns / (threads // count))
    each = math.ceil(rows / bands / _MOST_ROWS)
    return (
        math.ceil(rows / (bands * each) / tile_rows) * tile_rows,
        math.ceil(columns / (threads // bands) / tile_columns) * tile_columns,
    )


def thin_product(
    library: Library, out: Tensor, a: Tensor, b: Tensor, start: Optional[Tensor]
) -> Tensor:
    """Set `out` to `start + a @ b` with thin.c. The columns must fill whole vectors."""
    assert out.shape == (len(a), b.shape[1]) and a.shape[1] == len(b) > 0
    assert out.dtype == a.dtype == torch.float32 and b.shape[1] % library.sizes.lanes == 0
    b = b.float().contiguous()
    if start is not None:
        out.copy_(start)
    library.call("thin", a, b, out, *a.shape, b.shape[1], *a.stride(), int(start is not None))
    return out
