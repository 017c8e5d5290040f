"""GPT-J, in the layout of Transformers."""

from typing import Any, Dict, Mapping

from .family import Family, linear, norm, tensor
from .options import with_aliases


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    options = with_aliases(
        options,
        n_embd="hidden_size",
        n_head="num_attention_heads",
        n_layer="num_hidden_layers",
        n_positions="max_position_embeddings",
    )
    width, heads = options.get("n_embd", 4096), options.get("n_head", 16)
    return {
        "vocab_size": options.get("vocab_size", 50400),
        "hidden_size": width,
        "ff_size": options.get("n_inner") or 4 * width,
        "layers": options.get("n_layer", 28),
        "heads": heads,
        "max_positions": options.get("n_positions", 2048),
        "activation": options.get("activation_function", "gelu_new"),
        "norm_eps": options.get("layer_norm_epsilon", 1e-5),
        "rotary_dim": options.get("rotary_dim", 64) or width // heads,
        "parallel_block": True,
        "shared_norm": True,
        "attention_output_bias": False,
        "head_bias": True,
        "tied_head": options.get("tie_word_embeddings", False),
        "dropout": [options.get(key, 0.0) for key in ("embd_pdrop", "attn_pdrop", "resid_pdrop")],
    }


GPTJ = Family(
    name="GPT-J",
    architecture="GPTJForCausalLM",
    translate=_translate,
    scopes={
        "model": "transformer.",
        "embeddings": "transformer.",
        "blocks.#": "transformer.h.#.",
        "blocks.#.attention": "transformer.h.#.attn.",
        "blocks.#.feed_forward": "transformer.h.#.mlp.",
        "norm": "transformer.ln_f.",
        "head": "lm_head.",
    },
    tensors={
        "embeddings": {"word.weight": tensor("wte.weight")},
        "blocks.#": norm("norm", "ln_1"),
        "blocks.#.attention": {
            "qkv.weight": linear("q_proj", "k_proj", "v_proj"),
            "output.weight": linear("out_proj"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": linear("fc_in"),
            "intermediate.bias": tensor("fc_in.bias"),
            "output.weight": linear("fc_out"),
            "bias": tensor("fc_out.bias"),
        },
        "norm": {"weight": tensor("weight"), "bias": tensor("bias")},
        "head": {"weight": tensor("weight"), "bias": tensor("bias")},
    },
    stale=("attn.bias", "attn.masked_bias", "attn.embed_positions"),
)
