"""GPT-J as finetuneanon's fork of Transformers keeps it: under GPT-Neo's names, with two flags."""

from dataclasses import replace
from typing import Any, Dict, Mapping

from .gpt_neo import GPT_NEO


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
