"""Weight layouts for decoding, where a product costs as long as its weights take to read."""

import functools
from typing import Optional, Tuple, Union

import torch
from torch import Tensor

from . import compiled, matmul
from .allocator import empty_in_huge_pages

_MOST_ROWS = 64  # with more rows than this, arithmetic takes longer than reading
_PANEL_WIDTH = 32
_WORTH_COMPILING = 1 << 16  # elements


def pays(dtype: torch.dtype, rows: int) -> bool:
    return rows <= _MOST_ROWS and dtype in compiled.TYPES


def pack(weight: Tensor) -> Union["OneDnnWeight", "PanelWeight"]:
    """`weight` is (in, out). oneDNN reaches the speed of memory only with AVX-512."""
    is_native = matmul.computable(weight[:0]).dtype == weight.dtype
    suits_onednn = is_native and matmul.has_onednn(weight.dtype)
    if suits_onednn and matmul.prefers_onednn():
        return OneDnnWeight(weight)
    if weight.numel() >= _WORTH_COMPILING and compiled.kernel("panels"):
        return CompiledPanelWeight(weight)
    return OneDnnWeight(weight) if suits_onednn else PanelWeight(weight)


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
    computes. Its kernel widens half precision as it reads.
    """

    def __init__(self, weight: Tensor) -> None:
        self._depth, self._width = weight.shape
        whole, rest = divmod(self._width, _PANEL_WIDTH)
        self._count = whole + bool(rest)
        self._panels = empty_in_huge_pages((self._count, self._depth, _PANEL_WIDTH), weight.dtype)
        columns = self._panels.transpose(0, 1)
        columns[:, -1] = 0
        columns[:, :whole] = weight[:, : self._width - rest].unflatten(1, (whole, _PANEL_WIDTH))
        columns[:, -1, :rest] = weight[:, self._width - rest :]

    def multiply(self, x: Tensor, bias: Optional[Tensor]) -> Tensor:
        product = self._times(x)
        if self._width % _PANEL_WIDTH:
            product = product[:, : self._width]
        if bias is not None:
            product += bias
        return product if product.dtype is x.dtype else product.to(x.dtype)

    def unpack(self) -> Tensor:
        return self._panels.transpose(0, 1).flatten(1)[:, : self._width]

    def _times(self, x: Tensor) -> Tensor:
        if len(x) == 1:
            bags, factors = _bags(self._count, self._depth), x.repeat(1, self._count).view(-1)
            rows = self._panels.flatten(0, 1)
            return torch.embedding_bag(rows, *bags, False, 0, False, factors, True)[0].view(1, -1)
        # A few panels at a time, so that their float32 copy stays in the cache.
        x, step = x.float(), max(2, (1 << 19) // (self._depth * _PANEL_WIDTH))
        blocks = [torch.bmm(x.expand(len(p), -1, -1), p.float()) for p in self._panels.split(step)]
        return torch.cat(blocks).transpose(0, 1).flatten(1)


class CompiledPanelWeight(PanelWeight):
    """The same panels, read by our own kernel."""

    def multiply(self, x: Tensor, bias: Optional[Tensor]) -> Tensor:
        if bias is None or self._width % _PANEL_WIDTH:
            return super().multiply(x, bias)
        return self._times(x, bias.float().contiguous()).to(x.dtype)

    def _times(self, x: Tensor, bias: Optional[Tensor] = None) -> Tensor:
        kernel, (rows, depth) = compiled.kernel("panels"), x.shape
        assert kernel and depth == self._depth
        if x.dtype is not torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        out = x.new_empty((rows, self._count * _PANEL_WIDTH))
        kernel(
            x, self._panels, bias, out, rows, depth, self._count, compiled.TYPES[self._panels.dtype]
        )
        return out


@functools.lru_cache(maxsize=64)
def _bags(count: int, depth: int) -> Tuple[Tensor, Tensor]:
    indices = torch.arange(count * depth + 1, dtype=torch.int32)
    return indices[:-1], indices[::depth].contiguous()
