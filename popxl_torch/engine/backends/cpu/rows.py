"""Kernels for GELU, RMSNorm, dropout and the head, which take PyTorch several or slow passes."""

from functools import partial
from typing import Any, Iterator, List, Optional, Tuple

import torch
from torch import Tensor

from ...ops import head
from ...ops.elementwise import GELU, GELU_GRADIENT
from ...ops.random import DROPOUT, Mask
from ...ops.rms_norm import RMS_NORM, RMS_NORM_GRADIENTS
from ..protocol import Kernel, Operand
from . import allocator
from .library import TYPES, Argument, Library, double
from .matmul import PLAIN_ROUTE, Route, routes
from .processor import Processor


def kernels(library: Library) -> List[Kernel]:
    def is_tanh_form(x: Operand, *others: Operand, approximate: str = "none") -> bool:
        return approximate == "tanh" and x.dtype is torch.float32

    def has_whole_mask(x: Operand, seed: Operand, p: float, mask_shape: Any = None) -> bool:
        return x.dtype in TYPES and (mask_shape is None or tuple(mask_shape) == x.shape)

    def is_float(x: Operand, *others: Operand, **attrs: Any) -> bool:
        return x.dtype in TYPES and all(x.shape)

    gelu, gradient = (partial(_gelu, library, name) for name in ("gelu", "gelu_gradient"))
    return [
        Kernel("one_pass", GELU, gelu, is_tanh_form, capturable=True),
        Kernel("one_pass", GELU_GRADIENT, gradient, is_tanh_form),
        Kernel("one_pass", RMS_NORM, partial(_rms_norm, library), is_float, capturable=True),
        Kernel("one_pass", RMS_NORM_GRADIENTS, partial(_rms_norm_gradients, library), is_float),
        Kernel("one_pass", DROPOUT, partial(_dropout, library), has_whole_mask),
    ]


def _gelu(library: Library, name: str, *operands: Tensor, approximate: str) -> Tensor:
    out = allocator.activation(operands[0].shape)
    library.call(name, *map(library.contiguous, operands), out, out.numel())
    return out


def _rms_norm(library: Library, x: Tensor, weight: Tensor, **attrs: float) -> Tensor:
    out = x.new_empty(x.shape)
    library.call("rms_norm", *_norm(library, x, weight, **attrs), out)
    return out


def _rms_norm_gradients(
    library: Library, grad: Tensor, x: Tensor, weight: Tensor, **attrs: float
) -> Tuple[Tensor, Tensor]:
    of_x = x.new_empty(x.shape)
    of_weight = x.new_zeros((torch.get_num_threads(), len(weight)), dtype=torch.float32)
    fields = _norm(library, x, weight, **attrs)
    library.call("rms_norm_gradients", *fields, grad.contiguous(), of_x, of_weight)
    return of_x, of_weight.sum(0).to(x.dtype)


def _norm(library: Library, x: Tensor, weight: Tensor, eps: float, offset: float) -> List[Argument]:
    """Return the fields of rows.c's `Norm`."""
    sizes = x.numel() // len(weight), len(weight), TYPES[x.dtype]
    return [*map(library.contiguous, (x, weight)), *sizes, double(eps), double(offset)]


def mask_words(seed: Tensor, rate: float) -> List[int]:
    """Return the fields of vectors.h's `Mask`."""
    *keys, factor = Mask.of(seed, rate)
    return [*map(int, keys), double(factor)]


def _dropout(library: Library, t: Tensor, seed: Tensor, p: float, mask_shape: Any = None) -> Tensor:
    wide = t.float().contiguous()
    out = torch.empty_like(wide)
    library.call("dropout", wide, out, wide.numel(), *mask_words(seed, p))
    return out.to(t.dtype)


def head_kernels(processor: Processor, library: Optional[Library]) -> Iterator[Kernel]:
    """List the head's ops for each way to multiply. Not "thin": a chunk may have any width."""
    softmax = head.Routines(allocate=lambda x, count: allocator.recycled(count, x.dtype))
    if library:
        softmax = softmax._replace(
            log_sum_exp=partial(log_sum_exp, library),
            scaled_exponentials=partial(scaled_exponentials, library),
        )
    for route in [*routes(processor, library), PLAIN_ROUTE._replace(name="chunked")]:
        if route.name != "thin":
            yield from _head_kernels(route, softmax)


def _head_kernels(route: Route, softmax: head.Routines) -> Iterator[Kernel]:
    routines = softmax._replace(
        widen=route.widen, matmul=route.matmul, add_product=route.add_product
    )
    for op, place in head.PLACE_OF_X.items():
        assert op.run

        def holds(test: Any, *operands: Operand, at: int = place, **attrs: Any) -> bool:
            x, weight = operands[at : at + 2]
            return test(x, Operand(weight.shape[::-1], weight.dtype, transposed=True))

        conditions = partial(holds, route.accepts), partial(holds, route.pays)
        yield Kernel(route.name, op, partial(op.run, routines=routines), *conditions)


def log_sum_exp(library: Library, x: Tensor) -> Tensor:
    out = x.new_empty((2, len(x)))
    library.call("softmax_sums", x.contiguous(), out, *x.shape)
    return out[0] + out[1].log()


def scaled_exponentials(library: Library, x: Tensor, shifts: Tensor, factors: Tensor) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    tensors = (t.contiguous() for t in (x, shifts, factors))
    library.call("scaled_exponentials", *tensors, out, *x.shape, TYPES[x.dtype])
    return out
