"""Quantise weights to 4 or 8 bits, in groups of 64 inputs that share a scale and an offset."""

from typing import Dict, Iterator, Tuple

import torch
import torch.nn.functional as F

GROUP = 64
#: The addons' LinearGQ fixes these names, and the layout of 4-bit codes.
CODES, SCALES, OFFSETS = (
    "weight_compressed",
    "weight_decompression_scale",
    "weight_decompression_bias",
)
MEANS, SPREADS = "input_means", "input_spreads"

#: Adapters are tuned to one rounding, and record this. A new way to round needs a new number, and
#: the old one must stay.
ROUNDING_RULE = 1

_CHUNK = 1 << 17  # weights quantised at a time, few enough to stay in the CPU's cache
_REFITS = 3


def count_groups(features: int) -> int:
    return -(-features // GROUP)


def quantize(weight: torch.Tensor, bits: int, unit: int) -> Dict[str, torch.Tensor]:
    """Return the codes, scales and offsets of an (outputs, inputs) weight.

    No group spans two `unit`s of inputs, such as heads.
    """
    return _collected(_round_rows(weight, bits, unit), len(weight), bits)


def rounded(weight: torch.Tensor, bits: int, unit: int) -> torch.Tensor:
    """Return the float32 values that `quantize`'s result stands for."""
    pieces = [
        c.mul_(scales).add_(offsets) for c, scales, offsets in _round_rows(weight, bits, unit)
    ]
    by_unit = torch.cat(pieces).view(len(weight), -1, count_groups(unit) * GROUP)
    return by_unit[..., :unit].flatten(1)[:, : weight.shape[1]]


def quantize_head(weight: torch.Tensor) -> Dict[str, torch.Tensor]:
    """Quantise to 8 bits, after scaling each input's weights to mean 0 and deviation 1.

    A few of a head's inputs are hundreds of times larger than the rest. Their weights hardly differ
    from token to token, and a grid that suits the others would round those differences away.
    """
    blocks = weight.split(max(1, _CHUNK // weight.shape[1]))
    means = torch.stack([rows.float().sum(0) for rows in blocks]).sum(0) / len(weight)
    squares = torch.stack([(rows - means).square_().sum(0) for rows in blocks]).sum(0)
    spreads = (squares / len(weight)).sqrt().clamp(min=1e-20)
    standard = ((rows - means) / spreads for rows in blocks)
    pieces = (piece for rows in standard for piece in _round_rows(rows, 8, weight.shape[1]))
    return {**_collected(pieces, len(weight), 8), MEANS: means, SPREADS: spreads}


def _collected(
    pieces: Iterator[Tuple[torch.Tensor, ...]], rows: int, bits: int
) -> Dict[str, torch.Tensor]:
    """Copy each piece to its place. Kept in a list, they would pin the heap between them."""
    parts: Dict[str, torch.Tensor] = {}
    start = 0
    for codes, scales, offsets in pieces:
        piece = {CODES: _packed(codes, bits), SCALES: scales, OFFSETS: offsets}
        parts = parts or {name: t.new_empty((rows, *t.shape[1:])) for name, t in piece.items()}
        for name, t in piece.items():
            parts[name][start : start + len(t)] = t
        start += len(codes)
    return parts


def _round_rows(weight: torch.Tensor, bits: int, unit: int) -> Iterator[Tuple[torch.Tensor, ...]]:
    for rows in weight.split(max(1, _CHUNK // weight.shape[1])):
        yield _round_groups(_split_into_groups(rows.float().contiguous(), unit), bits)


def _split_into_groups(rows: torch.Tensor, unit: int) -> torch.Tensor:
    """Return (rows, groups, GROUP). Padding repeats the last weight, to widen no group's range."""
    for size in (unit, GROUP):
        if rows.shape[-1] % size:
            rows = F.pad(rows, (0, -rows.shape[-1] % size), mode="replicate")
        rows = rows.unflatten(-1, (-1, size))
    return rows.flatten(1, 2)


def _round_groups(groups: torch.Tensor, bits: int) -> Tuple[torch.Tensor, ...]:
    top = 2**bits - 1
    offsets = groups.amin(-1, keepdim=True)
    scales = (groups.amax(-1, keepdim=True) - offsets) / top

    def nearest_codes() -> torch.Tensor:
        return (groups - offsets).div_(scales.float().clamp(min=1e-30)).round_().clamp_(0, top)

    # With only 16 levels, a grid from minimum to maximum is wasteful. Refit it by least squares.
    means = groups.mean(-1, keepdim=True)
    for _ in range(_REFITS if bits == 4 else 0):
        codes = nearest_codes()
        middle = codes.mean(-1, keepdim=True)
        spread = torch.linalg.vector_norm(codes.sub_(middle), dim=-1, keepdim=True).square_()
        scales = codes.mul_(groups).sum(-1, keepdim=True) / spread.clamp_(min=1e-30)
        offsets = means - scales * middle
    scales, offsets = scales.half(), offsets.half()
    if not (scales.isfinite().all() and offsets.isfinite().all()):
        raise ValueError("it holds a weight that is not finite, or beyond the range of float16")
    return nearest_codes(), scales, offsets


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes.to(torch.uint8)
    words = codes.view(-1, 4) @ codes.new_tensor([4096, 256, 16, 1])
    return words.to(torch.int32).view(*codes.shape[:2], -1)
