"""A run's folder. Nothing in it is removed unless podtune wrote it and was asked to replace it."""

import json
import math
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Iterable, Mapping, Optional, Set

import yaml

from podtune.errors import InputError, RunError
from podtune.settings import FinetuneSettings

_SETTINGS = "settings.yaml"
_METRICS = "metrics.jsonl"
_MODEL = "model"
_MANIFEST = ".podtune-files"  # Marks a folder as a run, and lists the files that we wrote there.
_REPLACEMENT = ".replacement"  # Holds a new run until it is complete enough to replace the old.
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def check_output(output: str, overwrite: bool) -> bool:
    """Refuse an unusable folder, changing nothing. Returns whether it holds a run to replace."""
    folder = Path(os.path.realpath(output))  # Or missing/../run would pass for a new folder.
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise InputError(f"--output {output}: {nearest} is a file. Give a new or empty folder.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        with suppress(FileNotFoundError):
            folder.stat()  # Raises for a name that is too long.
        names = sorted(set(os.listdir(folder)) - _CLUTTER) if nearest == folder else []
    except OSError as error:
        raise InputError(
            f"Cannot write to --output {output}: {error.strerror}. Give another folder."
        ) from None
    if _MANIFEST in names and not overwrite:
        raise InputError(
            f"--output {output} holds another run. "
            "Give a new folder, or add --overwrite true to replace that run."
        )
    if _MANIFEST not in names and names:
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise InputError(
            f"--output {output} holds other files ({listed}), which podtune never overwrites. "
            "Give a new or empty folder."
        )
    return bool(names)


class RunFolder:
    """Takes a run's files. They replace an older run's only when the block ends without error."""

    def __init__(self, settings: FinetuneSettings) -> None:
        self._settings = settings
        self._folder = Path(os.path.realpath(settings.output))
        # Checked again, since another run may have taken the folder while the weights loaded.
        self._replacing = check_output(settings.output, settings.overwrite)
        self._current = self._folder / _REPLACEMENT if self._replacing else self._folder
        self._has_steps = False
        self.model = self._current / _MODEL

    def __enter__(self) -> "RunFolder":
        if self._replacing:
            shutil.rmtree(self._current, ignore_errors=True)  # Left by a run that was killed.
        self._created = [p for p in (self._current, *self._current.parents) if not p.exists()]
        self._current.mkdir(parents=True, exist_ok=True)
        _write_manifest(self._current, [_SETTINGS, _METRICS])
        (self._current / _SETTINGS).write_text(_as_yaml(self._settings), encoding="utf-8")
        return self

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Add a line to the metrics. JSON has no NaN or infinity, so those become null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self._current / _METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        self._has_steps = True

    def __exit__(self, error_type: Optional[type], *_: object) -> None:
        if error_type is None:
            written = {_SETTINGS, _METRICS} | _model_files(self._current)
            if self._replacing:
                self._replace_old_run(written)
            _write_manifest(self._folder, written)
        elif self._replacing:
            shutil.rmtree(self._current, ignore_errors=True)
        elif not self._has_steps:
            self._leave_no_trace()

    def _replace_old_run(self, new: Set[str]) -> None:
        old = set((self._folder / _MANIFEST).read_text(encoding="utf-8").splitlines())
        for name in sorted(new - old):
            if os.path.lexists(self._folder / name):
                raise RunError(
                    f"{self._folder / name} is in the way, and podtune did not write it. "
                    f"Nothing was replaced; move the new run out of {self._current} to keep it."
                )
        stale = (_model_files(self._folder) & old) - new
        _write_manifest(self._folder, old | new)
        for name in sorted(new):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._current / name, self._folder / name)
        for name in stale:
            (self._folder / name).unlink()
        shutil.rmtree(self._current)

    def _leave_no_trace(self) -> None:
        for name in (_SETTINGS, _METRICS, _MANIFEST):
            (self._folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()


def _model_files(run: Path) -> Set[str]:
    files = (path for path in (run / _MODEL).rglob("*") if path.is_file())
    return {path.relative_to(run).as_posix() for path in files}


def _write_manifest(run: Path, names: Iterable[str]) -> None:
    (run / _MANIFEST).write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")


def _as_yaml(settings: FinetuneSettings) -> str:
    """Settings that mean the same from any directory, and never overwrite a run unasked."""
    values = {name: value for name, value in asdict(settings).items() if value is not None}
    del values["overwrite"], values["dry_run"]
    for name in ("data", "output"):
        values[name] = os.path.abspath(values[name])
    for name in ("model", "tokenizer"):
        if os.path.isdir(values.get(name, "")):
            values[name] = os.path.abspath(values[name])
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=math.inf)
