"""Read a config's rotary embeddings, in the spellings of Transformers 4 and 5."""

import math
from typing import Any, Dict, Mapping, Optional

import numpy as np
import torch

from ..heads import Heads
from .options import unimplemented

BASE, SHARE, ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")


def read_rope(
    options: Mapping[str, Any], layer_type: str = "", scaled: bool = True, **old_names: str
) -> Dict[str, Any]:
    """Gather all the spellings, which must agree, into one `rope_parameters`.

    `layer_type` picks one of several of those. `old_names` are a family's own for its keys.
    """
    newer = options.get("rope_parameters") or {}
    given = {key: (key, options.get(key)) for key in (BASE, SHARE, ORIGINAL) if not layer_type}
    given.update({old: (key, options.get(old)) for key, old in old_names.items()})
    groups = {
        "rope_parameters": (newer.get(layer_type) if layer_type else newer) or {},
        "rope_scaling": (options.get("rope_scaling") if scaled else None) or {},
    }
    for group, rope in groups.items():
        for key, value in rope.items():
            if key != "type" or "rope_type" not in rope:
                given[f"{group}.{key}"] = "rope_type" if key == "type" else key, value
    if groups["rope_scaling"] and given.get("rope_parameters.rope_type", ("", ""))[1] == "default":
        del given["rope_parameters.rope_type"]  # Model cards have users add rope_scaling by hand.
    found: Dict[str, Any] = {}
    for place, (key, value) in given.items():
        if value is not None and found.setdefault(key, (place, value))[1] != value:
            raise ValueError(
                f"The model's config disagrees with itself: {found[key][0]} is {found[key][1]} and "
                f"{place} is {value}. Keep the right one."
            )
    return {key: value for key, (_, value) in found.items()}


def rotation_fields(rope: Mapping[str, Any], head_size: int, positions: int) -> Dict[str, Any]:
    """Return the fields of a `ModelConfig`, `max_positions` among them."""
    kind, share, base = rope.get("rope_type", "default"), rope.get(SHARE, 1), rope.get(BASE, 10000)
    if kind not in _KINDS:
        feature = f"that rotation, only {', '.join(_KINDS)}"
        raise unimplemented(f"rope_scaling or rope_parameters of type {kind!r}", feature)
    channels = int(head_size * share)
    if not channels or channels % 2:
        raise ValueError(
            f"A rotary_pct or partial_rotary_factor of {share} turns {channels} channels of a "
            "head. That must be a positive, even number."
        )
    fields = {"rotary_dim": channels, "rotary_base": base, "max_positions": positions}
    if kind in ("default", "dynamic"):  # The second differs only beyond `positions`.
        return fields
    rope = {ORIGINAL: positions, **rope}
    if kind in ("yarn", "longrope"):
        rope.setdefault("factor", positions / rope[ORIGINAL])
    scale = {"linear": _linear, "llama3": _llama3, "longrope": _longrope, "yarn": _yarn}[kind]
    try:
        with np.errstate(divide="raise", invalid="raise"):
            fields.update(scale(rope, base, channels, positions))
    except KeyError as key:
        raise ValueError(f"The model's rotation is of type {kind}, but lacks its {key}.") from None
    except (ArithmeticError, ValueError):
        raise ValueError(f"The model's rotation cannot be scaled by {rope}.") from None
    return {**fields, "rotary_divisors": tuple(map(float, fields["rotary_divisors"]))}


def _linear(rope: Mapping[str, Any], base: float, channels: int, positions: int) -> Dict[str, Any]:
    return {"rotary_divisors": [rope["factor"]] * (channels // 2)}


def _blend(kept: np.ndarray, factor: float) -> np.ndarray:
    """Return the divisors of frequencies of which the share `kept` is not divided by `factor`."""
    kept = kept.clip(0, 1)
    return 1 / (kept + (1 - kept) / factor)


def _llama3(rope: Mapping[str, Any], base: float, channels: int, positions: int) -> Dict[str, Any]:
    turns = rope[ORIGINAL] / (2 * math.pi * base ** (np.arange(0, channels, 2) / channels))
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = (turns - few) / (many - few) if many > few else 1.0 * (turns >= few)
    return {"rotary_divisors": _blend(kept, rope["factor"])}


def _yarn(rope: Mapping[str, Any], base: float, channels: int, positions: int) -> Dict[str, Any]:
    def pair_that_turns(times: float) -> float:
        return channels / 2 * math.log(rope[ORIGINAL] / (2 * math.pi * times), base)

    def magnitude(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    factor, weights = rope["factor"], (rope.get("mscale"), rope.get("mscale_all_dim"))
    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    kept = 1 - (np.arange(channels // 2) - first) / (last - first or 1e-3)
    usual = magnitude(weights[0]) / magnitude(weights[1]) if weights[0] and weights[1] else None
    return {
        "rotary_divisors": _blend(kept, factor),
        "rotary_magnitude": rope.get("attention_factor", usual or magnitude()),
        "max_positions": max(positions, int(rope[ORIGINAL] * factor)),
    }


def _longrope(
    rope: Mapping[str, Any], base: float, channels: int, positions: int
) -> Dict[str, Any]:
    """Follow it up to the original length. Beyond that every key would be rotated anew."""
    usual = math.sqrt(1 + math.log(max(rope["factor"], 1), rope[ORIGINAL]))
    return {
        "rotary_divisors": rope["short_factor"],
        "rotary_magnitude": rope.get("attention_factor", usual),
        "max_positions": min(positions, rope[ORIGINAL]),
    }


def older_scaling(options: Mapping[str, Any], rope: Mapping[str, Any]) -> Optional[Dict[str, Any]]:
    """Return the `rope_scaling` that Transformers 4 needs, from what `read_rope` gave."""
    kind = rope.get("rope_type", "default")
    if options.get("rope_scaling") or kind == "default":
        return options.get("rope_scaling")
    outside = {"rope_type", BASE, SHARE, *options.keys() & {ORIGINAL}}
    return {"type": kind, **{key: value for key, value in rope.items() if key not in outside}}


def older_spelling(options: Mapping[str, Any], **old_names: str) -> Dict[str, Any]:
    """Spell `rope_parameters` as Transformers 4 does, which ignores that key in silence."""
    rope = read_rope(options, "", True, **old_names)
    spelt = {key: rope[key] for key in (BASE, SHARE) if key in rope}
    spelt.update({old: rope[key] for key, old in old_names.items() if key in rope})
    scaling = older_scaling(options, rope)
    return {**spelt, "rope_scaling": scaling} if scaling else spelt


def by_halves(heads: Heads, parts: str) -> torch.Tensor:
    """An `Order` for a family that rotates channel i with i + rotary_dim / 2, not with i + 1.

    Reordering the channels of queries and keys alike changes no score.
    """
    rows = torch.arange(heads.width(parts))
    for part, section in zip(parts, rows.split(heads.widths(parts))):
        if part != "v":
            by_head = section.view(-1, heads.size)
            by_head[:] = by_head[:, channels_by_halves(heads)]
    return rows


def channels_by_halves(heads: Heads, parts: str = "") -> torch.Tensor:
    """The same for a vector with an element for each channel of a head."""
    pairs = torch.arange(heads.rotary_dim).view(2, -1).T.flatten()
    return torch.cat([pairs, torch.arange(heads.rotary_dim, heads.size)])
