"""The ops that popxl_torch leaves out. Their names import, so that only a use of one fails."""

import enum
from typing import Any, Callable, NoReturn


def _absent(name: str, family: str) -> Callable[..., NoReturn]:
    def absent(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} needs Graphcore's SDK: popxl_torch has no {family}.")

    return absent


class PadType(enum.Enum):
    NOT_SET = enum.auto()
    SAME_UPPER = enum.auto()
    SAME_LOWER = enum.auto()
    VALID = enum.auto()


average_pool = _absent("average_pool", "pooling")
batch_norm_inference = _absent("batch_norm_inference", "image ops")
conv = _absent("conv", "convolution")
conv_pow2scaled = _absent("conv_pow2scaled", "convolution")
conv_transpose = _absent("conv_transpose", "convolution")
conv_transpose_pow2scaled = _absent("conv_transpose_pow2scaled", "convolution")
histogram = _absent("histogram", "histograms")
interpolate = _absent("interpolate", "image ops")
matmul_pow2scaled = _absent("matmul_pow2scaled", "float8")
max_pool = _absent("max_pool", "pooling")
pow2scale_cast_from_fp8 = _absent("pow2scale_cast_from_fp8", "float8")
pow2scale_cast_to_fp8 = _absent("pow2scale_cast_to_fp8", "float8")
roi_align = _absent("roi_align", "image ops")
