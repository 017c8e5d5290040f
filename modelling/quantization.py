"""Quantise weights to 4 or 8 bits, in groups of 64 inputs that share a scale and an offset."""

from dataclasses import dataclass
from functools import partial
from typing import Callable, Dict, Iterable, Iterator, Mapping, NamedTuple, Optional, Tuple

import torch
import torch.nn.functional as F

from .grids import Compensation, Grid, input_spreads, nearest_codes, refitted, searched, spanning

GROUP = 64
#: The addons' LinearGQ fixes these names, and the layout of 4-bit codes.
CODES, SCALES, OFFSETS = (
    "weight_compressed",
    "weight_decompression_scale",
    "weight_decompression_bias",
)
MEANS, SPREADS = "input_means", "input_spreads"
#: Starts the names of the 8-bit part of a 4-bit weight.
FINE = "fine_"

#: Adapters are tuned to one rounding, and record this. A new way to round needs a new number, and
#: the old ones must stay. Under rule 1, 4 bits have no spreads, no search and no 8-bit part.
ROUNDING_RULE = 2

_CHUNK = 1 << 17  # weights quantised at a time, few enough to stay in the CPU's cache

Parts = Dict[str, torch.Tensor]
_Fit = Callable[[torch.Tensor, int], Grid]


class Rounding(NamedTuple):
    bits: int
    rule: int = ROUNDING_RULE


