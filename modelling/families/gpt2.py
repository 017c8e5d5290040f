"""GPT-2: learned positions, biases everywhere, and matrices that are stored (in, out) like ours."""

from typing import Any, Dict, Mapping

from .family import Family, tensor
from .gpt_neo import GPT_NEO
from .gptj import GPTJ

#: GPT-2's options have the same names as GPT-J's, but other defaults.
_DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "tie_word_embeddings": True,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
}


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    return {
        **GPTJ.translate({**_DEFAULTS, **options}),
        "rotary_dim": 0,
        "parallel_block": False,
        "shared_norm": False,
        "qkv_bias": True,
        "attention_output_bias": True,
        "head_bias": False,
        "scaled_scores": options.get("scale_attn_weights", True),
        "scores_shrink_with_depth": options.get("scale_attn_by_inverse_layer_idx", False),
        "offset_logits": True,
    }


GPT2 = Family(
    name="GPT-2",
    architecture="GPT2LMHeadModel",
    translate=_translate,
    scopes=GPTJ.scopes,
    tensors={
        **GPT_NEO.tensors,
        "blocks.#.attention": {
            "qkv.weight": tensor("c_attn.weight"),
            "qkv.bias": tensor("c_attn.bias"),
            "output.weight": tensor("c_proj.weight"),
            "bias": tensor("c_proj.bias"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": tensor("c_fc.weight"),
            "intermediate.bias": tensor("c_fc.bias"),
            "output.weight": tensor("c_proj.weight"),
            "bias": tensor("c_proj.bias"),
        },
    },
    stale=("attn.bias", "attn.masked_bias"),
)
