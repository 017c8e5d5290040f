"""Weight layouts for decoding, where a product costs as long as its weights take to read."""

import functools
from typing import Optional, Tuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from . import matmul

_MOST_ROWS = 64  # with more rows than this, arithmetic takes longer than reading
_PANEL_WIDTH = 64


def pays(dtype: torch.dtype, rows: int) -> bool:
    return rows <= _MOST_ROWS and dtype in (torch.float32, torch.bfloat16, torch.float16)


def pack(weight: Tensor) -> Union["OneDnnWeight", "PanelWeight"]:
    """`weight` is (in, out)."""
    native = matmul.computable(weight[:0]).dtype == weight.dtype
    return (OneDnnWeight if native and matmul.has_onednn(weight.dtype) else PanelWeight)(weight)


class OneDnnWeight:
    """oneDNN's own blocked layout."""

    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), 1)

    def multiply(self, x: Tensor, bias: Optional[Tensor]) -> Tensor:
        return matmul.onednn_linear(x, self._packed, bias)

    def unpack(self) -> Tensor:
        return self._packed.to_dense().T


class PanelWeight:
    """Narrow panels of columns, each contiguous. Needs only public ops.

    One row times a panel is a weighted sum of the panel's rows, which is what an embedding bag
    computes. Its kernel widens half precision as it reads, at the speed of memory.
    """

    def __init__(self, weight: Tensor) -> None:
        self._depth, self._width = weight.shape
        padded = F.pad(weight, (0, -self._width % _PANEL_WIDTH))
        self._panels = padded.unflatten(1, (-1, _PANEL_WIDTH)).transpose(0, 1).contiguous()

    def multiply(self, x: Tensor, bias: Optional[Tensor]) -> Tensor:
        if len(x) > 2:
            product = self._times_many(x.float())
        else:
            product = torch.stack([self._times_one(row) for row in x])
        product = product[:, : self._width]
        return (product if bias is None else product + bias).to(x.dtype)

    def unpack(self) -> Tensor:
        return self._panels.transpose(0, 1).flatten(1)[:, : self._width]

    def _times_one(self, row: Tensor) -> Tensor:
        count = len(self._panels)
        indices, offsets = _bags(count, self._depth)
        return F.embedding_bag(
            indices,
            self._panels.flatten(0, 1),
            offsets,
            mode="sum",
            per_sample_weights=row.expand(count, -1).reshape(-1),
            include_last_offset=True,
        ).flatten()

    def _times_many(self, x: Tensor) -> Tensor:
        # A few panels at a time, so that their float32 copy stays in the cache.
        step = max(2, (1 << 19) // (self._depth * _PANEL_WIDTH))
        blocks = [torch.bmm(x.expand(len(p), -1, -1), p.float()) for p in self._panels.split(step)]
        return torch.cat(blocks).transpose(0, 1).flatten(1)


@functools.lru_cache(maxsize=64)
def _bags(count: int, depth: int) -> Tuple[Tensor, Tensor]:
    indices = torch.arange(count * depth + 1, dtype=torch.int32)
    return indices[:-1], indices[::depth].contiguous()
