"""The file formats that weights come in. Each reads one tensor at a time."""

import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from pickle import UnpicklingError
from typing import Callable, Dict, List, Optional, Tuple

import torch
from safetensors import SafetensorError, safe_open

from podtune.errors import InputError
from podtune.files.repository import Repository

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


class _SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path = str(path)
        try:
            with safe_open(self._path, "pt") as file:
                names = file.keys()
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except SafetensorError as error:
            raise _damaged(path) from error

    def read(self, name: str) -> torch.Tensor:
        # One mapping a tensor: a shared one would keep every page read so far resident.
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name)


class _PickleFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._can_map = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 load only whole.
        self._tensors: Optional[Dict[str, torch.Tensor]] = None
        self._bytes_read = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._load().items()}

    def read(self, name: str) -> torch.Tensor:
        if self._tensors is None:
            self._tensors = self._load()
        tensor = self._tensors[name].detach()
        self._bytes_read += tensor.nbytes
        # Unmapping returns the pages read so far, but mapping again is too slow for every tensor.
        if self._can_map and self._bytes_read > _REMAP_AFTER_BYTES:
            self.release()
        return tensor

    def release(self) -> None:
        self._tensors = None
        self._bytes_read = 0

    def _load(self) -> Dict[str, torch.Tensor]:
        try:
            content = torch.load(str(self._path), "cpu", weights_only=True, mmap=self._can_map)
        except UnpicklingError as error:
            raise InputError(
                f"{self._path} is damaged, or holds Python objects, which could run code if "
                "loaded. Use a file of plain tensors, such as safetensors."
            ) from error
        except Exception as error:  # What a cut pickle raises depends on where it was cut.
            raise _damaged(self._path) from error
        if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
            raise InputError(f"{self._path} must hold a dictionary from names to tensors.")
        return content


_FORMATS: Dict[str, Callable[[Path], TensorFile]] = {
    "model.safetensors": _SafetensorsFile,
    "pytorch_model.bin": _PickleFile,
}


def open_tensor_files(repository: Repository) -> List[TensorFile]:
    """The weights in the first format that the repository has. No other is downloaded."""
    for file, open_file in _FORMATS.items():
        single = repository.find(file)
        paths = [single] if single else _find_shards(repository, f"{file}.index.json")
        if paths:
            return [open_file(_require_content(path)) for path in paths]
    raise repository.lacks(
        "weights", f"Expected {' or '.join(_FORMATS)}, whole or as shards with an index."
    )


def _find_shards(repository: Repository, index_file: str) -> List[Path]:
    index = repository.read_json(index_file)
    if index is None:
        return []
    weight_map = index.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{index_file} of {repository.name} needs a weight_map of its tensors.")
    paths = []
    for shard in sorted(set(map(str, weight_map.values()))):
        # The name is judged, not its target: the Hub's cache is made of links that lead elsewhere.
        if Path(shard).name != shard:
            raise InputError(
                f"{index_file} of {repository.name} names {shard}, but a shard must be a file "
                "beside its index."
            )
        path = repository.find(shard)
        if path is None:
            raise repository.lacks(shard, f"{index_file} lists it: copy or download it again.")
        paths.append(path)
    return paths


def _require_content(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise InputError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )
    return path


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is truncated or damaged. Delete it, and copy or download it again.")
