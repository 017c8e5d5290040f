"""The settings of `evaluate`."""

from dataclasses import dataclass
from typing import Optional, Tuple

from podtune.errors import InputError
from podtune.settings.kinds import (
    BOOLEAN,
    COUNT,
    NAMES,
    PATH,
    SIZE,
)

from . import flags
from .data import DataSettings
from .model import Caching, ModelSettings, Quantizing


@dataclass(frozen=True)
class EvaluateSettings(ModelSettings, DataSettings, Caching, Quantizing):
    """The settings of `podtune evaluate`."""

    batch_size: int = flags.memory(4, SIZE, "Rows scored together, and at least one for each --dp.")
    micro_batch_size: Optional[int] = flags.memory(
        None, SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    tasks: Tuple[str, ...] = flags.tasks(
        (), NAMES, "Tasks of lm-evaluation-harness, in place of --data."
    )
    include_path: Optional[str] = flags.tasks(None, PATH, "A folder with task files of your own.")
    num_fewshot: Optional[int] = flags.tasks(
        None, COUNT, "Solved examples before each question. Default: the task's."
    )
    limit: Optional[int] = flags.tasks(None, SIZE, "Take only this many questions of each task.")
    json: bool = flags.result(False, BOOLEAN, "Print the result as JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tasks:
            return
        for name in ("include_path", "num_fewshot", "limit"):
            if getattr(self, name) is not None:
                raise InputError(f"--{name} does nothing without --tasks.")
        self._require_data()
