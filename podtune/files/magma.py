"""Recognising MAGMA, which wraps GPT-J and so is easily mistaken for it."""

from pathlib import Path
from typing import Any, Mapping

from podtune.errors import InputError

#: DeepSpeed's name for a model's state, under which MAGMA was released.
FILE = "mp_rank_00_model_states.pt"

_ADVICE = "For the GPT-J that MAGMA was built on, pass --model EleutherAI/gpt-j-6b."


def file_error(model: str) -> InputError:
    return InputError(
        f"{model} is a DeepSpeed checkpoint ({FILE}), such as MAGMA's, whose adapters are not "
        f"implemented. {_ADVICE} Any other needs DeepSpeed to export it for Hugging Face."
    )


def refuse_tensors(path: Path, content: Mapping[Any, Any]) -> None:
    """`content` is by tensor name, or DeepSpeed's dictionary around one that is."""
    inner = content.get("module")
    names = list(map(str, inner if isinstance(inner, dict) else content))
    adapter = next((name for name in names if ".adapter." in name), None)
    if adapter is not None:
        raise InputError(
            f"{path} is a MAGMA checkpoint with adapters, such as {adapter}. They are not "
            f"implemented, and without them it would be another model. {_ADVICE}"
        )
    if any(name.startswith("image_prefix.") for name in names):
        raise InputError(
            f"{path} is a MAGMA checkpoint, whose image encoder is not implemented. {_ADVICE}"
        )
