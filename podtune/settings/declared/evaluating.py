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
from .generating import Constraining, DecodingSettings
from .model import Caching, ModelSettings, Quantizing

METRICS = ("bleu", "chrf", "rouge", "exact")


@dataclass(frozen=True)
class EvaluateSettings(
    ModelSettings, DataSettings, DecodingSettings, Constraining, Caching, Quantizing
):
    """The settings of `podtune evaluate`."""

    metrics: Tuple[str, ...] = flags.answers(
        (), NAMES, f"Generate an answer to each prompt, and score them: {', '.join(METRICS)}."
    )
    predictions: Optional[str] = flags.answers(
        None, PATH, "Generate the answers, and write them to this .csv, .tsv or .jsonl file."
    )
    batch_size: int = flags.memory(
        4, SIZE, "Rows scored or answered together, and at least one for each --dp."
    )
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
        metrics = tuple(dict.fromkeys(name.lower() for name in self.metrics))
        object.__setattr__(self, "metrics", metrics)
        for name in (name for name in metrics if name not in METRICS):
            raise InputError(f"There is no metric {name}. Give any of {', '.join(METRICS)}.")
        if self.tasks and self.generates:
            raise InputError(
                "--metrics and --predictions are for --data, since tasks bring their own."
            )
        if self.tasks:
            return
        for name in ("include_path", "num_fewshot", "limit"):
            if getattr(self, name) is not None:
                advice = " For part of --data, give --max_examples." * (name == "limit")
                raise InputError(f"--{name} does nothing without --tasks.{advice}")
        self._require_data()

    @property
    def generates(self) -> bool:
        return bool(self.metrics or self.predictions)
