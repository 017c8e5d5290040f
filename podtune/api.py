"""The commands as Python functions. Their keywords are the commands' flags."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Mapping, Optional, Union

from podtune.commands import COMMANDS
from podtune.commands.calling import hushed
from podtune.commands.from_python import python_function
from podtune.commands.load import load_from_python
from podtune.errors import InputError, RunError
from podtune.results import Callback, Comparison, Evaluation, Run
from podtune.settings import CompareSettings, EvaluateSettings, FinetuneSettings, PathLike, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from podtune.commands.generate import Model
    from podtune.settings.keywords import (
        ConvertKeywords,
        EvaluateKeywords,
        FinetuneKeywords,
        LoadKeywords,
        PlanKeywords,
        VerifyKeywords,
    )


@python_function
def finetune(
    config: Optional[PathLike] = None,
    *,
    callback: Optional[Callback] = None,
    **keywords: "Unpack[FinetuneKeywords]",
) -> Run:
    """Fine-tune a model, as `podtune finetune` does. The keywords are that command's flags.

    `config` is a preset or a YAML file, which the keywords override. Raises `InputError` for
    unusable settings, data or models, and `RunError` if training fails. SIGINT, SIGTERM or SIGHUP
    saves a checkpoint, and then raises a kind of `KeyboardInterrupt`.

    `callback` gets a dictionary of each step's metrics. If it returns True, the run finishes at
    that step. If it raises, a checkpoint is saved before the exception goes on.
    """
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of a step's metrics, not {callback!r}.")
    settings = resolve(FinetuneSettings, config, **keywords)
    return Run._from_json(COMMANDS["finetune"].execute(settings, callback))


@python_function
def evaluate(
    config: Optional[PathLike] = None,
    *,
    quiet: bool = False,
    **keywords: "Unpack[EvaluateKeywords]",
) -> Union[Evaluation, Any]:
    """Measure a model on data, as `podtune evaluate` does. The keywords are that command's flags.

    With `tasks` it returns, in place of an `Evaluation`, a dictionary of each task's scores.
    `config` is a preset or a YAML file, which the keywords override. Raises `InputError` for
    unusable settings, data or models, and `RunError` if the loss is not finite. With `quiet`, it
    prints only warnings.
    """
    settings = resolve(EvaluateSettings, config, **keywords)
    result = COMMANDS["evaluate"].execute(settings, quiet=quiet)
    return result if settings.tasks else Evaluation(**result)


@python_function
def compare(*runs: Union[PathLike, Run], plot: PathLike = CompareSettings.plot) -> Comparison:
    """Set runs side by side and plot their curves, as `podtune compare` does.

    Each is a run's folder, or what `finetune` returned. Raises `InputError` for any other folder.
    """
    folders = [run.settings.output if isinstance(run, Run) else run for run in runs]
    result = _execute("compare", None, {"runs": folders, "plot": plot})
    return Comparison(**{**result, "plot": result["plot"] and Path(result["plot"])})


@python_function
def convert(config: Optional[PathLike] = None, **keywords: "Unpack[ConvertKeywords]") -> Path:
    """Write a model, checkpoint or adapter as a folder or GGUF, perhaps quantised. Return its path.

    The keywords are the flags of `podtune convert`. Raises `InputError` for an unusable model or
    an output that is taken, and `RunError` if writing fails.
    """
    return Path(_execute("convert", config, keywords)["output"])


@python_function
def plan(config: Optional[PathLike] = None, **keywords: "Unpack[PlanKeywords]") -> SimpleNamespace:
    """Return a job's layout and memory, with the fields of `podtune plan --json` as attributes.

    The keywords are that command's flags. Loads no weights. Raises `InputError`.
    """
    return SimpleNamespace(**_execute("plan", config, keywords))


@python_function
def verify(
    config: Optional[PathLike] = None, **keywords: "Unpack[VerifyKeywords]"
) -> SimpleNamespace:
    """Compare a model, as split, with Transformers, and return the fields of `verify --json`.

    The keywords are the flags of `podtune verify`. Raises `InputError` for an unusable model, and
    `RunError` that says where the two first differ, if they do.
    """
    result = _execute("verify", config, keywords)
    if result["mismatch"]:
        raise RunError(result["mismatch"])
    return SimpleNamespace(**result["json"])


@python_function
def load(
    model: Optional[PathLike] = None,
    config: Optional[PathLike] = None,
    *,
    quiet: bool = False,
    **keywords: "Unpack[LoadKeywords]",
) -> "Model":
    """Put a model on its device, ready to generate.

    Args:
        model: A name on the Hub, a model, checkpoint or adapter folder, or `tiny`.
        config: A preset or YAML file of settings.
        quiet: Whether to print only warnings while it loads.
        **keywords: The flags of `podtune generate`, such as `tp`, `device` and `precision`. Those
            that `Model.generate` also takes become its defaults.

    Raises:
        InputError: A setting or the model cannot be used.
    """
    with hushed(quiet):
        return load_from_python(model, config, keywords)


def _execute(name: str, config: Optional[PathLike], keywords: Mapping[str, Any]) -> Any:
    command = COMMANDS[name]
    return command.execute(resolve(command.settings, config, **keywords))
