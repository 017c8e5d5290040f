"""Score answers against their references, with sacrebleu and rouge-score at their defaults."""

import re
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from statistics import mean
from typing import Callable, Dict, Iterator, NamedTuple, Optional, Sequence

from podtune.console import stderr
from podtune.errors import missing_extra

References = Sequence[Sequence[str]]  # One or more for each answer.

_ROUGES = ("rouge1", "rouge2", "rougeL")
# Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_NOTABLE_SHARE = 0.01


def _sacrebleu(name: str, answers: Sequence[str], references: References) -> Dict[str, float]:
    from sacrebleu.metrics import BLEU, CHRF

    metric = BLEU(force=True) if name == "bleu" else CHRF()  # `force` only silences some advice.
    # It takes every first reference, then every second. A gap must be None, since an empty text
    # would count as a very short reference, and lift the penalty on short answers.
    score = metric.corpus_score(answers, list(zip_longest(*references)))
    stderr.print(f"{score.name:<7}{metric.get_signature()}")
    return {name: float(score.score)}


def _rouge(answers: Sequence[str], references: References) -> Dict[str, float]:
    from rouge_score import rouge_scorer, tokenizers  # type: ignore[import-untyped]

    # Left to choose this tokenizer itself, it logs that, and so configures the caller's logging.
    scorer = rouge_scorer.RougeScorer(_ROUGES, tokenizer=tokenizers.DefaultTokenizer())
    best = [scorer.score_multi(some, answer) for answer, some in zip(answers, references)]
    return {name: float(mean(each[name].fmeasure for each in best)) for name in _ROUGES}


def _exact(answers: Sequence[str], references: References) -> Dict[str, float]:
    matches = sum(answer in some for answer, some in zip(answers, references))
    return {"exact": matches / len(answers)}


class _Metric(NamedTuple):
    score: Callable[[Sequence[str], References], Dict[str, float]]
    library: Optional[str] = None


_METRICS = {
    "bleu": _Metric(partial(_sacrebleu, "bleu"), "sacrebleu"),
    "chrf": _Metric(partial(_sacrebleu, "chrf"), "sacrebleu"),
    "rouge": _Metric(_rouge, "rouge_score"),
    "exact": _Metric(_exact),
}


def require_libraries(names: Sequence[str]) -> None:
    for name in names:
        library = _METRICS[name].library
        if library and not find_spec(library):
            raise missing_extra(f"The metric {name}", "metrics")


def score(names: Sequence[str], answers: Sequence[str], references: References) -> Dict[str, float]:
    scores: Dict[str, float] = {}
    for name in names:
        scores.update(_METRICS[name].score(answers, references))
    return scores


def concerns(names: Sequence[str], references: References) -> Iterator[str]:
    """Yield a warning for each metric that cannot see the words of the references' language."""
    letters = "".join(filter(str.isalpha, "".join(some[0] for some in references)))
    notable = _NOTABLE_SHARE * len(letters)
    foreign = sum(not letter.isascii() for letter in letters)
    if "rouge" in names and foreign > notable:
        yield (
            f"ROUGE drops every letter but a to z, which is {foreign / len(letters):.0%} of those "
            "in the references. The metric chrf suits any script."
        )
    if "bleu" in names and len(_UNSPACED.findall(letters)) > notable:
        yield (
            "BLEU finds words by spaces, which the script of these references does not use. "
            "The metric chrf suits any script."
        )
