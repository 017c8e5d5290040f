"""The settings of `verify`, `convert` and `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple, Union

from podtune.errors import InputError
from podtune.settings.kinds import (
    BOOLEAN,
    LENGTH,
    PATH,
    SIZE,
    SOURCE,
    one_of,
)

from . import flags
from .base import PRECISIONS, Settings, require
from .data import Reading
from .model import ModelSettings, Quantizing


@dataclass(frozen=True)
class VerifySettings(ModelSettings):
    """The settings of `podtune verify`."""

    sequence_length: Optional[int] = flags.check(None, LENGTH, "Tokens to compare on.")
    json: bool = flags.check(False, BOOLEAN, "Print the differences as JSON.")


@dataclass(frozen=True)
class ConvertSettings(ModelSettings, Quantizing, Reading):
    """The settings of `podtune convert`. It needs only a CPU, so it ignores the device's."""

    output: str = flags.result(None, PATH, "A new or empty folder for the model, or NAME.gguf.")
    save_precision: Optional[str] = flags.result(
        None, one_of(*PRECISIONS), "Precision of the new model. Default: the source's."
    )
    calibration_data: Union[str, Tuple[str, ...], None] = flags.data(
        None, SOURCE, "Typical text, as for --data, by which int4 makes up for its errors."
    )
    calibration_tokens: int = flags.data(32768, SIZE, "How much of that text to use.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output, "--output", "a new folder for the model")
        if self.calibration_data is not None and (self.quantize != "int4" or self._is_gguf):
            raise InputError(
                "--calibration_data needs --quantize int4, and a folder as --output. "
                "int8 is accurate without it, and GGUF cannot hold the result."
            )

    @property
    def _is_gguf(self) -> bool:
        return Path(self.output).suffix.lower() == ".gguf"


@dataclass(frozen=True)
class CompareSettings(Settings):
    """The settings of `podtune compare`."""

    runs: Tuple[str, ...] = flags.run(
        (), PATH._replace(many=True), "A run's folder. Folders may also follow with no flag."
    )
    plot: str = flags.result("comparison.png", PATH, "The PNG file for the runs' curves.")
    json: bool = flags.result(False, BOOLEAN, "Print the result as JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.runs:
            raise InputError(
                "Give the folders of some runs, as in `podtune compare runs/a runs/b`."
            )
        if not self.plot.lower().endswith(".png"):
            raise InputError(f"--plot {self.plot} must end in .png.")
