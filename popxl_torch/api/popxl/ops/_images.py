"""Convolution, pooling and batch normalisation of (batch, channels, *spatial axes)."""

from typing import Optional, Sequence

from popxl_torch.engine.ir.graph import ProgramError
from popxl_torch.engine.ops import images as engine
from popxl_torch.engine.ops.specs import require_one_dtype

from ..tensor import Tensor, _local_value
from ._record import apply, check_memory_proportion
from ._windows import Sizes, windows


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Optional[Sequence[float]] = None,
    partials_types: Optional[Sequence[str]] = None,
    enable_conv_dithering: Optional[Sequence[int]] = None,
) -> Tensor:
    """Convolve with a `weight` of (out channels, in channels / groups, *kernel), without bias.

    For images, `padding` is top, left, bottom, right. A `pad_type` replaces it. The last three
    parameters are hints for an IPU's planner, which change no value.
    """
    require_one_dtype(_local_value(t).spec, _local_value(weight).spec)
    for proportion in available_memory_proportions or ():
        check_memory_proportion(proportion)
    if not set(partials_types or ()) <= {"half", "float"}:
        raise ValueError(f"partials_types lists 'half' or 'float', unlike {partials_types!r}.")
    sliding = windows(t, weight.shape[2:], stride, padding, dilation, pad_type)
    if t.shape[1] != weight.shape[1] * groups or groups < 1 or weight.shape[0] % groups:
        raise ProgramError(
            f"With groups={groups}, {weight!r} does not fit the channels of {t!r}. A weight is "
            "(out channels, in channels / groups, *kernel), and groups divides both counts."
        )
    return apply(engine.CONV, t, weight, windows=sliding, groups=groups)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Average each window, not counting padding. Unlike PyTorch's, the default stride is 1."""
    _refuse_upsampling(out_pads, in_dilations)
    sliding = windows(t, kernel_size, stride, padding, dilation, auto_pad, ceil_mode)
    return apply(engine.AVERAGE_POOL, t, windows=sliding)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """Take each window's maximum. Unlike PyTorch's, the default stride is 1.

    `storage_order` would number the maxima's places, which are not returned.
    """
    if storage_order not in ("row", "column"):
        raise ValueError(f"storage_order is 'row' or 'column', not {storage_order!r}.")
    _refuse_upsampling(out_pads, in_dilations)
    sliding = windows(t, kernel_size, stride, padding, dilation, auto_pad, ceil_mode)
    return apply(engine.MAX_POOL, t, windows=sliding)


def _refuse_upsampling(out_pads: Sizes, in_dilations: Sizes) -> None:
    if any(out_pads or ()) or any(dilation != 1 for dilation in in_dilations or ()):
        raise NotImplementedError(
            "popxl_torch has no pools that pad their output or dilate their input. "
            "Leave out_pads and in_dilations out."
        )


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Normalise axis 1 by a given mean and variance. `momentum` is ignored."""
    by_channel = scale, bias, mean, var
    require_one_dtype(*(_local_value(operand).spec for operand in (t, *by_channel)))
    if t.rank < 2 or any(operand.shape != t.shape[1:2] for operand in by_channel):
        shapes = [operand.shape for operand in by_channel]
        raise ProgramError(f"scale, bias, mean and var follow axis 1 of {t!r}, unlike {shapes}.")
    return apply(engine.BATCH_NORM, t, *by_channel, eps=epsilon)
