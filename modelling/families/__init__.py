"""The supported model families. Each translates its config and its tensor names to ours."""

from typing import Any, Mapping

from .bart import BART, MARIAN, PEGASUS
from .codegen import CODEGEN
from .family import Family
from .finetuneanon import FINETUNEANON, is_finetuneanon
from .gemma3 import GEMMA3
from .gpt2 import GPT2
from .gpt_neo import GPT_NEO
from .gpt_neox import GPT_NEOX
from .gptj import GPTJ
from .llama import LLAMA
from .mistral import MISTRAL
from .phi3 import PHI3
from .qwen import QWEN2, QWEN3
from .t5 import T5

__all__ = ["FINETUNEANON", "Family", "family_of"]

_BY_MODEL_TYPE = {
    "gptj": GPTJ,
    "gpt_neo": GPT_NEO,
    "gpt_neox": GPT_NEOX,
    "gpt2": GPT2,
    "codegen": CODEGEN,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "phi3": PHI3,
    "gemma3_text": GEMMA3,
    "t5": T5,
    "bart": BART,
    "marian": MARIAN,
    "pegasus": PEGASUS,
}


def family_of(options: Mapping[str, Any]) -> Family:
    if is_finetuneanon(options):
        return FINETUNEANON
    model_type = options.get("model_type")
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        known = ", ".join(f"{kind} ({family.name})" for kind, family in _BY_MODEL_TYPE.items())
        raise ValueError(f"The model_type {model_type!r} is not supported. These are: {known}.")
    return _BY_MODEL_TYPE[model_type]
