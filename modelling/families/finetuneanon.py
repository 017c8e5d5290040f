"""GPT-J as finetuneanon's fork of Transformers stores it: under GPT-Neo's names, with two flags."""

import re
from dataclasses import replace
from typing import Any, Dict, Mapping

from .gpt_neo import GPT_NEO
from .gptj import GPTJ
from .options import refuse_unimplemented

#: Options that have the same name in both layouts, and do not affect the architecture.
_SHARED_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def is_finetuneanon(options: Mapping[str, Any]) -> bool:
    flagged = options.get("jax") or options.get("rotary")
    return options.get("model_type") == "gpt_neo" and bool(flagged)


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    fields = GPT_NEO.translate(options)
    windowed = min(fields["windows"]) < fields["max_positions"]
    if not (options.get("jax") and options.get("rotary")) or windowed:
        raise ValueError(
            "Of finetuneanon's models only GPT-J is implemented: "
            "jax and rotary both true, and every attention layer global."
        )
    return {
        **fields,
        "rotary_dim": options.get("rotary_dim") or fields["hidden_size"] // fields["heads"],
        "parallel_block": True,
        "shared_norm": True,
        "attention_output_bias": False,
        "head_bias": True,
        "tied_head": False,  # whatever the config says
        "windows": (),
        "scaled_scores": True,
    }


FINETUNEANON = replace(
    GPT_NEO,
    name="finetuneanon GPT-J",
    translate=_translate,
    stale=(*GPT_NEO.stale, *(f"attn.attention.{name}" for name in ("scale_attn", "sin", "cos"))),
)


def official_config(options: Mapping[str, Any]) -> Dict[str, Any]:
    """Translate the fork's `config.json` to that of Transformers' GPT-J."""
    refuse_unimplemented(options)  # here, since the result no longer shows them
    fields = FINETUNEANON.translate(options)
    return {
        "model_type": "gptj",
        "architectures": [GPTJ.architecture],
        "vocab_size": fields["vocab_size"],
        "n_embd": fields["hidden_size"],
        "n_inner": options.get("intermediate_size"),
        "n_layer": fields["layers"],
        "n_head": fields["heads"],
        "n_positions": fields["max_positions"],
        "activation_function": fields["activation"],
        "layer_norm_epsilon": fields["norm_eps"],
        "rotary_dim": fields["rotary_dim"],
        "tie_word_embeddings": False,
        **dict(zip(("embd_pdrop", "attn_pdrop", "resid_pdrop"), fields["dropout"])),
        **{key: options[key] for key in _SHARED_KEYS if key in options},
    }


def official_name(fork_name: str) -> str:
    """Translate a tensor's name to GPT-J's layout, keeping the prefix if it has one.

    Only the names of a block's parameters change.
    """
    for layer, table in GPTJ.tensors.items():
        scope = GPTJ.scopes[layer][len(GPTJ.prefix) :]
        for own, stored in table.items() if "#" in scope else ():
            for fork, official in zip(FINETUNEANON.tensors[layer][own].names, stored.names):
                pattern = f"({re.escape(GPTJ.prefix)})?{re.escape(scope + fork)}"
                if re.fullmatch(pattern.replace(r"\#", r"\d+"), fork_name):
                    return fork_name[: -len(fork)] + official
    return fork_name
