"""A run's folder. Nothing in it is removed unless podtune wrote it and was asked to replace it."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, Optional

from podtune.atomic import DurableFolder, flush
from podtune.data.files import RUN_MARK
from podtune.errors import DivergedError, InputError, RunError
from podtune.settings import FinetuneSettings
from podtune.settings.saving import as_yaml
from podtune.training import events, saved_model
from podtune.training.lock import Lock
from podtune.training.manifest import MANIFEST, Checkpoint, State, read_manifest
from podtune.training.metrics import METRICS, as_line, encode, read_metrics
from podtune.training.saved_model import ADAPTER, MODEL
from podtune.training.store import Store

_SETTINGS = "settings.yaml"
_REPLACEMENT = ".replacement"  # Holds a new run, checkpoints and all, until it replaces the old.
_TELLTALES = {_SETTINGS: b"keep_checkpoints:", METRICS: b'"grad_norm"'}
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    """Touches nothing until `claim`, which only a job's first process calls."""

    def __init__(self, settings: FinetuneSettings) -> None:
        self._settings = settings
        # Resolved, or missing/../run would pass for a new folder.
        self.path = Path(os.path.realpath(settings.output or os.curdir))
        self.current = self.path  # Where this run's settings, metrics and checkpoints go.
        self.store = Store(self.path)
        self.checkpoint: Optional[Checkpoint] = None  # This run's newest whole one.
        self._lock: Optional[Lock] = None
        self._events: Optional[events.EventLog] = None
        self.has_begun = self._has_steps = False

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is None:
            return
        if self.has_begun and not self.store.folders():
            with suppress(OSError):
                if self.is_replacing:
                    DurableFolder(self.path).remove(_REPLACEMENT)
                elif not self._has_steps:
                    for name in (_SETTINGS, METRICS):
                        (self.path / name).unlink()
        self._lock.release(leave_no_trace=not self._holds_run())

    @property
    def is_replacing(self) -> bool:
        return self.current != self.path

    @property
    def has_results(self) -> bool:
        """Whether `model/`, and with LoRA `adapter/`, are those of the newest checkpoint."""
        checkpoint, settings = self.checkpoint, self._settings
        return checkpoint is not None and all(
            saved_model.is_exported(self.path / name, checkpoint, settings.save_precision)
            for name in ([MODEL, ADAPTER] if settings.lora_rank else [MODEL])
        )

    def claim(self) -> None:
        """Refuses a folder that is not ours to use. Locks it, unless this is a dry run."""
        settings = self._settings
        self._refuse_foreign_folder()
        if not settings.dry_run:
            self._lock = Lock(self.path / RUN_MARK)
            for run in (self.path, self.path / _REPLACEMENT):
                DurableFolder(run).recover()
                Store(run).recover()
        if self._holds_run() and not (settings.resume or settings.overwrite):
            raise InputError(
                f"--output {settings.output} holds another run. Add --resume true to continue it, "
                "or --overwrite true to replace it, or give a new folder."
            )

    def find_start(self) -> Optional[State]:
        """Decides where this run's files go, and which checkpoint it continues, if any."""
        settings, replacement = self._settings, self.path / _REPLACEMENT
        result = next((name for name in (MODEL, ADAPTER) if (self.path / name).exists()), None)
        if settings.resume:
            is_under_way = settings.overwrite and (replacement / _SETTINGS).exists()
            if is_under_way or Store(replacement).folders():
                self._write_to(replacement)
            self.checkpoint = self.store.newest_whole()
        if self.checkpoint is not None:
            return self.checkpoint.state
        if not self.is_replacing and (result or self.store.folders()):
            if not settings.overwrite:
                raise InputError(
                    f"--output {settings.output} holds a model, but no checkpoint to resume. "
                    f"To train it further, give --model {Path(settings.output, result or MODEL)} "
                    "and a new --output. To replace it, add --overwrite true."
                )
            self._write_to(replacement)
        return None

    def surviving(self, model: str) -> str:
        """The model may be a checkpoint or an adapter that this very run has since removed."""
        path = Path(os.path.realpath(model))
        is_own = path.parent == self.store.path or path == self.path / ADAPTER
        is_gone = is_own and not any(path.glob("*config.json"))
        return str(self.checkpoint.folder) if is_gone and self.checkpoint else model

    def begin(self, resolved: FinetuneSettings) -> None:
        """Puts the folder as it was at the run's start, or at the checkpoint that it continues."""
        self.has_begun = True
        self.store.set_damaged_aside()
        if not self.is_replacing or self.checkpoint is None:
            DurableFolder(self.path).remove(_REPLACEMENT)
        if self.checkpoint:  # Ends a clean-up that a kill cut short. Only a new save removes more.
            kept = self.checkpoint.state.settings["keep_checkpoints"]
            self.store.keep_newest(max(kept, self._settings.keep_checkpoints))
        DurableFolder(self.current).write(_SETTINGS, as_yaml(resolved).encode())
        past = (self.checkpoint.folder / METRICS).read_bytes() if self.checkpoint else b""
        self._rewrite_metrics(past)
        flush(self.path)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Adds a line to the metrics."""
        line, path = as_line(metrics), self.current / METRICS
        with self._explaining(f"write {path}"), path.open("ab") as file:
            file.write(encode(line))
        self._has_steps = True
        if self._events:
            with self._explaining("write the log for TensorBoard"):
                self._events.add([line])

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Adds fields to the last line of the metrics."""
        *earlier, last = read_metrics(self.current)
        self._rewrite_metrics(b"".join(map(encode, [*earlier, {**last, **as_line(metrics)}])))

    def _rewrite_metrics(self, content: bytes) -> None:
        DurableFolder(self.current).write(METRICS, content)
        if self._settings.tensorboard:
            self._events = events.EventLog(self.current)
            self._events.add(read_metrics(self.current))

    @contextmanager
    def adding_checkpoint(self, state: State) -> Iterator[Path]:
        """Yields a path to make a folder of tensors at."""
        action = f"save step {state.step} in {self.store.path}"
        with self._explaining(action), self.store.adding(state) as folder:
            yield folder
            shutil.copyfile(self.current / METRICS, folder / METRICS)
        self.checkpoint = read_manifest(self.store.path / folder.name)
        self.store.keep_newest(self._settings.keep_checkpoints)

    @contextmanager
    def adding(self, result: str) -> Iterator[Path]:
        """Yields a path to export the newest checkpoint to, as `model/` or `adapter/`."""
        assert self.checkpoint is not None
        path, precision = self.path / result, self._settings.save_precision
        exporting = saved_model.exporting(path, self.checkpoint, precision)
        with self._explaining(f"write {path}"), exporting as folder:
            yield folder

    def finish(self) -> None:
        """A replacement follows its model into place. After a kill, a resume does so again."""
        if self.is_replacing:
            files = DurableFolder(self.path)
            for name in (_SETTINGS, METRICS):
                files.write(name, (self.current / name).read_bytes())
            events.replace_log(self.path, self.current)
            if not self._settings.lora_rank:
                saved_model.withdraw(self.path / ADAPTER)
            Store(self.path).replace_with(self.store)
            files.remove(_REPLACEMENT)
            self._write_to(self.path)

    def _write_to(self, run: Path) -> None:
        self.current, self.store = run, Store(run)

    def _holds_run(self) -> bool:
        names = (MODEL, ADAPTER, METRICS, _REPLACEMENT)
        has_files = any((self.path / name).exists() for name in names)
        return has_files or bool(Store(self.path).folders())

    def _refuse_foreign_folder(self) -> None:
        folder, output = self.path, self._settings.output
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
        # A copy of a run may lack its hidden files.
        has_checkpoints = any((path / MANIFEST).exists() for path in self.store.folders())
        is_copy = has_checkpoints and all(_could_be_ours(folder / name) for name in _TELLTALES)
        if names and RUN_MARK not in names and not is_copy:
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise InputError(
                f"--output {output} holds other files ({listed}), which podtune never overwrites. "
                "Give a new or empty folder."
            )

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (DivergedError, MemoryError):
            raise
        except Exception as error:  # On a full disk, the tokenizers library raises plain Exception.
            cause = error.__cause__ or error
            reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
            safe = f"{self.checkpoint.folder} is whole" if self.checkpoint else "Nothing is saved"
            raise RunError(
                f"Could not {action}: {reason}. {safe}. "
                "Once the cause is mended, run again with --resume true."
            ) from error


def _could_be_ours(path: Path) -> bool:
    return not path.exists() or _TELLTALES[path.name] in path.read_bytes()
