"""GPT-NeoX and Pythia: two norms in a parallel block, and a projection fused head by head."""

from typing import Any, Dict, Mapping

import torch

from ..heads import Heads
from .family import Family, linear, norm, tensor
from .gptj import GPTJ
from .options import ROTATION, unimplemented
from .rotation import BASE, SHARE, by_halves, older_spelling, read_rope, rotation_fields

_OLD_NAMES = {BASE: "rotary_emb_base", SHARE: "rotary_pct"}


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    width, heads = options.get("hidden_size", 6144), options.get("num_attention_heads", 64)
    if options.get("head_dim") not in (None, width // heads):
        raise unimplemented("head_dim", "heads that do not add up to hidden_size")
    rope = {SHARE: 0.25, **read_rope(options, "", True, **_OLD_NAMES)}
    has_biases, dropout = options.get("attention_bias", True), options.get("hidden_dropout", 0.0)
    return {
        "vocab_size": options.get("vocab_size", 50432),
        "hidden_size": width,
        "ff_size": options.get("intermediate_size", 24576),
        "layers": options.get("num_hidden_layers", 44),
        "heads": heads,
        "activation": options.get("hidden_act", "gelu"),
        "norm_eps": options.get("layer_norm_eps", 1e-5),
        **rotation_fields(rope, width // heads, options.get("max_position_embeddings", 2048)),
        "parallel_block": options.get("use_parallel_residual", True),
        "qkv_bias": has_biases,
        "attention_output_bias": has_biases,
        "head_bias": False,
        "tied_head": options.get("tie_word_embeddings", False),
        "offset_logits": True,
        "dropout": [dropout, options.get("attention_dropout", 0.0), dropout],
    }


def _order(heads: Heads, parts: str) -> torch.Tensor:
    """Regroup the rows from head by head to query, key and value."""
    rows = torch.arange(heads.width(parts)).view(heads.query, 3, -1).transpose(0, 1)
    return rows.flatten()[by_halves(heads, parts)]


GPT_NEOX = Family(
    name="GPT-NeoX",
    architecture="GPTNeoXForCausalLM",
    translate=_translate,
    scopes={
        "model": "gpt_neox.",
        "embeddings": "gpt_neox.",
        "blocks.#": "gpt_neox.layers.#.",
        "blocks.#.attention": "gpt_neox.layers.#.attention.",
        "blocks.#.feed_forward": "gpt_neox.layers.#.mlp.",
        "norm": "gpt_neox.final_layer_norm.",
        "head": "embed_out.",
    },
    tensors={
        **GPTJ.tensors,
        "embeddings": {"word.weight": tensor("embed_in.weight")},
        "blocks.#": {
            **norm("norm", "input_layernorm"),
            **norm("second_norm", "post_attention_layernorm"),
        },
        "blocks.#.attention": {
            "qkv.weight": linear("query_key_value", order=_order, parts="qkv"),
            "qkv.bias": tensor("query_key_value.bias", order=_order, parts="qkv"),
            "output.weight": linear("dense"),
            "bias": tensor("dense.bias"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": linear("dense_h_to_4h"),
            "intermediate.bias": tensor("dense_h_to_4h.bias"),
            "output.weight": linear("dense_4h_to_h"),
            "bias": tensor("dense_4h_to_h.bias"),
        },
    },
    stale=("attention.bias", "attention.masked_bias", "rotary_emb.inv_freq"),
    follows=(ROTATION,),
    older_spelling=lambda options: older_spelling(options, **_OLD_NAMES),
    live_names={"embed_out.weight": "lm_head.weight"},
)
