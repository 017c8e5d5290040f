"""What a run gives back to its caller."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Optional
from podtune.settings import FinetuneSettings
import json
import math
from dataclasses import asdict, dataclass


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


def run_from_json(fields: Mapping[str, Any]) -> Run:
    paths = {name: fields[name] and Path(fields[name]) for name in ("model", "adapter")}
    return Run(**{**fields, **paths, "settings": FinetuneSettings(**fields["settings"])})


@dataclass(frozen=True)
class Evaluation:
    """The fields of `podtune evaluate --json`."""

    examples: int  # Records. A text that spans several rows counts once.
    tokens: int  # Those that are supervised.
    loss: float  # The mean over those tokens, in nats.
    perplexity: float
    exact_match: float  # The share of examples whose every such token is the model's first choice.


def as_json(evaluation: Evaluation) -> str:
    """JSON has no infinity, so a perplexity that overflows becomes null."""
    values = asdict(evaluation).items()
    return json.dumps({name: value if math.isfinite(value) else None for name, value in values})


def as_text(evaluation: Evaluation) -> str:
    matches = round(evaluation.exact_match * evaluation.examples)
    perplexity = format(evaluation.perplexity, ",.2f" if evaluation.perplexity < 1e9 else ".3g")
    return (
        f"Examples     {evaluation.examples:,}\n"
        f"Tokens       {evaluation.tokens:,}\n"
        f"Loss         {evaluation.loss:.4f}\n"
        f"Perplexity   {perplexity}\n"
        f"Exact match  {evaluation.exact_match:.2%} ({matches:,} of {evaluation.examples:,})"
    )
