"""Kernels for decoding's products, which take as long as their weights take to read."""

import functools
from functools import partial
from typing import Any, Iterator, Optional, Tuple, Union

import torch
from torch import Tensor

from ...ir.dtypes import dtype
from ...ops.indexing import GATHER
from ...ops.products import PACKED_MATMUL
from ...ops.quantized import DEQUANTIZE, GROUP, QUANTIZED_MATMUL
from ..protocol import Kernel, Operand
from .allocator import empty_in_huge_pages, recycled
from .library import TYPES, Library
from .processor import Processor, cpuinfo_words, has_onednn, onednn_linear

_BAG_WIDTH = 32  # of the panels that PyTorch reads
_FEWEST_IN_PAIRS = 4  # rows. Fewer wait for the memory anyway.


def kernels(processor: Processor, library: Optional[Library]) -> Iterator[Kernel]:
    """Yield the kernels, best first. A weight has one layout, for prompts and tokens alike."""

    def is_native(x: Operand, *others: Operand) -> bool:
        return x.dtype is torch.float32 or (x.dtype is torch.bfloat16 and processor.bfloat16)

    def suits_onednn(x: Operand, *others: Operand) -> bool:
        return x.dtype in (torch.float32, torch.bfloat16) and has_onednn(x.dtype)

    def is_float(x: Operand, *others: Operand) -> bool:
        return x.dtype in TYPES and all(x.shape)

    def beats_onednn(x: Operand, *others: Operand) -> bool:
        """True unless only oneDNN can use AMX, which is far faster on a prompt."""
        return not (x.dtype is torch.bfloat16 and processor.amx and suits_onednn(x))

    if library:
        in_pairs = "avx512_bf16" in cpuinfo_words() and library.has("panels_in_pairs")
        yield Kernel(
            "panels",
            PACKED_MATMUL,
            partial(_multiply_panels, library, in_pairs),
            is_float,
            beats_onednn,
            weight_layout=partial(Panels, width=library.sizes.panel_width),
            widens=True,
            capturable=True,
        )
        multiply = partial(_multiply_quantized, library)
        yield Kernel("integer", QUANTIZED_MATMUL, multiply, is_float, capturable=True)
        yield Kernel(
            "integer_panels",
            QUANTIZED_MATMUL,
            multiply,
            is_float,
            weight_layout=partial(GroupPanels, width=library.sizes.tile_columns),
            weights=(1, 2, 3),
            capturable=True,
        )
        yield Kernel("decode", DEQUANTIZE, partial(_decode, library))
    if has_onednn(torch.float32):
        yield Kernel(
            "onednn",
            PACKED_MATMUL,
            _multiply_blocks,
            suits_onednn,
            is_native,
            weight_layout=OneDnnBlocks,
        )
    layout = partial(Panels, width=_BAG_WIDTH)
    yield Kernel("embedding_bag", PACKED_MATMUL, _multiply_bags, is_float, weight_layout=layout)
    yield Kernel(
        "widening",
        GATHER,
        _look_up,
        lambda table, indices, **attrs: table.dtype is torch.float32,
        weight_layout=Table,
        weights=(0,),
        widens=True,
    )


class OneDnnBlocks:
    """A weight in oneDNN's own blocked layout."""

    def __init__(self, weight: Tensor) -> None:
        self.blocks = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), 1)

    def unpack(self) -> Tensor:
        return self.blocks.to_dense().T


class Panels:
    """A weight as narrow panels of columns, each contiguous. Zeros fill the last."""

    def __init__(self, weight: Tensor, width: int) -> None:
        self.depth, self.columns = weight.shape
        whole, rest = divmod(self.columns, width)
        self.panels = empty_in_huge_pages((whole + bool(rest), self.depth, width), weight.dtype)
        columns = self.panels.transpose(0, 1)
        columns[:, -1] = 0
        columns[:, :whole] = weight[:, : self.columns - rest].unflatten(1, (whole, width))
        columns[:, -1, :rest] = weight[:, self.columns - rest :]

    def unpack(self) -> Tensor:
        return self.panels.transpose(0, 1).flatten(1)[:, : self.columns]


class GroupPanels:
    """Codes, scales or offsets, in panels of outputs. Codes are moved as 32-bit words."""

    def __init__(self, part: Tensor, width: int) -> None:
        self.shape, self._dtype = part.shape, part.dtype
        rows = part.contiguous().flatten(1)
        self.words = Panels((rows if part.is_floating_point() else rows.view(torch.int32)).T, width)

    def unpack(self) -> Tensor:
        rows = self.words.unpack().T.clone(memory_format=torch.contiguous_format)
        return rows.flatten().view(self._dtype).view(self.shape)