def count_groups(features: int) -> int:
    return -(-features // GROUP)


@dataclass(frozen=True)
class LinearScheme:
    """How a block's (outputs, inputs) weight is quantised."""

    rounding: Rounding
    inputs: int
    unit: int  # No group spans two such runs of inputs, such as heads.
    values: int = 0  # So many of the last outputs are attention's values.

    @property
    def has_spreads(self) -> bool:
        return self.rounding.bits == 4 and self.rounding.rule > 1

    @property
    def fine_outputs(self) -> int:
        """How many keep 8 bits. For their size, values lose the most by rounding."""
        return self.values * self.has_spreads

    def round(self, weight: torch.Tensor, moments: Optional[torch.Tensor] = None) -> Parts:
        """`moments` is the sum of `x.T @ x` over typical inputs. This overwrites it."""
        if not self.has_spreads:
            return quantize(weight, self.rounding.bits, self.unit)
        coarse, fine = weight.split([len(weight) - self.fine_outputs, self.fine_outputs])
        spreads = input_spreads(_blocks(coarse))
        even: Iterable[torch.Tensor] = (rows / spreads for rows in _blocks(coarse))
        if moments is None:
            pieces = _fitted(even, self.unit, 4, searched)
        else:
            pieces = self._calibrated(even, moments.mul_(spreads).mul_(spreads[:, None]))
        parts = {**_collected(pieces, len(coarse), 4), SPREADS: spreads}
        if self.fine_outputs:
            parts.update({FINE + name: t for name, t in quantize(fine, 8, self.unit).items()})
        return parts

    def restore(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return the float32 weight that `round`'s result stands for."""
        weight = _decoded(parts, self.inputs, self.unit)
        if self.has_spreads:
            weight *= parts[SPREADS]
        if self.fine_outputs:
            return torch.cat([weight, _decoded(parts, self.inputs, self.unit, FINE)])
        return weight

    def _calibrated(
        self, blocks: Iterable[torch.Tensor], moments: torch.Tensor
    ) -> Iterator[Tuple[torch.Tensor, Grid]]:
        weight, compensation = torch.cat(list(blocks)), Compensation(moments)
        importance = _split_into_groups(compensation.importance[None], self.unit)
        fit = partial(searched, importance=importance)
        grids = [grid for _, grid in _fitted(_blocks(weight), self.unit, 4, fit)]
        whole = Grid(*(torch.cat(factors) for factors in zip(*grids)))
        places = torch.arange(self.inputs)
        groups = places // self.unit * count_groups(self.unit) + places % self.unit // GROUP
        adjusted = _blocks(compensation.round(weight, whole, groups, 4))
        return zip((_split_into_groups(rows, self.unit) for rows in adjusted), grids)


@dataclass(frozen=True)
class HeadScheme:
    """Quantises to 8 bits, after scaling each input's weights to mean 0 and deviation 1.

    A few of a head's inputs are hundreds of times larger than the rest. Their weights hardly differ
    from token to token, and a grid that suits the others would round those differences away.
    """

    inputs: int

    def round(self, weight: torch.Tensor) -> Parts:
        zeros = torch.zeros(self.inputs)
        means = sum((rows.sum(0) for rows in _blocks(weight)), zeros) / len(weight)
        squares = sum(((rows - means).square_().sum(0) for rows in _blocks(weight)), zeros)
        spreads = (squares / len(weight)).sqrt().clamp(min=1e-20)
        standard = ((rows - means) / spreads for rows in _blocks(weight))
        pieces = _fitted(standard, self.inputs, 8, spanning)
        return {**_collected(pieces, len(weight), 8), MEANS: means, SPREADS: spreads}

    def restore(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return _decoded(parts, self.inputs, self.inputs).mul_(parts[SPREADS]).add_(parts[MEANS])


def quantize(weight: torch.Tensor, bits: int, unit: int) -> Parts:
    """Return codes, scales and offsets that by themselves make an (outputs, inputs) weight."""
    pieces = _fitted(_blocks(weight), unit, bits, refitted if bits == 4 else spanning)
    return _collected(pieces, len(weight), bits)


def _blocks(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    return (rows.float().contiguous() for rows in weight.split(max(1, _CHUNK // weight.shape[1])))


def _fitted(
    blocks: Iterable[torch.Tensor], unit: int, bits: int, fit: _Fit
) -> Iterator[Tuple[torch.Tensor, Grid]]:
    for rows in blocks:
        groups = _split_into_groups(rows, unit)
        yield groups, fit(groups, bits).in_float16()


def _collected(pieces: Iterator[Tuple[torch.Tensor, Grid]], rows: int, bits: int) -> Parts:
    """Round each piece into its place. Kept in a list, they would pin the heap between them."""
    parts: Parts = {}
    start = 0
    for groups, grid in pieces:
        codes = _packed(nearest_codes(groups, grid, bits), bits)
        piece = {CODES: codes, SCALES: grid.scales, OFFSETS: grid.offsets}
        parts = parts or {name: t.new_empty((rows, *t.shape[1:])) for name, t in piece.items()}
        for name, t in piece.items():
            parts[name][start : start + len(t)] = t
        start += len(codes)
    return parts


def _split_into_groups(rows: torch.Tensor, unit: int) -> torch.Tensor:
    """Return (rows, groups, GROUP). Padding repeats the last weight, to widen no group's range."""
    for size in (unit, GROUP):
        if rows.shape[-1] % size:
            rows = F.pad(rows, (0, -rows.shape[-1] % size), mode="replicate")
        rows = rows.unflatten(-1, (-1, size))
    return rows.flatten(1, 2)


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes.to(torch.uint8)
    words = codes.view(-1, 4) @ codes.new_tensor([4096, 256, 16, 1])
    return words.to(torch.int32).to(torch.int16).view(*codes.shape[:2], -1)


def _decoded(
    parts: Mapping[str, torch.Tensor], inputs: int, unit: int, prefix: str = ""
) -> torch.Tensor:
    codes, scales, offsets = (parts[prefix + name] for name in (CODES, SCALES, OFFSETS))
    if codes.shape[-1] < GROUP:
        codes = torch.stack([codes >> shift & 15 for shift in (12, 8, 4, 0)], -1).flatten(2)
    by_unit = codes.float().mul_(scales).add_(offsets).view(len(codes), inputs // unit, -1)
    return by_unit[..., :unit].flatten(1)
