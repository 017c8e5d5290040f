"""What `podtune.finetune` and `podtune.evaluate` return."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Dict, Mapping, Optional

from podtune.errors import RunError
from podtune.settings import FinetuneSettings

#: For each task or group of lm-eval: `examples`, `num_fewshot`, and its scores by name.
TaskScores = Dict[str, Dict[str, Any]]


@dataclass(frozen=True)
class Run:
    """What `finetune` did, together with any earlier part of the run that it resumed."""

    settings: FinetuneSettings  # With the device, the precision and the sizes filled in.
    steps: int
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

    def _as_json(self) -> Dict[str, Any]:
        paths = {"model": self.model, "adapter": self.adapter}
        return {**asdict(self), **{name: path and str(path) for name, path in paths.items()}}

    @classmethod
    def _from_json(cls, fields: Mapping[str, Any]) -> "Run":
        paths = {name: fields[name] and Path(fields[name]) for name in ("model", "adapter")}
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


def not_finite(model: str, precision: str) -> RunError:
    cure = "Its weights are damaged" if precision == "float32" else "Try --precision float32"
    return RunError(f"The loss of {model} is not finite. {cure}.")
