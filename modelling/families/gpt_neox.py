"""GPT-NeoX and Pythia: two norms in a parallel block, and a projection fused head by head."""

from typing import Any, Dict, Mapping

import torch

from ..heads import Heads
from .family import Family, linear, norm, tensor
from .gptj import GPTJ
from .options import unimplemented


def _rope_option(options: Mapping[str, Any], name: str, old_name: str, default: float) -> float:
    """Read an option from any of Transformers 4's and 5's spellings, which must agree."""
    given: Dict[str, Any] = {key: options.get(key) for key in (name, old_name)}
    for group in ("rope_parameters", "rope_scaling"):
        given[f"{group}.{name}"] = (options.get(group) or {}).get(name)
    given = {key: value for key, value in given.items() if value is not None}
    if len(set(given.values())) > 1:
        found = " and ".join(f"{key} is {value}" for key, value in given.items())
        raise ValueError(f"The model's config disagrees with itself: {found}. Keep the right one.")
    return next(iter(given.values()), default)


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    width, heads = options.get("hidden_size", 6144), options.get("num_attention_heads", 64)
    if options.get("head_dim") not in (None, width // heads):
        raise unimplemented("head_dim", "heads that do not add up to hidden_size")
    share = _rope_option(options, "partial_rotary_factor", "rotary_pct", 0.25)
    rotary_dim = int(width // heads * share)
    if not rotary_dim or rotary_dim % 2:
        raise ValueError(
            f"A rotary_pct or partial_rotary_factor of {share} turns {rotary_dim} channels of a "
            "head. That must be a positive, even number."
        )
    has_biases, dropout = options.get("attention_bias", True), options.get("hidden_dropout", 0.0)
    return {
        "vocab_size": options.get("vocab_size", 50432),
        "hidden_size": width,
        "ff_size": options.get("intermediate_size", 24576),
        "layers": options.get("num_hidden_layers", 44),
        "heads": heads,
        "max_positions": options.get("max_position_embeddings", 2048),
        "activation": options.get("hidden_act", "gelu"),
        "norm_eps": options.get("layer_norm_eps", 1e-5),
        "rotary_dim": rotary_dim,
        "rotary_base": _rope_option(options, "rope_theta", "rotary_emb_base", 10000),
        "parallel_block": options.get("use_parallel_residual", True),
        "qkv_bias": has_biases,
        "attention_output_bias": has_biases,
        "head_bias": False,
        "tied_head": options.get("tie_word_embeddings", False),
        "offset_logits": True,
        "dropout": [dropout, options.get("attention_dropout", 0.0), dropout],
    }


def _order(heads: Heads) -> torch.Tensor:
    """Regroup the rows from head by head to query, key and value, and interleave rotary channels.

    GPT-NeoX rotates channel i with i + rotary_dim / 2, and we rotate neighbours. Reordering the
    channels of queries and keys alike changes no score.
    """
    rows = torch.arange(heads.width("qkv")).view(heads.query, 3, -1).transpose(0, 1)
    pairs = torch.arange(heads.rotary_dim).view(2, -1).T.flatten()
    rows[:2, :, : heads.rotary_dim] = rows[:2, :, pairs]
    return rows.flatten()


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
            "qkv.weight": linear("query_key_value", order=_order),
            "qkv.bias": tensor("query_key_value.bias", order=_order),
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
    live_names={"embed_out.weight": "lm_head.weight"},
)
