"""Kernels for the passes between products, and for the head, on which PyTorch is slow."""

from functools import partial
from typing import Any, Iterator, List, Optional, Tuple

import torch
from torch import Tensor

from ...ops import head
from ...ops.elementwise import GELU, GELU_GRADIENT
from ...ops.gating import GATE, GATE_GRADIENTS
from ...ops.products import ROTATE
from ...ops.random import DROPOUT, Mask
from ...ops.rms_norm import RMS_NORM, RMS_NORM_GRADIENTS
from ..protocol import Kernel, Operand
from . import allocator
from .library import TYPES, Argument, Library, double
from .matmul import PLAIN_ROUTE, Route, routes
from .processor import Processor

TANH_GELU, EXACT_GELU, SILU, RELU = range(4)  # as rows.c numbers them
_GATES = {"gelu_tanh": TANH_GELU, "swish": SILU}


def kernels(library: Library) -> List[Kernel]:
    def is_tanh_form(x: Operand, *others: Operand, approximate: str = "none") -> bool:
        return approximate == "tanh" and x.dtype is torch.float32

    def has_whole_mask(x: Operand, seed: Operand, p: float, mask_shape: Any = None) -> bool:
        return x.dtype in TYPES and (mask_shape is None or tuple(mask_shape) == x.shape)

    def is_float(x: Operand, *others: Operand, **attrs: Any) -> bool:
        return x.dtype in TYPES and all(x.shape)

    def is_gate(x: Operand, *others: Operand, activation: str) -> bool:
        return is_float(x) and activation in _GATES

    def has_own_angles(x: Operand, sin: Operand, cos: Operand) -> bool:
        fits = len(x.shape) == 4 and sin.shape == cos.shape == (*x.shape[:2], sin.shape[-1])
        return fits and is_float(x) and is_float(sin) and x.dtype is sin.dtype is cos.dtype

    gelu, gradient = (partial(_gelu, library, name) for name in ("gelu", "gelu_gradient"))
    return [
        Kernel("one_pass", GELU, gelu, is_tanh_form, capturable=True),
        Kernel("one_pass", GELU_GRADIENT, gradient, is_tanh_form),
        Kernel("one_pass", GATE, partial(_gate, library), is_gate, capturable=True),
        Kernel("one_pass", GATE_GRADIENTS, partial(_gate_gradients, library), is_gate),
        Kernel("one_pass", ROTATE, partial(_rotate, library), has_own_angles, capturable=True),
        Kernel("one_pass", RMS_NORM, partial(_rms_norm, library), is_float, capturable=True),
        Kernel("one_pass", RMS_NORM_GRADIENTS, partial(_rms_norm_gradients, library), is_float),
        Kernel("one_pass", DROPOUT, partial(_dropout, library), has_whole_mask),
    ]


def _gelu(library: Library, name: str, *operands: Tensor, approximate: str) -> Tensor:
    out = allocator.activation(operands[0].shape)
    library.call(name, *map(library.contiguous, operands), out, out.numel())
    return out


def _gate(library: Library, gates: Tensor, values: Tensor, activation: str) -> Any:
    results = gates.new_empty(gates.shape), gates.new_empty(gates.shape)
    library.call("gated", *_gated(library, gates, values, activation), *results)
    return results


def _gate_gradients(
    library: Library, grad: Tensor, gates: Tensor, values: Tensor, _: Tensor, activation: str
) -> Tensor:
    """Activating the gates again is faster than reading them."""
    out, fields = (
        grad.new_empty((len(grad), 2 * grad.shape[1])),
        _gated(library, gates, values, activation),
    )
    library.call("gated_gradients", *fields, grad.contiguous(), out)
    return out


def _gated(library: Library, gates: Tensor, values: Tensor, activation: str) -> List[Argument]:
    """Return the fields of rows.c's `Gated`."""
    if gates.stride() != values.stride() or gates.stride(1) != 1:
        gates, values = library.contiguous(gates), library.contiguous(values)
    return [gates, values, *gates.shape, gates.stride(0), TYPES[gates.dtype], _GATES[activation]]


def _rotate(library: Library, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    (batch, length, heads, features), out = x.shape, x.new_empty(x.shape)
    if batch > 1 and length > 1 and x.stride(0) != length * x.stride(1):
        x = library.contiguous(x)
    tokens = library.contiguous_tokens(x.view(-1, heads, features))
    sizes = *tokens.shape, sin.shape[-1], tokens.stride(0), TYPES[x.dtype]
    library.call("rotate", tokens, library.contiguous(sin), library.contiguous(cos), out, *sizes)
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
