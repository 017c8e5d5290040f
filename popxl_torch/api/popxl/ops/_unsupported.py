"""The ops that popxl_torch leaves out. Their names import, so that only a use of one fails."""

from typing import Any, Callable, NoReturn


def _absent(name: str, family: str) -> Callable[..., NoReturn]:
    def absent(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} needs Graphcore's SDK: popxl_torch has no {family}.")

    return absent


conv_pow2scaled = _absent("conv_pow2scaled", "float8")
conv_transpose = _absent("conv_transpose", "transposed convolution")
conv_transpose_pow2scaled = _absent("conv_transpose_pow2scaled", "float8")
histogram = _absent("histogram", "histograms")
interpolate = _absent("interpolate", "interpolation")
matmul_pow2scaled = _absent("matmul_pow2scaled", "float8")
pow2scale_cast_from_fp8 = _absent("pow2scale_cast_from_fp8", "float8")
pow2scale_cast_to_fp8 = _absent("pow2scale_cast_to_fp8", "float8")
roi_align = _absent("roi_align", "interpolation")
