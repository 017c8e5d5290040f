"""What `podtune.finetune`, `podtune.evaluate` and `podtune.compare` return."""

import base64
import html
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional

from podtune.errors import RunError
from podtune.settings import FinetuneSettings

#: For each task or group of lm-eval: `examples`, `num_fewshot`, and its scores by name.
TaskScores = Dict[str, Dict[str, Any]]
#: Gets a step's line of `metrics.jsonl`, and returns True to end the run there.
Callback = Callable[[Dict[str, Any]], object]

_PATHS = ("model", "adapter", "best")


@dataclass(frozen=True)
class Run:
    """What `finetune` did, together with any earlier part of the run that it resumed."""

    settings: FinetuneSettings  # With the device, the precision and the sizes filled in.
    steps: int  # Those taken, or in a dry run those planned.
    prompt: str  # One from the data, with which to try the model.
    model: Optional[Path] = None  # None in a dry run, and in all but a job's first process.
    loss: Optional[float] = None  # Of the last step that was not skipped.
    skipped_steps: int = 0
    adapter: Optional[Path] = None  # Like `model`, and only with LoRA.
    initial_eval_loss: Optional[float] = None  # With validation: before the first step,
    initial_eval_exact_match: Optional[float] = None
    eval_loss: Optional[float] = None  # and after the last.
    eval_exact_match: Optional[float] = None
    is_chat: bool = False  # The data is chats, and `prompt` is a user's turn.
    best: Optional[Path] = None  # Like `model`, if it holds `best_step`.
    best_step: Optional[int] = None  # With validation: the one with the lowest loss,
    best_eval_loss: Optional[float] = None  # and that loss.
    stopped_by: Optional[str] = None  # "patience" or "callback", if one ended the run early.
    #: The last line of `metrics.jsonl`, with the `initial_` fields of the first.
    metrics: Dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def _as_json(self) -> Dict[str, Any]:
        paths = {name: getattr(self, name) for name in _PATHS}
        return {**asdict(self), **{name: path and str(path) for name, path in paths.items()}}

    @classmethod
    def _from_json(cls, fields: Mapping[str, Any]) -> "Run":
        paths = {name: fields[name] and Path(fields[name]) for name in _PATHS}
        return cls(**{**fields, **paths, "settings": FinetuneSettings(**fields["settings"])})


@dataclass(frozen=True)
class Evaluation:
    """The fields of `podtune evaluate --json`."""

    examples: int  # Records. A text that spans several rows counts once.
    tokens: int  # Those that are supervised.
    loss: float  # The mean over those tokens, in nats.
    perplexity: float
    exact_match: float  # The share of examples whose every such token is the model's first choice.
    metrics: Dict[str, float] = field(default_factory=dict)  # Those that `--metrics` names.


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as the table, and a notebook shows the plot too."""

    runs: List[Dict[str, Any]]  # As in `podtune compare --json`.
    winner: Optional[str]  # The run with the lowest validation loss, if the losses compare.
    plot: Optional[Path]  # None if it could not be written.
    table: str

    def __repr__(self) -> str:
        return self.table

    def _repr_html_(self) -> str:
        shown = f"<pre>{html.escape(self.table)}</pre>"
        if self.plot and self.plot.is_file():
            content = base64.b64encode(self.plot.read_bytes()).decode()
            shown += f'<img alt="The losses of the runs" src="data:image/png;base64,{content}">'
        return shown


def means_stop(answer: object) -> bool:
    """Only True does, so that a callback such as `file.write` may return what it likes."""
    is_boolean = isinstance(answer, bool) or str(getattr(answer, "dtype", "")).endswith("bool")
    return is_boolean and bool(answer)


def not_finite(model: str, precision: str) -> RunError:
    cure = "Its weights are damaged" if precision == "float32" else "Try --precision float32"
    return RunError(f"The loss of {model} is not finite. {cure}.")
