"""The settings of `verify` and `convert`."""

from dataclasses import dataclass
from typing import Optional

from podtune.settings.kinds import (
    BOOLEAN,
    LENGTH,
    PATH,
    one_of,
)

from . import flags
from .base import PRECISIONS, require
from .model import ModelSettings, Quantizing, Templated


@dataclass(frozen=True)
class VerifySettings(ModelSettings):
    """The settings of `podtune verify`."""

    sequence_length: Optional[int] = flags.check(None, LENGTH, "Tokens to compare on.")
    json: bool = flags.check(False, BOOLEAN, "Print the differences as JSON.")


@dataclass(frozen=True)
class ConvertSettings(ModelSettings, Quantizing, Templated):
    """The settings of `podtune convert`. It runs no model, so it ignores the device's."""

    output: str = flags.result(None, PATH, "A new or empty folder for the model, or NAME.gguf.")
    save_precision: Optional[str] = flags.result(
        None, one_of(*PRECISIONS), "Precision of the new model. Default: the source's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output, "--output", "a new folder for the model")
