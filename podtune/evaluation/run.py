"""`podtune evaluate`, up to the point where it needs PyTorch."""

from typing import TYPE_CHECKING, Optional

from podtune import launch
from podtune.cluster import join, naming_lost_processes
from podtune.data.files import find_files
from podtune.evaluation.result import Evaluation, as_json, as_text
from podtune.place import is_first_process
from podtune.settings import EvaluateSettings, PathLike, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from podtune.keywords import EvaluateKeywords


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

        from podtune.evaluation.measuring import measure  # Seconds, which a slip need not cost.

        return measure(settings, cluster)
