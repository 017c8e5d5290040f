"""What an evaluation found."""

import json
import math
from dataclasses import asdict, dataclass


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
