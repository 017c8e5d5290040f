"""A Session that knows its streams and state, and saves and restores them."""

import collections
import json
import logging
import os
import shutil
import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any, Deque, Dict, Iterable, Mapping, Optional, Union

import numpy as np
import popdist
import popxl
from popxl_addons._checkpoint_files import CheckpointFolder
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.streams import InputStreams, OutputStreams

from popxl_torch.engine.ir.notices import warn

_Path = Union[str, "os.PathLike[str]"]
_ARTIFACT = "wandb://"
_REPORTS = ("none", "warn", "error")


def write_variables_pb(session: popxl.Session, weights: Mapping[popxl.Variable, Any]) -> None:
    """Write variables, converting each array to its variable's dtype."""
    session.write_variables_data(
        {v: popxl.utils.to_numpy(data, v.dtype, copy=False) for v, data in weights.items()}
    )


def initialise_memmap_dir_from_checkpoint(checkpoint_dir: _Path, memmap_dir: _Path) -> None:
    """Copy a checkpoint's memory-mapped variables to where `init(memmap_dir=...)` reuses them."""
    model = CheckpointFolder(_fetched(checkpoint_dir)).model
    if not model.is_dir():
        raise FileNotFoundError(f"{checkpoint_dir} is no checkpoint: it has no folder 'model'.")
    os.makedirs(memmap_dir, exist_ok=True)
    for file in model.glob("*.npy"):
        shutil.copy(file, memmap_dir)


