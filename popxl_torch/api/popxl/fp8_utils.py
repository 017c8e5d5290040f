"""Conversions to and from float8, which popxl_torch leaves out."""

from .ops._unsupported import _absent

host_pow2scale_cast_from_fp8 = _absent("host_pow2scale_cast_from_fp8", "float8")
host_pow2scale_cast_to_fp8 = _absent("host_pow2scale_cast_to_fp8", "float8")
