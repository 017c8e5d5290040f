"""Llama, whose options and names the other Llama-style families start from."""

from typing import Any, Dict, Mapping

from .family import Family, linear, tensor
from .options import ROTATION, unimplemented
from .rotation import (
    SHARE,
    by_halves,
    channels_by_halves,
    older_spelling,
    read_rope,
    rotation_fields,
)

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}


def shared_fields(
    options: Mapping[str, Any], rope: Mapping[str, Any], partial_rotation: bool = False
) -> Dict[str, Any]:
    """Translate what all these families have. `options` includes a family's defaults."""
    if rope.get(SHARE, 1) != 1 and not partial_rotation:
        raise unimplemented(SHARE, "partial rotation in this family")
    width, heads = options["hidden_size"], options["num_attention_heads"]
    head_size, padding = options.get("head_dim") or width // heads, options.get("pad_token_id")
    return {
        "vocab_size": options["vocab_size"],
        "hidden_size": width,
        "ff_size": options["intermediate_size"],
        "layers": options["num_hidden_layers"],
        "heads": heads,
        "key_value_heads": options.get("num_key_value_heads"),
        "head_dim": head_size,
        **rotation_fields(rope, head_size, options["max_position_embeddings"]),
        "activation": options["hidden_act"],
        "gated": True,
        "rms_norm": True,
        "norm_eps": options["rms_norm_eps"],
        "parallel_block": False,
        "attention_output_bias": False,
        "feed_forward_bias": False,
        "head_bias": False,
        "tied_head": options.get("tie_word_embeddings", False),
        # PyTorch counts a negative one, which early conversions have, from the end.
        "padding_id": padding + options["vocab_size"] if padding and padding < 0 else padding,
        "dropout": [0.0, options.get("attention_dropout") or 0.0],
    }


def attention_biases(options: Mapping[str, Any]) -> Dict[str, Any]:
    return dict.fromkeys(["qkv_bias", "attention_output_bias"], bool(options.get("attention_bias")))


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    return {
        **shared_fields({**DEFAULTS, **options}, read_rope(options)),
        **attention_biases(options),
        "feed_forward_bias": bool(options.get("mlp_bias")),
    }


LLAMA = Family(
    name="Llama",
    architecture="LlamaForCausalLM",
    translate=_translate,
    scopes={
        "model": "model.",
        "embeddings": "model.",
        "blocks.#": "model.layers.#.",
        "blocks.#.attention": "model.layers.#.self_attn.",
        "blocks.#.feed_forward": "model.layers.#.mlp.",
        "norm": "model.norm.",
        "head": "lm_head.",
    },
    tensors={
        "embeddings": {"word.weight": tensor("embed_tokens.weight")},
        "blocks.#": {
            "norm.weight": tensor("input_layernorm.weight"),
            "second_norm.weight": tensor("post_attention_layernorm.weight"),
        },
        "blocks.#.attention": {
            "qkv.weight": linear("q_proj", "k_proj", "v_proj", order=by_halves, parts="qkv"),
            "qkv.bias": tensor(*(f"{p}_proj.bias" for p in "qkv"), order=by_halves, parts="qkv"),
            "query_norm": tensor("q_norm.weight", order=channels_by_halves),
            "key_norm": tensor("k_norm.weight", order=channels_by_halves),
            "output.weight": linear("o_proj"),
            "bias": tensor("o_proj.bias"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": linear("gate_proj", "up_proj"),
            "intermediate.bias": tensor("gate_proj.bias", "up_proj.bias"),
            "output.weight": linear("down_proj"),
            "bias": tensor("down_proj.bias"),
        },
        "norm": {"weight": tensor("weight")},
        "head": {"weight": tensor("weight")},
    },
    stale=("rotary_emb.inv_freq",),
    follows=(ROTATION,),
    older_spelling=older_spelling,
)
