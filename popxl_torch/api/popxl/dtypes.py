"""Element types. As in the SDK, there is no bfloat16: `popxl_torch.fast` has it."""

from popxl_torch.engine.ir.dtypes import (
    bool,
    complex64,
    complex128,
    dtype,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

half, float, double = float16, float32, float64
