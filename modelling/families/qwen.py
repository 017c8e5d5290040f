"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys instead."""

from dataclasses import replace
from typing import Any, Dict, Mapping

from . import llama
from .mistral import MISTRAL
from .options import FULL, LAYER_TYPES, SLIDING, WINDOW, windows
from .rotation import read_rope

_DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    WINDOW: 4096,
    "max_window_layers": 28,
}


def _translate_qwen2(given: Mapping[str, Any]) -> Dict[str, Any]:
    options = {**_DEFAULTS, **given}
    fields = llama.shared_fields(options, read_rope(options))
    window = options[WINDOW] if options.get("use_sliding_window") else None
    kinds = options.get(LAYER_TYPES) or [
        FULL if window is None or block < options["max_window_layers"] else SLIDING
        for block in range(fields["layers"])
    ]
    return {**fields, "qkv_bias": True, "windows": windows(kinds, window, fields["max_positions"])}


def _translate_qwen3(options: Mapping[str, Any]) -> Dict[str, Any]:
    fields = _translate_qwen2({"head_dim": 128, **options})
    return {**fields, **llama.attention_biases(options), "head_norms": True}


QWEN2 = replace(MISTRAL, name="Qwen2", architecture="Qwen2ForCausalLM", translate=_translate_qwen2)
QWEN3 = replace(MISTRAL, name="Qwen3", architecture="Qwen3ForCausalLM", translate=_translate_qwen3)
