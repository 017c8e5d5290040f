"""Compare a new library's kernels with their plain forms, in case the compiler has erred."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple

import torch
from torch import Tensor

from ...ir.dtypes import float_type
from ...ir.graph import Op
from ...ops import attention, cache, elementwise, gating, head, products, quantized, rms_norm
from ...ops.random import DROPOUT
from ...ops.reductions import LAYER_NORM
from ...ops.shaping import CONCAT
from ..comparing import Sample, compare, listed
from ..protocol import Kernel, Operand
from .backend import cpu_backend
from .capture import Recording
from .library import Call, Library, recorded_calls
from .processor import Processor

# Of a result's largest element. Each is several times what rounding explains.
_TOLERANCES = {torch.float32: 3e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
_ROWS = (1, 3, 9, 40)  # Products take another route for each.

Case = Tuple[Op, Sequence[Tensor], Dict[str, Any]]


class TrialError(Exception):
    """A kernel does not give what its plain form does."""


def check(library: Library) -> None:
    """Raise `TrialError` if a kernel in C is wrong."""
    trial = _Trial(library)
    # The caller may have let oneDNN round float32, and its thread may record calls or autocast.
    onednn: Any = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False
    try:
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(trial.run).result()
    finally:
        onednn.enabled = was_enabled


class _Trial:
    def __init__(self, library: Library) -> None:
        in_pytorch = {(each.name, each.op) for each in cpu_backend(Processor(), None).kernels}
        listing = cpu_backend(Processor(), library).kernels
        self._kernels = [each for each in listing if (each.name, each.op) not in in_pytorch]
        self._library = library

    def run(self) -> None:
        for dtype in _TOLERANCES:
            for op, operands, attrs in _cases(dtype):
                described = [Operand(tuple(t.shape), t.dtype) for t in operands]
                for kernel in self._kernels:
                    if kernel.op is op and kernel.accepts(*described, **attrs):
                        self._try(kernel, operands, attrs, dtype)

    def _try(
        self, kernel: Kernel, operands: Sequence[Tensor], attrs: Dict[str, Any], dtype: torch.dtype
    ) -> None:
        assert kernel.op.run
        expected = listed(kernel.op.run(*(t.clone() for t in operands), **attrs))
        count = 1 if kernel.op is attention.ATTENTION else None  # Statistics are its own affair.
        try:
            found = self._results(kernel, [t.clone() for t in operands], attrs)
            compare(found[:count], expected[:count], _TOLERANCES[dtype])
        except (IndexError, ValueError) as error:
            name = f"{kernel.name} for {kernel.op.name}"
            raise TrialError(f"the kernel {name} is wrong in {dtype}: {error}") from None

    def _results(self, kernel: Kernel, given: List[Any], attrs: Dict[str, Any]) -> List[Tensor]:
        """Those of a capturable kernel are erased, and come again from a replay."""
        given = kernel.packed(given)
        if kernel.op is attention.ATTENTION_GRADIENTS:
            forward = next(each for each in self._kernels if each.op is attention.ATTENTION)
            given[1] = forward.run(*given[2:], **attrs)[1]
        calls: List[Call] = []
        recorded_calls.set(calls)
        results = listed(kernel.run(*given, **attrs))
        recorded_calls.set(None)
        if kernel.capturable and not kernel.op.mutates:
            for result in results:
                result.fill_(torch.nan)
            Recording(self._library, [], results, [[calls]], (0, 0)).replay([])
        return results


def _cases(dtype: torch.dtype) -> Iterator[Case]:
    """Sizes leave parts of vectors and tiles over."""
    sample = Sample()
    for family in (_rows, _products, _attention):
        yield from family(sample, partial(sample.normal, dtype))


def _rows(sample: Sample, normal: Callable[..., Tensor]) -> Iterator[Case]:
    (x, y, grad), (weight, bias) = 2 * normal(3, 3, 37), normal(2, 37)
    tanh, norm = {"approximate": "tanh"}, {"eps": 0.1, "offset": 1.0}
    for op in (elementwise.GELU, elementwise.SWISH, elementwise.RELU):
        yield op, [x], {}
    yield elementwise.GELU, [x], tanh
    yield elementwise.GELU_GRADIENT, [grad, x], tanh
    yield elementwise.ADD, [x, bias], {}
    yield elementwise.MUL, [x, y], {}
    yield CONCAT, [x, y], {"axis": 1}
    yield DROPOUT, [x, sample.integers(0, 99, 2)], {"p": 0.3}
    yield LAYER_NORM, [x, weight, bias], {"eps": 0.1}
    yield rms_norm.RMS_NORM, [x, weight], norm
    yield rms_norm.RMS_NORM_GRADIENTS, [grad, x, weight], norm
    yield products.ROTATE, [normal(1, 3, 2, 40), *normal(2, 1, 3, 11)], {}
    assert gating.GATE.run
    for attrs in ({"activation": "swish"}, {"activation": "gelu_tanh"}):
        yield gating.GATE, [x, y], attrs
        yield gating.GATE_GRADIENTS, [grad, x, y, gating.GATE.run(x, y, **attrs)[1]], attrs


def _products(sample: Sample, normal: Callable[..., Tensor]) -> Iterator[Case]:
    to = {"to": float_type(normal())}
    for rows, (depth, width) in itertools.product(_ROWS, [(37, 80), (38, 123)]):
        x, weight, bias = normal(rows, depth), normal(depth, width), normal(width)
        yield products.PACKED_MATMUL, [x, weight, bias], {}
        yield products.PACKED_MATMUL, [x.float(), weight, bias.float()], {}
        yield products.MATMUL, [x, weight, bias], to
        yield (
            products.MATMUL_INTO,
            [normal(rows, width).float(), *(t.T.contiguous().T for t in (x, weight))],
            {},
        )
    for bits in (4, 8):
        codes = sample.integers(0, 256, 70, 3, quantized.GROUP * bits // 8).byte()
        codes = codes.view(torch.int16) if bits == 4 else codes
        matrix = [codes, *sample.normal(torch.float16, 2, 70, 3, 1) / 2**bits]
        yield quantized.DEQUANTIZE, matrix, to
        for rows in _ROWS:
            x = normal(rows, 3 * quantized.GROUP)
            yield quantized.QUANTIZED_MATMUL, [x, *matrix, normal(70)], {}
    scored = [normal(7, 20) / 4, normal(75, 20), sample.integers(0, 75, 7), _ints(0)]
    assert head.HEAD.run
    total, _, kept = head.HEAD.run(*scored, classes=75, keep=0)
    yield head.HEAD, scored, {"classes": 75, "keep": 0}
    yield head.HEAD_GRADIENTS, [*normal(2, 7).float(), total, kept, *scored], {"classes": 75}


def _attention(sample: Sample, normal: Callable[..., Tensor]) -> Iterator[Case]:
    scale, bias = torch.tensor(0.125).float(), [normal(5, 2), sample.integers(0, 5, 19)]
    qkv, segments = normal(1, 45, 4, 20).split([2, 1, 1], 2), _ints([[0] * 9 + [1] * 36])
    operands = [*qkv, segments, segments, _ints(30), scale, sample.integers(0, 99, 2), *bias]
    attrs = {"causal": True, "rate": 0.3}
    yield attention.ATTENTION, operands, attrs
    yield attention.ATTENTION_GRADIENTS, [normal(1, 45, 2, 20), scale, *operands], attrs
    sequences = [sample.order(10).view(2, 5), _ints([0, 1, 2]), _ints([75, 3])]
    for features in (40, 64, 128):
        pages, q = normal(2, 10, 16, 1, features), normal(2, 2, features)
        yield cache.WRITE_PAGES, [*pages, *normal(2, 2, 1, features), *sequences], {}
        yield cache.PAGED_ATTENTION, [q, *pages, *sequences, _ints(70), scale, *bias], {}
    lone = [sequences[0][:1], _ints([0, 1]), _ints([75])]  # Several threads divide one head's keys.
    yield cache.PAGED_ATTENTION, [q[:1, :1], *pages, *lone, _ints(70), scale], {}


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
