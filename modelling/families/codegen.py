"""CodeGen: GPT-J with its query, value and key fused in four blocks."""

from typing import Any, Dict, Mapping

import torch

from ..heads import Heads
from .family import Family, linear
from .gptj import GPTJ
from .options import unimplemented

_BLOCKS = 4  # the shards that it was trained on, however it is split now


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    # CodeGen2 has the same shapes and no option for its blocks. Only this option identifies it.
    if options.get("head_dim"):
        raise unimplemented("head_dim", "CodeGen2, whose fused projection may have eight blocks")
    fields = GPTJ.translate(options)
    if fields["hidden_size"] % _BLOCKS:
        raise ValueError(f"n_embd must be a multiple of {_BLOCKS}, not {fields['hidden_size']}.")
    return fields


def _order(heads: Heads, parts: str) -> torch.Tensor:
    query, value, key = torch.arange(heads.width(parts)).view(_BLOCKS, 3, -1).unbind(1)
    return torch.stack([query, key, value]).flatten()


CODEGEN = Family(
    name="CodeGen",
    architecture="CodeGenForCausalLM",
    translate=_translate,
    scopes=GPTJ.scopes,
    tensors={
        **GPTJ.tensors,
        "blocks.#.attention": {
            "qkv.weight": linear("qkv_proj", order=_order, parts="qkv"),
            "output.weight": linear("out_proj"),
        },
    },
    stale=(*GPTJ.stale, "attn.causal_mask"),
)
