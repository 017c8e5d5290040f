"""Claim, fill and replace a run's folder, safely against a kill at any moment.

Nothing in it is removed unless podtune wrote it and was asked to replace it.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, List, Mapping, NamedTuple, Optional

from podtune.atomic import DurableFolder, flush
from podtune.data.files import RUN_MARK
from podtune.errors import DivergedError, InputError, RunError
from podtune.training.best import BEST, BestStore, best_origin
from podtune.training.checkpoints import (
    MANIFEST,
    Checkpoint,
    CheckpointStore,
    RunState,
    read_manifest,
)
from podtune.training.lock import Lock
from podtune.training.metrics import (
    METRICS,
    EventLog,
    Line,
    as_line,
    encode,
    read_metrics,
    replace_log,
    require_tensorboard,
)
from podtune.training.receipts import (
    CARD,
    copy_added_files,
    is_exported,
    remove_export,
    write_receipt,
)
from podtune.training.validations import Validations

MODEL, ADAPTER = "model", "adapter"
SETTINGS = "settings.yaml"

#: Returns the text of a result's model card, from the result's name and the metrics so far.
CardWriter = Callable[[str, List[Line]], str]

_REPLACEMENT = ".replacement"  # Holds a new run, with its checkpoints, until it replaces the old.
_SIGNATURES = {SETTINGS: b"keep_checkpoints:", METRICS: b'"grad_norm"'}  # Found in our files.
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class FolderOptions(NamedTuple):
    """The flags that decide what is written to `output`."""

    output: str
    resume: bool
    overwrite: bool
    dry_run: bool
    keep_checkpoints: int
    save_precision: str
    tensorboard: bool
    lora_rank: int
    keeps_best: bool


class RunFolder:
    """A run calls `claim`, `find_checkpoint`, `begin` and `finish`, on its first process only."""

    def __init__(self, options: FolderOptions, data: Optional[Mapping[str, bytes]] = None) -> None:
        """`data` has the files of records from Python, which the settings will name."""
        self.options, self._data = options, data or {}
        # Resolved, or missing/../run would pass for a new folder.
        self.path = Path(os.path.realpath(options.output or os.curdir))
        self._write_to(self.path)
        self.validations = Validations()
        self.checkpoint: Optional[Checkpoint] = None  # This run's newest intact one.
        self.has_begun = self._has_steps = False
        self._lock: Optional[Lock] = None
        self._events: Optional[EventLog] = None
        self._card: Optional[CardWriter] = None

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *_: object) -> None:
        """Unlock the folder, and remove what a run that got nowhere has written."""
        if self._lock is None:
            return
        if self._events:
            self._events.close()
        if self.has_begun and not self.store.folders():
            with suppress(OSError):
                if self.is_replacing:
                    DurableFolder(self.path).remove(_REPLACEMENT)
                elif not self._has_steps:
                    for name in (*self._data, SETTINGS, METRICS):
                        (self.path / name).unlink()
        self._lock.release(remove_created=not self._holds_run())

    @property
    def is_replacing(self) -> bool:
        return self.current != self.path

    @property
    def has_results(self) -> bool:
        """Whether `model/`, and with LoRA `adapter/`, are whole, and of the newest checkpoint."""
        names = [MODEL, ADAPTER] if self.options.lora_rank else [MODEL]
        return self.checkpoint is not None and all(
            is_exported(self.path / name, self._origin()) for name in names
        )

    @property
    def has_best(self) -> bool:
        """Whether `best/` holds the step with the lowest validation loss."""
        return self.best.step is not None and self.best.step == self.validations.best_step

    def lacks_best(self, step: int) -> bool:
        """Return whether `best/` should hold this step, and does not."""
        return self.options.keeps_best and self.validations.best_step == step != self.best.step

    def claim(self) -> None:
        """Raise if the run may not use the folder. Unless it is a dry run, lock the folder."""
        options = self.options
        if options.tensorboard:
            require_tensorboard()
        self._refuse_foreign_folder()
        if not options.dry_run:
            self._lock = Lock(self.path / RUN_MARK)
            for run in (self.path, self.path / _REPLACEMENT):
                DurableFolder(run).recover()
                CheckpointStore(run).recover()
        if self._holds_run() and not (options.resume or options.overwrite):
            raise InputError(
                f"--output {options.output} holds another run. Add --resume true to continue it, "
                "or --overwrite true to replace it, or give a new folder."
            )
        if options.keeps_best:
            self.best.refuse_foreign()

    def find_checkpoint(self) -> Optional[RunState]:
        """Decide where this run's files go, and return the state that it resumes from, if any."""
        options, replacement = self.options, self.path / _REPLACEMENT
        result = next((name for name in (MODEL, ADAPTER) if (self.path / name).exists()), None)
        if options.resume:
            is_under_way = options.overwrite and (replacement / SETTINGS).exists()
            if is_under_way or CheckpointStore(replacement).folders():
                self._write_to(replacement)
            self.checkpoint = self.store.newest_intact()
        if self.checkpoint is not None:
            self.validations = Validations(read_metrics(self.checkpoint.folder))
            self.best.check()
            return self.checkpoint.state
        has_best = self.best.step and options.overwrite  # A resume alone takes those steps again.
        if not self.is_replacing and (result or has_best or self.store.folders()):
            if not options.overwrite:
                raise InputError(
                    f"--output {options.output} holds a model, but no checkpoint to resume. "
                    f"To train it further, give --model {Path(options.output, result or MODEL)} "
                    "and a new --output. To replace it, add --overwrite true."
                )
            self._write_to(replacement)
        return None

    def existing_model(self, model: str) -> str:
        """Return `model`, or the newest checkpoint if this run has since removed that folder."""
        path = Path(os.path.realpath(model))
        is_own = path.parent == self.store.path or path in (self.path / ADAPTER, self.path / BEST)
        is_gone = is_own and not any(path.glob("*config.json"))
        return str(self.checkpoint.folder) if is_gone and self.checkpoint else model

    def begin(self, settings_yaml: str, card: Optional[CardWriter] = None) -> None:
        """Write the settings, and roll the folder back to the checkpoint, or to a fresh start."""
        self.has_begun, self._card = True, card
        self.store.set_damaged_aside()
        if not self.is_replacing or self.checkpoint is None:
            DurableFolder(self.path).remove(_REPLACEMENT)
        if self.checkpoint:  # Finish a clean-up that a kill cut short, but remove no more than it.
            kept = self.checkpoint.state.settings["keep_checkpoints"]
            self.store.keep_newest(max(kept, self.options.keep_checkpoints))
        for name, content in self._data.items():
            DurableFolder(self.path).write(name, content)
        DurableFolder(self.current).write(SETTINGS, settings_yaml.encode())
        past = (self.checkpoint.folder / METRICS).read_bytes() if self.checkpoint else b""
        self._rewrite_metrics(past)
        step = self.checkpoint.state.step if self.checkpoint else 0
        self.best.roll_back(step, self.validations.best_step)
        flush(self.path)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Add a line to the metrics."""
        line, path = as_line(metrics), self.current / METRICS
        with self._explaining_failure(f"write {path}"), path.open("ab") as file:
            file.write(encode(line))
        self._has_steps = True
        self.validations.add(line)
        if self._events:
            with self._explaining_failure("write the log for TensorBoard"):
                self._events.add([line])

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Add fields to the last line of the metrics."""
        *earlier, last = read_metrics(self.current)
        self._rewrite_metrics(b"".join(map(encode, [*earlier, {**last, **as_line(metrics)}])))

    def _rewrite_metrics(self, content: bytes) -> None:
        DurableFolder(self.current).write(METRICS, content)
        lines = read_metrics(self.current)
        self.validations = Validations(lines)
        if self.options.tensorboard:
            if self._events:
                self._events.close()
            self._events = EventLog(self.current)
            self._events.add(lines)

    @contextmanager
    def adding_checkpoint(self, state: RunState) -> Iterator[Path]:
        """Yield a path for a new checkpoint's folder. Older ones go only once it is complete."""
        action = f"save step {state.step} in {self.store.path}"
        with self._explaining_failure(action), self.store.adding(state) as folder:
            yield folder
            shutil.copyfile(self.current / METRICS, folder / METRICS)
        self.checkpoint = read_manifest(self.store.path / folder.name)
        self.store.keep_newest(self.options.keep_checkpoints)
        self.best.prune()

    def exporting(self, result: str) -> ContextManager[Path]:
        """Yield a path for a new `model/` or `adapter/`. Files that the user added are kept."""
        return self._exporting(self.path / result, self._origin())

    @contextmanager
    def exporting_best(self) -> Iterator[Path]:
        """Yield a path for a new `best/`, of the step that has just been recorded."""
        step = self.validations.best_step
        assert step is not None
        with self._exporting(self.best.path, best_origin(step)) as new:
            self.best.set_aside()
            yield new

    @contextmanager
    def _exporting(self, path: Path, origin: List[str]) -> Iterator[Path]:
        files = DurableFolder(path.parent)
        with self._explaining_failure(f"write {path}"), files.building(path.name) as new:
            yield new
            if self._card:
                (new / CARD).write_bytes(self._card(path.name, read_metrics(self.current)).encode())
            write_receipt(new, origin)
            copy_added_files(path, new)

    def finish(self) -> None:
        """Move a replacement's files in beside its model. After a kill, a resume repeats this."""
        if self.is_replacing:
            files = DurableFolder(self.path)
            for name in (SETTINGS, METRICS):
                files.write(name, (self.current / name).read_bytes())
            replace_log(self.path, self.current)
            if not self.options.lora_rank:
                remove_export(self.path / ADAPTER)
            store = CheckpointStore(self.path)
            store.replace_with(self.store)
            BestStore(store).replace_with(self.best)
            files.remove(_REPLACEMENT)
            self._write_to(self.path)

    def _origin(self) -> List[str]:
        """Return what an up-to-date result is made from, as its receipt records it."""
        assert self.checkpoint is not None
        return [self.checkpoint.checksum, self.options.save_precision]

    def _write_to(self, run: Path) -> None:
        self.current = run  # Where this run's settings, metrics, checkpoints and best/ go.
        self.store = CheckpointStore(run)
        self.best = BestStore(self.store)

    def _holds_run(self) -> bool:
        names = (MODEL, ADAPTER, BEST, METRICS, _REPLACEMENT)
        has_files = any((self.path / name).exists() for name in names)
        return has_files or bool(CheckpointStore(self.path).folders())

    def _refuse_foreign_folder(self) -> None:
        folder, output = self.path, self.options.output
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
        is_copy = has_checkpoints and all(_could_be_ours(folder / name) for name in _SIGNATURES)
        if names and RUN_MARK not in names and not is_copy:
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise InputError(
                f"--output {output} holds other files ({listed}), which podtune never overwrites. "
                "Give a new or empty folder."
            )

    @contextmanager
    def _explaining_failure(self, action: str) -> Iterator[None]:
        """Turn a failure into a `RunError` that says what is saved, and how to go on."""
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
    return not path.exists() or _SIGNATURES[path.name] in path.read_bytes()
