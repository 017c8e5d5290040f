"""Four-bit weights, with a scale and a bias for each group of them."""

from .group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    group_quantize_decompress_numpy,
)
