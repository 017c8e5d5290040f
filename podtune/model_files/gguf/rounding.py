"""Round a tensor to one of GGUF's types, and lay out its bytes."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from modelling.quantization import CODES, GROUP, OFFSETS, SCALES, quantize
from podtune.errors import InputError

BLOCK = 32  # The weights that share a scale. A quantised row must be whole blocks.
TYPES = {
    "float32": Type.F32,
    "float16": Type.F16,
    "bfloat16": Type.BF16,
    "int8": Type.Q8_0,
    "int4": Type.Q4_1,
}
_CHUNK = 1 << 20  # Weights rounded at a time, so that the copies stay small.


def to_bytes(name: str, tensor: torch.Tensor, precision: str, unit: int) -> np.ndarray:
    """Return a row of bytes for each row. In int4, no group spans two `unit`s of inputs."""
    kind, rows = TYPES[precision], tensor.reshape(-1, tensor.shape[-1])
    # A block's factors are float16 too.
    limit = torch.finfo(torch.float32 if kind in (Type.F32, Type.BF16) else torch.float16).max
    result = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _CHUNK // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float().contiguous()
        largest = float(chunk.abs().max())
        if not largest <= limit:
            cure = "Use float32 or bfloat16" if np.isfinite(largest) else "The weights are damaged"
            raise InputError(f"{name} holds {largest:g}, which {precision} cannot store. {cure}.")
        rounded = _q4_1(chunk, unit) if kind == Type.Q4_1 else gguf.quantize(chunk.numpy(), kind)
        result[start : start + step] = rounded.view(np.uint8)
    return result


def _q4_1(rows: torch.Tensor, unit: int) -> np.ndarray:
    """Give each group's scale and offset to its blocks. GGUF has no room for inputs' spreads."""
    parts = quantize(rows, 4, unit)
    codes = (parts[CODES][..., None] >> torch.tensor([12, 8, 4, 0])) & 15
    low, high = codes.to(torch.uint8).view(len(rows), -1, 2, BLOCK // 2).unbind(2)
    factors = torch.cat([parts[SCALES], parts[OFFSETS]], -1).repeat_interleave(GROUP // BLOCK, 1)
    blocks = torch.cat([factors.view(torch.uint8), low | high << 4], -1)
    by_unit = blocks.unflatten(1, (rows.shape[1] // unit, -1))
    return (
        by_unit[:, :, : unit // BLOCK].flatten(1).numpy()
    )  # Less what padded a unit's last group.
