"""Mistral: Llama with a window."""

from dataclasses import replace
from typing import Any, Dict, Mapping

from . import llama
from .options import FULL, LAYER_TYPES, ROTATION, SLIDING, WINDOW, windows
from .rotation import read_rope

_DEFAULTS = {
    **llama.DEFAULTS,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    WINDOW: 4096,
}


def _translate(given: Mapping[str, Any]) -> Dict[str, Any]:
    options = {**_DEFAULTS, **given}
    fields, window = llama.shared_fields(options, read_rope(options)), options[WINDOW]
    kinds = options.get(LAYER_TYPES) or [FULL if window is None else SLIDING] * fields["layers"]
    return {**fields, "windows": windows(kinds, window, fields["max_positions"])}


MISTRAL = replace(
    llama.LLAMA,
    name="Mistral",
    architecture="MistralForCausalLM",
    translate=_translate,
    follows=(ROTATION, WINDOW, LAYER_TYPES),
)
