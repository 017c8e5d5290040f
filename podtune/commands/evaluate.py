"""`podtune evaluate`, up to the point where it needs PyTorch."""

from typing import TYPE_CHECKING, Optional
from podtune import launch
from podtune.distributed.cluster import join, naming_lost_processes
from podtune.data.files import find_files
from podtune.results import Evaluation, as_json, as_text
from podtune.place import is_first_process
from podtune.settings import EvaluateSettings, PathLike, resolve
import math
from typing import Tuple
from modelling import ModelConfig
from podtune.distributed.cluster import Cluster
from podtune.console import printable, stderr, warn
from podtune.data import report
from podtune.data.corpus import Corpus, prepare
from podtune.data.records import DataOptions
from podtune.device import Device, device_of, scratch_root
from podtune.errors import RunError
from podtune.results import Evaluation
from podtune.evaluation import Evaluator
from podtune.fingerprints import of_model
from podtune.model_files.source import ModelSource, open_model
from podtune.planning.choose import Choices, for_scoring
from podtune.preamble import describe_model
from podtune.programs.scoring import ScoringProgram
from podtune.settings import EvaluateSettings


if TYPE_CHECKING:
    from typing_extensions import Unpack

    from podtune.settings.keywords import EvaluateKeywords


def evaluate(
    config: Optional[PathLike] = None, **keywords: "Unpack[EvaluateKeywords]"
) -> Evaluation:
    """Measure a model on data, as `podtune evaluate` does. The keywords are that command's flags.

    `config` is a preset or a YAML file, which the keywords override. Raises `InputError` for
    unusable settings, data or models, and `RunError` if the loss is not finite.
    """
    return _evaluate(resolve(EvaluateSettings, config, **keywords))


def run(settings: EvaluateSettings) -> None:
    evaluation = _evaluate(settings)
    if is_first_process():
        print(as_json(evaluation) if settings.json else as_text(evaluation))


def _evaluate(settings: EvaluateSettings) -> Evaluation:
    if launch.needs_launch(settings):
        return Evaluation(**launch.run("evaluate", settings))
    cluster = join(settings)
    with naming_lost_processes():
        cluster.on_all(lambda: find_files(settings.data))

        from podtune.commands.evaluate import measure  # Seconds, which a slip need not cost.

        return measure(settings, cluster)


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
