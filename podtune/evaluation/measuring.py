"""Loading a model to score it, with every check that can come before its weights."""

import math
from typing import Tuple

from modelling import ModelConfig
from podtune.cluster import Cluster
from podtune.console import printable, stderr, warn
from podtune.data import report
from podtune.data.corpus import Corpus, prepare
from podtune.data.records import DataOptions
from podtune.device import Device, device_of, scratch_root
from podtune.errors import RunError
from podtune.evaluation.result import Evaluation
from podtune.evaluation.scoring import Evaluator
from podtune.fingerprints import of_model
from podtune.model_files.source import ModelSource, open_model
from podtune.planning.choices import Choices, for_scoring
from podtune.preamble import describe_model
from podtune.programs.scoring import ScoringProgram
from podtune.settings import EvaluateSettings

_LAYOUT = ("tp", "dp", "offload", "quantize", "batch_size", "micro_batch_size", "sequence_length")
_PLAIN_LINES = 5


def measure(settings: EvaluateSettings, cluster: Cluster) -> Evaluation:
    """Every process of a job calls this, and all get the same result."""
    cluster.require_same({f"--{name}": getattr(settings, name) for name in _LAYOUT})
    device, source, config, corpus = cluster.on_all(lambda: _open(settings))
    if cluster.count > 1:
        found = {"--device": device.name, "--precision": device.precision, "--data": corpus.digest}
        cluster.require_same({**found, **of_model(source)})
    length, local = corpus.sequence_length, cluster.local_count
    choices = Choices(
        *cluster.on_first(lambda: for_scoring(settings, config, device, length, local))
    )
    placed = cluster.on_all(lambda: device.with_offload(choices.offload, settings.scratch_dir))
    stderr.print(report.show_examples(corpus, source.tokenizer, long=False))
    stderr.print(describe_model(settings, config, placed))
    for line in (report.describe(corpus, long=False), *choices.notes):
        stderr.print(printable(line))
    for concern in (*choices.warnings, *report.concerns(corpus, config.max_positions)):
        warn(concern)

    weights = cluster.on_all(lambda: source.weights(config))
    if cluster.count > 1:
        sample = cluster.on_all(weights.fingerprint)
        cluster.require_same({"the model's weights": sample})
    sizes = {"micro_batch_size": choices.micro_batch_size, "sequence_length": length}
    with ScoringProgram(config, placed, **sizes) as program:
        cluster.on_all(lambda: weights.load_into(program))
        evaluator = Evaluator(corpus, max(settings.batch_size, settings.dp))
        evaluation = evaluator.score_with_progress(program, _PLAIN_LINES)
    if not math.isfinite(evaluation.loss):
        cure = (
            "Its weights are damaged"
            if placed.precision == "float32"
            else "Try --precision float32"
        )
        raise RunError(f"The loss of {settings.model} is not finite. {cure}.")
    return evaluation


def _open(settings: EvaluateSettings) -> Tuple[Device, ModelSource, ModelConfig, Corpus]:
    device = device_of(settings)
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    config = device.model_config(
        source.hf_config, settings.tp, dropout=0.0, dp=settings.dp, quantize=settings.quantize
    )
    length = settings.row_length(config.max_positions)
    options, scratch = DataOptions.from_flags(vars(settings)), scratch_root(settings.scratch_dir)
    corpus = prepare(
        settings.data, options, source.token_spec(config), length, scratch, source.formats
    )
    return device, source, config, corpus
