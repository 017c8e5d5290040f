"""Phi-3: Llama with fused projections, partial rotation and perhaps a window."""

from dataclasses import replace
from typing import Any, Dict, Mapping

from . import llama
from .family import linear
from .options import OWN_CODE, ROTATION, WINDOW
from .rotation import ORIGINAL, by_halves, read_rope

_DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 32000,
}


def _translate(given: Mapping[str, Any]) -> Dict[str, Any]:
    options, rope = {**_DEFAULTS, **given}, read_rope(given)
    rope[ORIGINAL] = options.get(ORIGINAL, 4096)
    if rope.get("rope_type") in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    fields, window = llama.shared_fields(options, rope, partial_rotation=True), options.get(WINDOW)
    return {
        **fields,
        "windows": () if window is None else (window,) * fields["layers"],
        # Transformers does not apply embd_pdrop.
        "dropout": [*fields["dropout"], options.get("resid_pdrop", 0.0)],
    }


PHI3 = replace(
    llama.LLAMA,
    name="Phi-3",
    architecture="Phi3ForCausalLM",
    translate=_translate,
    tensors={
        **llama.LLAMA.tensors,
        "blocks.#.attention": {
            "qkv.weight": linear("qkv_proj", order=by_halves, parts="qkv"),
            "output.weight": linear("o_proj"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": linear("gate_up_proj"),
            "output.weight": linear("down_proj"),
        },
    },
    # The published models name code of their own, which Transformers has since taken in.
    follows=(ROTATION, WINDOW, OWN_CODE),
)
