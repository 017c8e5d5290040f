"""`convert`, `plan` and `verify` as functions, which return what the commands print."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Optional

from podtune.distributed.cluster import naming_lost_processes
from podtune.errors import RunError
from podtune.place import is_first_process
from podtune.settings import ConvertSettings, PathLike, PlanSettings, VerifySettings, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from podtune.settings.keywords import ConvertKeywords, PlanKeywords, VerifyKeywords


def convert(config: Optional[PathLike] = None, **keywords: "Unpack[ConvertKeywords]") -> Path:
    """Write a model, checkpoint or adapter as a Hugging Face folder, and return that folder.

    The keywords are the flags of `podtune convert`. Raises `InputError` for an unusable model or
    an output that is taken, and `RunError` if writing fails.
    """
    from podtune.commands import convert as command

    settings = resolve(ConvertSettings, config, **keywords)
    if is_first_process():
        command.convert(settings)
    return Path(settings.output)


def plan(config: Optional[PathLike] = None, **keywords: "Unpack[PlanKeywords]") -> SimpleNamespace:
    """A job's layout and memory, with the fields of `podtune plan --json` as attributes.

    The keywords are that command's flags. Loads no weights. Raises `InputError`.
    """
    from podtune.planning import command

    return SimpleNamespace(**command.plan(resolve(PlanSettings, config, **keywords)))


def verify(
    config: Optional[PathLike] = None, **keywords: "Unpack[VerifyKeywords]"
) -> SimpleNamespace:
    """Compare a model, as split, with Transformers, and return the fields of `verify --json`.

    The keywords are the flags of `podtune verify`. Raises `InputError` for an unusable model, and
    `RunError` that says where the two first differ, if they do.
    """
    from podtune.verification import command
    from podtune.verification.report import describe

    with naming_lost_processes():
        report = command.verify(resolve(VerifySettings, config, **keywords))
    if report.departure:
        raise RunError(describe(report.departure))
    return SimpleNamespace(**report.as_json())
