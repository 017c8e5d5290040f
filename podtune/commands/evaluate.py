"""`podtune evaluate`: a model's loss, perplexity and exact matches on a data set."""

import json
import math
from dataclasses import asdict
from typing import Any, Dict

from podtune.console import stderr, warn
from podtune.data.files import find_files
from podtune.data.splits import TESTING
from podtune.distributed.cluster import join
from podtune.errors import RunError
from podtune.results import Evaluation
from podtune.settings import EvaluateSettings

_PROGRESS_LINES = 5


def run(settings: EvaluateSettings) -> Dict[str, Any]:
    """Return the fields of an `Evaluation`, the same on every process."""
    join(settings.layout).on_all(lambda: find_files(settings.data, splits=TESTING))

    # Late, so that a mistyped path is reported without waiting for PyTorch.
    from podtune.data import report
    from podtune.evaluation import Evaluator
    from podtune.job import Job
    from podtune.programs.scoring import ScoringProgram

    job = Job.open(settings)
    corpus = job.read_data(settings.data, job.source.formats, splits=TESTING)
    job = job.fit("evaluate", sequence_length=corpus.sequence_length)
    stderr.print(report.show_examples(corpus, job.source.tokenizer, long=False))
    job.announce(job.describe(), report.describe(corpus, long=False))
    for concern in report.concerns(corpus, job.config.max_positions):
        warn(concern)

    sizes = {
        "micro_batch_size": job.choices.micro_batch_size,
        "sequence_length": corpus.sequence_length,
    }
    with job.load(lambda: ScoringProgram(job.config, job.device, **sizes)) as program:
        evaluator = Evaluator(corpus, max(settings.batch_size, settings.dp))
        evaluation = evaluator.score_with_progress(program, _PROGRESS_LINES)
    if not math.isfinite(evaluation.loss):
        is_exact = job.device.precision == "float32"
        cure = "Its weights are damaged" if is_exact else "Try --precision float32"
        raise RunError(f"The loss of {settings.model} is not finite. {cure}.")
    return asdict(evaluation)


def show(result: Dict[str, Any], settings: EvaluateSettings) -> None:
    if settings.json:  # JSON has no infinity, so a perplexity that overflows becomes null.
        print(json.dumps({name: x if math.isfinite(x) else None for name, x in result.items()}))
        return
    evaluation = Evaluation(**result)
    matches = round(evaluation.exact_match * evaluation.examples)
    perplexity = format(evaluation.perplexity, ",.2f" if evaluation.perplexity < 1e9 else ".3g")
    print(
        f"Examples     {evaluation.examples:,}\n"
        f"Tokens       {evaluation.tokens:,}\n"
        f"Loss         {evaluation.loss:.4f}\n"
        f"Perplexity   {perplexity}\n"
        f"Exact match  {evaluation.exact_match:.2%} ({matches:,} of {evaluation.examples:,})"
    )
