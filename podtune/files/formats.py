"""The file formats that weights come in. Each reads one tensor at a time."""

import math
import tarfile
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Callable, Dict, Optional, Tuple

import torch
from safetensors import SafetensorError, safe_open

from podtune.errors import InputError
from podtune.files import magma

Shape = Tuple[int, ...]

_LFS_POINTER = b"version https://git-lfs"
_REMAP_AFTER_BYTES = 32 * 2**20


class TensorFile(ABC):
    """Named tensors whose shapes are known before their data is read."""

    shapes: Dict[str, Shape]

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """The tensor as stored. It may be mapped from the file, until it is dropped."""

    def release(self) -> None:  # noqa: B027
        """Gives back any memory that reading has taken."""


class ComputedTensors(TensorFile):
    """Tensors that no file holds."""

    def __init__(self, shapes: Dict[str, Shape], compute: Callable[[str], torch.Tensor]) -> None:
        self.shapes, self._compute = shapes, compute

    def read(self, name: str) -> torch.Tensor:
        return self._compute(name)


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        _require_content(path)
        self._path = str(path)
        try:
            with safe_open(self._path, "pt") as file:
                names = file.keys()
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except SafetensorError as error:
            raise _damaged(path) from error
        magma.refuse_tensors(path, self.shapes)

    def read(self, name: str) -> torch.Tensor:
        # One mapping a tensor: a shared one would keep every page read so far resident.
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name)


class PickleFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_mapped = zipfile.is_zipfile(path)
        self._tensors: Optional[Dict[str, torch.Tensor]] = None
        self._bytes_read = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._load().items()}

    def read(self, name: str) -> torch.Tensor:
        if self._tensors is None:
            self._tensors = self._load()
        tensor = self._tensors[name].detach()
        self._bytes_read += tensor.nbytes
        # Unmapping returns the pages read so far, but mapping again is too slow for every tensor.
        if self._is_mapped and self._bytes_read > _REMAP_AFTER_BYTES:
            self.release()
        return tensor

    def release(self) -> None:
        self._tensors = None
        self._bytes_read = 0

    def _load(self) -> Dict[str, torch.Tensor]:
        content = unpickle(self._path)
        if isinstance(content, dict):
            magma.refuse_tensors(self._path, content)
            if all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
                return content
        raise InputError(f"{self._path} must hold a dictionary from names to tensors.")


class PickledPiece(TensorFile):
    """One bare tensor, which `m.pt` gives its name."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self.shapes = {name: tuple(self.read(name).shape)}

    def read(self, name: str) -> torch.Tensor:
        content = unpickle(self._path)
        if not torch.is_tensor(content):
            raise InputError(f"{self._path} must hold one tensor, {name}.")
        return content.detach()


class RawPiece(TensorFile):
    """Nothing but float16 values, which `m.pt` gives their name and shape."""

    def __init__(self, path: Path, name: str, shape: Shape) -> None:
        _require_content(path)
        if path.stat().st_size != 2 * math.prod(shape):
            raise _damaged(path)
        self._path, self.shapes = str(path), {name: shape}

    def read(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        values = torch.from_file(self._path, False, math.prod(shape), dtype=torch.float16)
        return values.view(shape)


def unpickle(path: Path) -> Any:
    """The tensors and plain values in a file of `torch.save`, whose data is mapped if it can be."""
    _require_content(path)
    can_map = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 load only whole.
    try:
        # Before PyTorch 2.6, weights_only did not hold for these two kinds of archive.
        if _is_torchscript(path) if can_map else tarfile.is_tarfile(path):
            raise UnpicklingError
        return torch.load(str(path), "cpu", weights_only=True, mmap=can_map)
    except UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which could run code if loaded. "
            "Use a file of plain tensors, such as safetensors."
        ) from error
    except Exception as error:  # What a cut pickle raises depends on where it was cut.
        raise _damaged(path) from error


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise InputError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is truncated or damaged. Delete it, and copy or download it again.")
