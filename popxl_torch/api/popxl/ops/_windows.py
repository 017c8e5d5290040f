"""Turn the kernel, stride, dilation and padding of a convolution or a pool into windows."""

import enum
from typing import Optional, Sequence, Tuple

from popxl_torch.engine.ir.graph import ProgramError, Shape
from popxl_torch.engine.ops.images import Window

from ..tensor import Tensor, _as_shape, _local_value

Sizes = Optional[Sequence[int]]


class PadType(str, enum.Enum):
    """Where padding comes from. Each member equals the string that ops take for it."""

    NOT_SET = "not_set"
    SAME_UPPER = "same_upper"
    SAME_LOWER = "same_lower"
    VALID = "valid"


def windows(
    t: Tensor,
    kernel: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    pad_type: str,
    ceil_mode: bool = False,
) -> Tuple[Window, ...]:
    """Return a window for each spatial axis. `padding` lists all starts, and then all ends."""
    if pad_type not in list(PadType):
        raise ValueError(f"The pad type is one of {[p.value for p in PadType]}, not {pad_type!r}.")
    lengths = _local_value(t).shape[2:]
    rank = len(lengths)
    if not 1 <= rank <= 3:
        raise ProgramError(f"Expected a batch, channels and 1 to 3 spatial axes, not {t!r}.")
    sizes = _checked("The kernel", kernel, rank, least=1)
    strides = _checked("stride", stride or [1] * rank, rank, least=1)
    dilations = _checked("dilation", dilation or [1] * rank, rank, least=1)
    found = list(map(Window, sizes, strides, dilations))
    if pad_type == PadType.NOT_SET:
        pads = _checked("padding", padding or [0] * 2 * rank, 2 * rank, least=0)
        found = [w._replace(before=a, after=b) for w, a, b in zip(found, pads, pads[rank:])]
    elif pad_type != PadType.VALID:
        found = [_same(w, length, pad_type) for w, length in zip(found, lengths)]
    return tuple(map(_rounded_up, found, lengths) if ceil_mode else found)


def _checked(name: str, given: Sequence[int], count: int, least: int) -> Shape:
    sizes = _as_shape(given)
    if len(sizes) != count or min(sizes) < least:
        raise ProgramError(
            f"{name} needs {count} numbers for this input, each at least {least}, unlike {sizes}."
        )
    return sizes


def _same(window: Window, length: int, pad_type: str) -> Window:
    """Pad so that the output's length is the input's over the stride, rounded up."""
    last_start = (length - 1) // window.stride * window.stride
    total = max(last_start + window.span - length, 0)
    before = (total + (pad_type == PadType.SAME_LOWER)) // 2
    return window._replace(before=before, after=total - before)


def _rounded_up(window: Window, length: int) -> Window:
    """Pad for one more step if part of one is left, unless that would start past the input."""
    extra = -window.travel(length) % window.stride
    is_inside = window.travel(length) + extra < window.before + length
    return window._replace(after=window.after + extra) if is_inside else window
