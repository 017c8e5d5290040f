"""What all settings have in common: their checks, and how they relate to each other."""

from dataclasses import dataclass, fields

from podtune.errors import InputError
from podtune.settings.kinds import (
    convert,
)

PRECISIONS = ("float32", "bfloat16", "float16")
#: Pairs of which only one may be given.
EXCLUSIVE = [("steps", "epochs"), ("prompt", "prompts"), ("eval_data", "eval_fraction")]
EXCLUSIVE += [("draft", "draft_model"), ("data", "tasks")]
#: Settings that name a model. Its content is compared, between processes and on resume.
MODEL_NAMES = ("model", "revision", "tokenizer", "base_model", "chat_template")
#: Settings that may differ between the hosts of a job, and between the starts of a run.
LOCAL = (
    *("data", "eval_data", "word_vectors", "encoding", "output", "scratch_dir"),
    *("instances", "resume", "overwrite", "tensorboard", "predictions"),
)
LORA_OPTIONS = ("lora_alpha", "lora_targets", "lora_dropout")


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default:
                object.__setattr__(self, setting.name, convert(setting, value))
        for pair in EXCLUSIVE:
            if all(getattr(self, name, None) not in (None, ()) for name in pair):
                raise InputError("Give either --{} or --{}, not both.".format(*pair))


def require(value: object, flag: str, what: str) -> None:
    if value is None:
        raise InputError(f"{flag} is missing. Give {what}.")
