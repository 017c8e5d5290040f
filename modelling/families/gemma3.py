"""Gemma 3's text model: four norms in a block, and local blocks with a rotation of their own."""

from dataclasses import replace
from typing import Any, Dict, Mapping, Tuple

from . import llama
from .family import tensor
from .mistral import MISTRAL
from .options import FULL, LAYER_TYPES, SLIDING, WINDOW, unimplemented, windows
from .rotation import BASE, older_scaling, read_rope

_LOCAL_BASE = "rope_local_base_freq"
_DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window_pattern": 6,
    WINDOW: 4096,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
_UNIMPLEMENTED = {
    "final_logit_softcapping": "a cap on logits",
    "use_bidirectional_attention": "attention to later tokens",
}


def _ropes(options: Mapping[str, Any]) -> Tuple[Dict[str, Any], float]:
    """Return the rotation of the global blocks, and the base of the local ones."""
    local = read_rope(options, SLIDING, scaled=False, rope_theta=_LOCAL_BASE)
    if local.get("rope_type", "default") != "default":
        raise unimplemented(f"rope_parameters.{SLIDING}", "scaled rotation in local layers")
    return {BASE: 1e6, **read_rope(options, FULL, rope_theta=BASE)}, local.get(BASE, 1e4)


def _translate(given: Mapping[str, Any]) -> Dict[str, Any]:
    options, (rope, local_base) = {**_DEFAULTS, **given}, _ropes(given)
    for option, feature in _UNIMPLEMENTED.items():
        if options.get(option):
            raise unimplemented(option, feature)
    fields = llama.shared_fields(options, rope)
    kinds = options.get(LAYER_TYPES) or [
        SLIDING if (block + 1) % options["sliding_window_pattern"] else FULL
        for block in range(fields["layers"])
    ]
    return {
        **fields,
        **llama.attention_biases(options),
        "activation": options["hidden_activation"],
        "windows": windows(kinds, options[WINDOW], fields["max_positions"]),
        "local_blocks": tuple(block for block, kind in enumerate(kinds) if kind == SLIDING),
        "local_rotary_base": local_base,
        "score_divisor": options["query_pre_attn_scalar"],
        "scaled_embeddings": True,
        "norm_offset": 1.0,
        "head_norms": True,
        "output_norms": True,
    }


def _older_spelling(options: Mapping[str, Any]) -> Dict[str, Any]:
    rope, local_base = _ropes(options)
    return {BASE: rope[BASE], _LOCAL_BASE: local_base, "rope_scaling": older_scaling(options, rope)}


GEMMA3 = replace(
    MISTRAL,
    name="Gemma 3",
    architecture="Gemma3ForCausalLM",
    translate=_translate,
    tensors={
        **MISTRAL.tensors,
        "blocks.#": {
            "norm.weight": tensor("input_layernorm.weight"),
            "output_norm.weight": tensor("post_attention_layernorm.weight"),
            "second_norm.weight": tensor("pre_feedforward_layernorm.weight"),
            "second_output_norm.weight": tensor("post_feedforward_layernorm.weight"),
        },
    },
    older_spelling=_older_spelling,
    overflows_float16=True,
)
