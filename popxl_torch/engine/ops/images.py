"""Convolution, pooling and batch normalisation of (batch, channels, *spatial axes)."""

from typing import List, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Op, ProgramError, Shape, Spec
from .specs import floating


class Window(NamedTuple):
    """How a kernel slides along one spatial axis, which is padded `before` and `after`."""

    size: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def travel(self, length: int) -> int:
        """Return how far it can move along an axis of this length, once that is padded."""
        return self.before + length + self.after - self.span


def _output_sizes(t: Spec, windows: Sequence[Window]) -> Shape:
    floating(t)
    sizes = tuple(w.travel(length) // w.stride + 1 for w, length in zip(windows, t.shape[2:]))
    if min(sizes) < 1:
        spans = tuple(w.span for w in windows)
        raise ProgramError(f"A kernel that spans {spans} does not fit in {t} and its padding.")
    return sizes


def _padded(t: Tensor, windows: Sequence[Window], value: float = 0) -> Tensor:
    """Pad, and widen to float32. PyTorch's own padding options are only symmetric."""
    pads = [pad for w in reversed(windows) for pad in (w.before, w.after)]
    return F.pad(dtypes.widened(t), pads, value=value)


def _conv(t: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(windows) - 1]
    _, strides, dilations, *_ = zip(*windows)
    operands = _padded(t, windows), dtypes.widened(weight)
    return convolve(*operands, stride=strides, dilation=dilations, groups=groups).to(t.dtype)


def _conv_specs(t: Spec, weight: Spec, windows: Sequence[Window], groups: int) -> List[Spec]:
    return [Spec((t.shape[0], weight.shape[0], *_output_sizes(t, windows)), t.dtype)]


CONV = Op("conv", _conv, Flow.PYTORCH, _conv_specs)


def _max_pool(t: Tensor, windows: Sequence[Window]) -> Tensor:
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(windows) - 1]
    sizes, strides, dilations, *_ = zip(*windows)
    return pool(_padded(t, windows, -torch.inf), sizes, strides, dilation=dilations).to(t.dtype)


def _window_sums(t: Tensor, windows: Sequence[Window]) -> Tensor:
    t = _padded(t, windows)
    for axis, w in enumerate(windows, 2):
        t = t.unfold(axis, w.span, w.stride)[..., :: w.dilation].sum(-1)
    return t


def _average_pool(t: Tensor, windows: Sequence[Window]) -> Tensor:
    counts = _window_sums(t.new_ones((1, 1, *t.shape[2:])), windows)  # leaves the padding out
    return (_window_sums(t, windows) / counts).to(t.dtype)


def _pool_specs(t: Spec, windows: Sequence[Window]) -> List[Spec]:
    return [Spec((*t.shape[:2], *_output_sizes(t, windows)), t.dtype)]


MAX_POOL = Op("max_pool", _max_pool, Flow.PYTORCH, _pool_specs)
AVERAGE_POOL = Op("average_pool", _average_pool, Flow.PYTORCH, _pool_specs)


def _batch_norm(t: Tensor, *by_channel: Tensor, eps: float) -> Tensor:
    shape = (-1,) + (1,) * (t.ndim - 2)
    scale, bias, mean, var = (dtypes.widened(operand).reshape(shape) for operand in by_channel)
    return ((t - mean) * (scale / (var + eps).sqrt()) + bias).to(t.dtype)


#: Normalises by a given mean and variance.
BATCH_NORM = Op("batch_norm_inference", _batch_norm, Flow.PYTORCH, floating)
