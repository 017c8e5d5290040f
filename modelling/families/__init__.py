"""The supported model families. Each translates its config and its tensor names to ours."""

from typing import Any, Mapping

from .bart import BART, MARIAN, PEGASUS
from .codegen import CODEGEN
from .family import Family
from .finetuneanon import FINETUNEANON, is_finetuneanon
from .gpt2 import GPT2
from .gpt_neo import GPT_NEO
from .gpt_neox import GPT_NEOX
from .gptj import GPTJ

__all__ = ["FINETUNEANON", "Family", "family_of"]

_BY_MODEL_TYPE = {
    "gptj": GPTJ,
    "gpt_neo": GPT_NEO,
    "gpt_neox": GPT_NEOX,
    "gpt2": GPT2,
    "codegen": CODEGEN,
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
