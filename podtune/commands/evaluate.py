"""`podtune evaluate`: a model's loss, perplexity and exact matches on data, or tasks' scores."""

import json
import math
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Dict, List, Mapping

from podtune.console import printable, stderr, warn
from podtune.data.files import find_files
from podtune.data.splits import TESTING
from podtune.distributed.cluster import join
from podtune.errors import InputError, missing_extra
from podtune.results import Evaluation, TaskScores, not_finite
from podtune.settings import EvaluateSettings

_PROGRESS_LINES = 5


def run(settings: EvaluateSettings) -> Dict[str, Any]:
    """Return `TaskScores` or the fields of an `Evaluation`, the same on every process."""
    return _run_tasks(settings) if settings.tasks else _measure_data(settings)


def show(result: Dict[str, Any], settings: EvaluateSettings) -> None:
    if settings.json:
        print(json.dumps(_finite(result)))
    else:
        print(_table(result) if settings.tasks else _summary(Evaluation(**result)))


def _run_tasks(settings: EvaluateSettings) -> TaskScores:
    cluster = join(settings.layout)
    cluster.on_all(lambda: _check_for_tasks(settings))

    from podtune.harness.model import HarnessModel
    from podtune.harness.tasks import load_tasks, running_lm_eval, score_tasks
    from podtune.job import Job

    job = Job.open(settings)
    model = HarnessModel(job, settings)
    with running_lm_eval():
        tasks = cluster.on_all(
            lambda: load_tasks(settings.tasks, settings.include_path, settings.num_fewshot)
        )
        job.announce(job.describe())
        return score_tasks(model, tasks, settings.limit)


def _check_for_tasks(settings: EvaluateSettings) -> None:
    if not find_spec("lm_eval"):
        raise missing_extra("--tasks", "harness")
    if settings.include_path is not None and not Path(settings.include_path).is_dir():
        raise InputError(f"--include_path {settings.include_path} is not a folder.")
    if settings.data is not None:  # No error, since it may come from --config.
        warn("--data is not read, because --tasks is given.")


def _measure_data(settings: EvaluateSettings) -> Dict[str, Any]:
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
        raise not_finite(settings.model, job.device.precision)
    return asdict(evaluation)


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a perplexity that overflows becomes null."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summary(evaluation: Evaluation) -> str:
    matches = round(evaluation.exact_match * evaluation.examples)
    perplexity = format(evaluation.perplexity, ",.2f" if evaluation.perplexity < 1e9 else ".3g")
    return (
        f"Examples     {evaluation.examples:,}\n"
        f"Tokens       {evaluation.tokens:,}\n"
        f"Loss         {evaluation.loss:.4f}\n"
        f"Perplexity   {perplexity}\n"
        f"Exact match  {evaluation.exact_match:.2%} ({matches:,} of {evaluation.examples:,})"
    )


def _table(scores: TaskScores) -> str:
    rows: List[List[str]] = [["Task", "Examples", "Shots", "Metric", "Value", "Std. error"]]
    for task, row in scores.items():
        shots = row["num_fewshot"]
        heading = [printable(task), f"{row['examples']:,}", "" if shots is None else str(shots)]
        for key, value in row.items():
            metric, comma, rest = key.partition(",")
            if key not in ("examples", "num_fewshot") and not metric.endswith("_stderr"):
                error = row.get(f"{metric}_stderr{comma}{rest}")
                rows.append(
                    [*heading, key, _figure(value), "" if error is None else _figure(error)]
                )
                heading = [""] * len(heading)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>><>>", widths)
        ).rstrip()
        for row in rows
    )


def _figure(value: float) -> str:
    return format(value, ".4f" if abs(value) < 1e6 else ".3g")