class TaskSession(popxl.Session):
    """`state` names the variables that checkpoints hold. Pass `ir` and `device_desc` by keyword."""

    def __init__(
        self,
        inputs: Iterable[popxl.HostToDeviceStream],
        outputs: Iterable[popxl.DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not isinstance(max_checkpoints, int):
            raise TypeError(
                f"max_checkpoints is a number, not {max_checkpoints!r}. Pass the Ir as ir=..."
            )
        super().__init__(*args, **kwargs)
        self.inputs = InputStreams._of(inputs)
        self.outputs = OutputStreams._of(outputs)
        self.state, self.max_checkpoints = state, max_checkpoints
        self.session_state: Dict[str, Any] = {"steps": 0}
        self._dataloader: Any = None
        self._saved: Deque[Path] = collections.deque()

    @property
    def dataloader(self) -> Any:
        if self._dataloader is None:
            warnings.warn("This session has no dataloader; assign one first.", stacklevel=2)
        return self._dataloader

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        if not all(callable(getattr(loader, method, None)) for method in ("save", "resume")):
            raise ValueError(
                f"A dataloader needs save(filename) and resume(filename), unlike {loader!r}."
            )
        self._dataloader = loader

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        self.session_state.update(info)

    def run(self, inputs: Optional[Mapping[Any, Any]] = None, downcast_inputs: bool = True) -> Any:
        """Count a step, and execute the main graph once."""
        self.session_state["steps"] += 1
        return super().run(inputs, downcast_inputs)

    def get_named_tensors_data(self) -> NamedTensorData:
        """The data of `state` under the same keys, in host shapes."""
        variables = self.state.to_dict()
        data = self.get_tensors_data(variables.values())
        return NamedTensorData.from_dict({key: data[v] for key, v in variables.items()})

    def load_from_session(self, src: "TaskSession", report_missing: str = "none") -> None:
        """Copy the variables that have the same key in both sessions."""
        own, theirs = self.state.to_dict(), src.state.to_dict()
        _report(report_missing, own, theirs, "the other session")
        shared = [key for key in own if key in theirs]
        data = src.get_tensors_data(theirs[key] for key in shared)
        self.write_variables_data({own[key]: data[theirs[key]] for key in shared})

    def wandb_histogram(self, name: str, step: int, data: np.ndarray) -> None:
        """Log the finite values' histogram to the active Weights & Biases run."""
        wandb, values = import_module("wandb"), np.asarray(data, np.float32)
        wandb.log({name: wandb.Histogram(values[np.isfinite(values)])}, step=step)

    def wandb_variable_histograms(self, step: int = 0) -> None:
        for key, data in self.get_named_tensors_data().to_dict().items():
            self.wandb_histogram(key, step, data)

    def save_checkpoint(self, checkpoint_dir: _Path) -> None:
        """Every process must call this. Only the first writes.

        Beyond `max_checkpoints`, the oldest folder that this session saved is deleted first.
        """
        info = json.dumps(self.session_state)
        arrays = self.get_named_tensors_data().to_dict()
        if popdist.getInstanceIndex() != 0:
            return
        if str(checkpoint_dir).startswith(_ARTIFACT):
            wandb = import_module("wandb")
            artifact = wandb.Artifact(str(checkpoint_dir)[len(_ARTIFACT) :], type="model")
            with tempfile.TemporaryDirectory() as staging:
                self._write(CheckpointFolder(Path(staging)), arrays, info)
                artifact.add_dir(staging)
                wandb.log_artifact(artifact).wait()
            return
        path = Path(checkpoint_dir).resolve()
        self._make_room_for(path)
        self._write(CheckpointFolder(path), arrays, info)
        self._saved.append(path)

    def load_checkpoint(
        self, checkpoint_dir: _Path, report_missing: str = "warn", skip_memmap: bool = False
    ) -> None:
        """Restore the variables found, the data loader and `session_state`.

        `skip_memmap` leaves memory-mapped variables alone, and out of the report.
        """
        folder = CheckpointFolder(_fetched(checkpoint_dir))
        variables, stored = self.state.to_dict(), list(folder.array_keys())
        if skip_memmap:
            skipped = {key for key, v in variables.items() if _memmap_of(v) is not None}
            variables = {key: v for key, v in variables.items() if key not in skipped}
            stored = [key for key in stored if key not in skipped]
        absent = "" if folder.path.is_dir() else ", which does not exist"
        _report(report_missing, variables, stored, f"the checkpoint {folder.path}{absent}")
        info = folder.read_info()
        self.write_variables_data(
            {variables[key]: folder.read_array(key) for key in stored if key in variables}
        )
        if self._dataloader is not None:
            self._dataloader.resume(filename=folder.loader_file)
            logging.info("Resumed the dataloader at %s", self._dataloader.get_state())
        self.session_state = {"steps": 0} if info is None else info

    def _make_room_for(self, path: Path) -> None:
        if not self._saved or len(self._saved) < self.max_checkpoints:
            return
        if self._saved[0] == path:
            raise FileExistsError(
                f"This session has already saved to {path}. The SDK would delete that checkpoint "
                "and then fail, so save each one to a folder of its own."
            )
        oldest = self._saved.popleft()
        if oldest.exists() and oldest not in self._saved:
            shutil.rmtree(oldest)

    def _write(self, folder: CheckpointFolder, arrays: Dict[str, np.ndarray], info: str) -> None:
        folder.model.mkdir(parents=True, exist_ok=True)
        for key, array in arrays.items():
            memmap = _memmap_of(self.state[key])
            if memmap is None:
                folder.write_array(key, array)
                continue
            if memmap.flags.writeable:
                memmap[...] = array  # fast mode reads from the replicas, past the file
            folder.copy_memmap(memmap)
        if self._dataloader is not None:
            self._dataloader.save(folder.loader_file)
        folder.write_info(info)


def _memmap_of(variable: Any) -> Optional[np.memmap]:
    initial = getattr(variable, "_initial", None)
    return initial if isinstance(initial, np.memmap) else None


def _fetched(checkpoint_dir: _Path) -> Path:
    if not str(checkpoint_dir).startswith(_ARTIFACT):
        return Path(checkpoint_dir)
    wandb, name = import_module("wandb"), str(checkpoint_dir)[len(_ARTIFACT) :]
    artifact = wandb.Api().artifact(name) if wandb.run is None else wandb.run.use_artifact(name)
    return Path(artifact.download())


def _report(how: str, own: Iterable[str], found: Iterable[str], source: str) -> None:
    if how not in _REPORTS:
        raise ValueError(f"report_missing is one of {_REPORTS}, not {how!r}.")
    missing, surplus = sorted(set(own) - set(found)), sorted(set(found) - set(own))
    if how == "none" or not (missing or surplus):
        return
    message = (
        f"The session's state does not match {source}. Not loaded: {missing}. "
        f"Unknown to the session: {surplus}."
    )
    if how == "error":
        raise ValueError(message)
    warn(f"{message} Pass report_missing='error' to stop here.")
