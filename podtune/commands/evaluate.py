"""`podtune evaluate`: a model's loss on data and the scores of its answers, or tasks' scores."""

import json
import math
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, List, Mapping

from podtune.console import counted, printable, stderr, warn
from podtune.data.files import DataFile, find_files
from podtune.data.records import DataOptions
from podtune.data.sampling import Sample
from podtune.data.splits import TESTING
from podtune.distributed.cluster import join
from podtune.errors import InputError, missing_extra
from podtune.judging import metrics
from podtune.judging.exam import Exam, read_exam
from podtune.judging.predictions import PredictionsFile
from podtune.results import Evaluation, TaskScores, not_finite
from podtune.settings import EvaluateSettings

if TYPE_CHECKING:
    from podtune.data.corpus import Corpus
    from podtune.job import Job

_PROGRESS_LINES = 5
#: How each score of the answers is printed.
_SCORES = {
    "bleu": "BLEU         {:.2f}",
    "chrf": "chrF         {:.2f}",
    "rouge1": "ROUGE-1      {:.4f}",
    "rouge2": "ROUGE-2      {:.4f}",
    "rougeL": "ROUGE-L      {:.4f}",
    "exact": "Exact answer {:.2%}",
}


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
    cluster = join(settings.layout)
    files = cluster.on_all(lambda: find_files(settings.data, splits=TESTING))
    cluster.on_first(lambda: _check_for_answers(settings, files))

    # Late, so that those mistakes are reported without waiting for PyTorch.
    from podtune.generation.request import Options
    from podtune.job import Job
    from podtune.judging.answers import Answerer

    job = Job.open(settings)
    corpus = job.read_data(settings.data, job.source.formats, splits=TESTING)
    if not settings.generates:
        return asdict(_measure_loss(job, corpus, settings))

    exam = cluster.on_all(lambda: _read_exam(job, settings))
    answerer = Answerer(job, exam, Options.of(settings))
    for concern in metrics.concerns(settings.metrics, exam.references):
        warn(concern)
    evaluation = _measure_loss(job, corpus, settings)
    prompts, rows = counted(len(exam.prompts), "prompt"), counted(len(exam.entries), "reference")
    stderr.print(f"Answering {prompts}, with {rows}.")
    answers = answerer.answer()
    scores = cluster.on_first(lambda: _judge(exam, answers, settings))
    return asdict(replace(evaluation, metrics=scores))


def _check_for_answers(settings: EvaluateSettings, files: List[DataFile]) -> None:
    metrics.require_libraries(settings.metrics)
    if settings.predictions:
        PredictionsFile(settings.predictions).check(settings.data, files)


def _read_exam(job: "Job", settings: EvaluateSettings) -> Exam:
    options, sample = DataOptions.from_flags(vars(settings)), Sample.from_flags(vars(settings))
    formats, rule, keeps_rows = (
        job.source.formats,
        job.source.token_rule,
        bool(settings.predictions),
    )
    return read_exam(settings.data, options, formats, rule, sample, keeps_rows=keeps_rows)


def _measure_loss(opened: "Job", corpus: "Corpus", settings: EvaluateSettings) -> Evaluation:
    from podtune.data import report
    from podtune.evaluation import Evaluator
    from podtune.programs.scoring import ScoringProgram

    job = opened.fit("evaluate", sequence_length=corpus.sequence_length)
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
    return evaluation


def _judge(exam: Exam, answers: List[str], settings: EvaluateSettings) -> Dict[str, float]:
    if settings.predictions:
        PredictionsFile(settings.predictions).write(exam, answers)
        stderr.print(
            printable(f"Wrote {counted(len(exam.entries), 'row')} to {settings.predictions}.")
        )
    return metrics.score(settings.metrics, answers, exam.references)


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a perplexity that overflows becomes null."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summary(evaluation: Evaluation) -> str:
    matches = round(evaluation.exact_match * evaluation.examples)
    perplexity = format(evaluation.perplexity, ",.2f" if evaluation.perplexity < 1e9 else ".3g")
    loss = (
        f"Examples     {evaluation.examples:,}\n"
        f"Tokens       {evaluation.tokens:,}\n"
        f"Loss         {evaluation.loss:.4f}\n"
        f"Perplexity   {perplexity}\n"
        f"Exact match  {evaluation.exact_match:.2%} ({matches:,} of {evaluation.examples:,})"
    )
    return "\n".join([loss, *(_SCORES[name].format(x) for name, x in evaluation.metrics.items())])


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