class Table:
    """A table in the type in which it was written, of which only the rows in use are widened."""

    def __init__(self, table: Tensor) -> None:
        self._table = empty_in_huge_pages(tuple(table.shape), table.dtype).copy_(table)

    def unpack(self) -> Tensor:
        return self._table


def _look_up(table: Table, indices: Tensor, **attrs: Any) -> Tensor:
    assert GATHER.run
    return GATHER.run(table.unpack(), indices, **attrs).float()


def _multiply_blocks(x: Tensor, weight: OneDnnBlocks, bias: Optional[Tensor] = None) -> Tensor:
    return onednn_linear(x, weight.blocks, bias)


def _multiply_panels(
    library: Library, in_pairs: bool, x: Tensor, weight: Panels, bias: Optional[Tensor] = None
) -> Tensor:
    rows, depth = x.shape
    assert depth == weight.depth and x.dtype in (weight.panels.dtype, torch.float32)
    out = x.new_empty((rows, weight.columns))
    bias = bias if bias is None else library.contiguous(bias)
    tensors = library.contiguous(x), weight.panels, bias, out
    product = *tensors, rows, depth, weight.columns, TYPES[x.dtype], TYPES[weight.panels.dtype]
    if in_pairs and x.dtype is torch.bfloat16 and rows >= _FEWEST_IN_PAIRS and depth % 2 == 0:
        library.call("panels_in_pairs", *product)
    else:
        workspace = None if x.dtype is torch.float32 else x.new_empty(x.shape, dtype=torch.float32)
        library.call("panels", *product, workspace)
    return out


def _multiply_bags(x: Tensor, weight: Panels, bias: Optional[Tensor] = None) -> Tensor:
    """One row times a panel is a weighted sum of the panel's rows, which an embedding bag computes.

    That is a public op, and it widens half precision as it reads.
    """
    panels = weight.panels
    if len(x) == 1:
        bags, factors = _bags(len(panels), weight.depth), x.repeat(1, len(panels)).view(-1)
        sums = torch.embedding_bag(panels.flatten(0, 1), *bags, False, 0, False, factors, True)
        product = sums[0].view(1, -1)
    else:  # A few panels at a time, so that their float32 copy stays in the cache.
        wide, step = x.float(), max(2, (1 << 19) // panels[0].numel())
        blocks = [torch.bmm(wide.expand(len(p), -1, -1), p.float()) for p in panels.split(step)]
        product = torch.cat(blocks).transpose(0, 1).flatten(1)
    product = product[:, : weight.columns]
    return (product if bias is None else product.add_(bias)).to(x.dtype)


@functools.lru_cache(maxsize=64)
def _bags(count: int, depth: int) -> Tuple[Tensor, Tensor]:
    indices = torch.arange(count * depth + 1, dtype=torch.int32)
    return indices[:-1], indices[::depth].contiguous()


def _multiply_quantized(
    library: Library,
    x: Tensor,
    codes: Union[Tensor, GroupPanels],
    scales: Union[Tensor, GroupPanels],
    offsets: Union[Tensor, GroupPanels],
    bias: Optional[Tensor] = None,
) -> Tensor:
    rows, (width, groups, words) = x.shape[0], codes.shape
    out, workspace = x.new_empty((rows, width)), x.new_empty(x.shape, dtype=torch.float32)
    parts = [
        part.words.panels if isinstance(part, GroupPanels) else library.contiguous(part)
        for part in (codes, scales, offsets)
    ]
    bias, bits = bias if bias is None else library.contiguous(bias), 8 if words == GROUP else 4
    matrix = *parts, bias, groups, width, bits, int(isinstance(codes, GroupPanels)), TYPES[x.dtype]
    library.call("quantized", *matrix, library.contiguous(x), out, workspace, rows)
    return out


def _decode(library: Library, codes: Tensor, scales: Tensor, offsets: Tensor, to: dtype) -> Tensor:
    width, groups, words = codes.shape
    out = recycled(width * groups * GROUP, to.storage).view(width, groups * GROUP)
    parts, bits = map(library.contiguous, (codes, scales, offsets)), 8 if words == GROUP else 4
    library.call("decode", *parts, out, width * groups, bits, TYPES[out.dtype])
    return out
