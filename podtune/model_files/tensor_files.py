"""Find the files that hold a model's weights, and read them one tensor at a time."""

import math
import tarfile
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath, PureWindowsPath
from pickle import UnpicklingError
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import torch
from safetensors import SafetensorError, safe_open

from podtune.console import warn
from podtune.errors import InputError
from podtune.model_files.repository import Repository
from podtune.model_files.utf8_paths import utf8_path

Shape = Tuple[int, ...]

PIECES_INDEX = "m.pt"
#: Not Transformers' name, or it would load such a model with random linears.
ROUNDED_FILE = "rounded.safetensors"
#: MAGMA was released under this name. It wraps GPT-J, and so is easily mistaken for it.
DEEPSPEED_FILE = "mp_rank_00_model_states.pt"

_MAGMA_ADVICE = "For the GPT-J that MAGMA was built on, pass --model EleutherAI/gpt-j-6b."
_LFS_POINTER = b"version https://git-lfs"
_REMAP_AFTER_BYTES = 32 * 2**20


class TensorFile(ABC):
    """Named tensors whose shapes are known before their data is read."""

    shapes: Dict[str, Shape]

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """Return a tensor as stored. It may be memory-mapped, until it is dropped."""

    def release(self) -> None:  # noqa: B027
        """Free any memory that reading has taken."""


class ComputedTensors(TensorFile):
    """Tensors that a function returns on demand."""

    def __init__(self, shapes: Dict[str, Shape], compute: Callable[[str], torch.Tensor]) -> None:
        self.shapes, self._compute = shapes, compute

    def read(self, name: str) -> torch.Tensor:
        return self._compute(name)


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
        content = _unpickle(self._path)
        if isinstance(content, dict):
            _refuse_magma(self._path, content)
            if all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
                return content
        raise InputError(f"{self._path} must hold a dictionary from names to tensors.")


def open_safetensors(path: Path) -> TensorFile:
    def read(name: str) -> torch.Tensor:
        # One mapping a tensor: a shared one would keep every page read so far resident.
        with utf8_path(path) as alias, safe_open(str(alias), "pt") as file:
            return file.get_tensor(name)

    _require_content(path)
    try:
        with utf8_path(path) as alias, safe_open(str(alias), "pt") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise _damaged(path) from error
    _refuse_magma(path, shapes)
    return ComputedTensors(shapes, read)


def _open_pickled_piece(path: Path, name: str) -> TensorFile:
    """Open a file that holds one unnamed tensor."""

    def read(_: str) -> torch.Tensor:
        content = _unpickle(path)
        if not torch.is_tensor(content):
            raise InputError(f"{path} must hold one tensor, {name}.")
        return content.detach()

    return ComputedTensors({name: tuple(read(name).shape)}, read)


def _open_raw_piece(path: Path, name: str, shape: Shape) -> TensorFile:
    """Open a file that holds nothing but float16 values."""
    _require_content(path)
    count = math.prod(shape)
    if path.stat().st_size != 2 * count:
        raise _damaged(path)

    def read(_: str) -> torch.Tensor:
        with utf8_path(path) as alias:
            return torch.from_file(str(alias), False, count, dtype=torch.float16).view(shape)

    return ComputedTensors({name: shape}, read)


def _unpickle(path: Path) -> Any:
    """Load a file of `torch.save` without running code, and memory-map it if possible."""
    _require_content(path)
    can_map = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 load only whole.
    try:
        # Before PyTorch 2.6, weights_only did not hold for these two kinds of archive.
        if _is_torchscript(path) if can_map else tarfile.is_tarfile(path):
            raise UnpicklingError
        with utf8_path(path) as alias:
            return torch.load(str(alias), "cpu", weights_only=True, mmap=can_map)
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


_FORMATS: Dict[str, Callable[[Path], TensorFile]] = {
    "model.safetensors": open_safetensors,
    "pytorch_model.bin": PickleFile,
}


def has_weights(repository: Repository) -> bool:
    files = [*_FORMATS, *(f"{file}.index.json" for file in _FORMATS), PIECES_INDEX]
    return any(map(repository.has, files))


def open_tensor_files(repository: Repository) -> List[TensorFile]:
    """Open the first layout found: one file, shards, or `m.pt`. No other is downloaded."""
    if named := _open_named(repository):
        return named
    for file, open_file in _FORMATS.items():
        if paths := _find_whole_or_shards(repository, file):
            return [open_file(path) for path in paths]
    subfolder = _subfolder(repository)
    for folder in (subfolder, PurePosixPath()):
        index = repository.find(str(folder / PIECES_INDEX))
        if index:
            return _open_pieces(repository, folder, index)
    if repository.has(ROUNDED_FILE) or repository.has(f"{ROUNDED_FILE}.index.json"):
        raise InputError(
            f"{repository.name} holds quantised weights, but no podtune.json says how they were "
            "rounded. Copy that file too, or convert the model again."
        )
    raise repository.lacks(
        "weights",
        f"Expected {' or '.join(_FORMATS)}, whole or as shards with an index, "
        f"or {subfolder / PIECES_INDEX} with its pieces.",
    )


def open_rounded_files(repository: Repository) -> List[TensorFile]:
    if paths := _find_whole_or_shards(repository, ROUNDED_FILE):
        return [open_safetensors(path) for path in paths]
    raise repository.lacks(ROUNDED_FILE, "Copy the folder again, or convert the model again.")


def _find_whole_or_shards(repository: Repository, file: str) -> List[Path]:
    single = repository.find(file)
    return [single] if single else _find_shards(repository, f"{file}.index.json")


def _open_named(repository: Repository) -> List[TensorFile]:
    """Open the file or index that the config's `transformers_weights` names, if any."""
    name = (repository.read_json("config.json") or {}).get("transformers_weights")
    if name is None:
        return []
    given = f"The config.json of {repository.name} sets transformers_weights to {name}"
    path = PureWindowsPath(str(name))  # It takes either kind of slash.
    is_index = path.name.endswith(".safetensors.index.json")
    is_single = path.suffix == ".safetensors" or name == "adapter_model.bin"
    if path.anchor or ".." in path.parts or not (is_index or is_single):
        raise InputError(f"{given}, but it must name a safetensors file or index in that folder.")
    file = path.as_posix()
    if not repository.has(file) and repository.is_folder and has_weights(repository):
        warn(f"{given}, which is missing, so the usual file is read.")  # Old exports kept the key.
        return []
    found = _find_listed(repository, file, "config.json, in transformers_weights,")
    if is_index:
        return [open_safetensors(shard) for shard in _find_shards(repository, file)]
    return [PickleFile(found) if path.suffix == ".bin" else open_safetensors(found)]


def _find_shards(repository: Repository, index_file: str) -> List[Path]:
    index = repository.read_json(index_file)
    if index is None:
        return []
    weight_map = index.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{index_file} of {repository.name} needs a weight_map of its tensors.")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        # The name is judged, not its target: the Hub's cache is made of links that lead elsewhere.
        if Path(shard).name != shard:
            raise InputError(
                f"{index_file} of {repository.name} names {shard}, but a shard must be a file "
                "beside its index."
            )
    return [_find_listed(repository, shard, index_file) for shard in shards]


def _subfolder(repository: Repository) -> PurePosixPath:
    """Return the subfolder in which a finetuneanon config says that the pieces are."""
    given = (repository.read_json("config.json") or {}).get("subfolder") or ""
    folder = PureWindowsPath(str(given))  # It takes either kind of slash.
    if folder.anchor or ".." in folder.parts:
        raise InputError(
            f"The config.json of {repository.name} has the subfolder {given}, which leads out of "
            "the model's folder. Move the pieces inside, and set subfolder to where they lie."
        )
    return PurePosixPath(folder.as_posix())


def _open_pieces(repository: Repository, folder: PurePosixPath, index: Path) -> List[TensorFile]:
    entries = _unpickle(index)
    if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
        raise InputError(
            f"{index} must hold a dictionary from each tensor's name to its file, "
            "or to its file and shape."
        )
    pieces: List[TensorFile] = []
    for name, entry in entries.items():
        file, shape = (entry, None) if isinstance(entry, str) else entry
        # A directory in the name is where the piece was first written, and means nothing now.
        path = _find_listed(repository, str(folder / PureWindowsPath(file).name), PIECES_INDEX)
        if shape is None:
            pieces.append(_open_pickled_piece(path, str(name)))
        else:
            pieces.append(_open_raw_piece(path, str(name), tuple(shape)))
    return pieces


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, (tuple, list)) or len(entry) != 2:
        return isinstance(entry, str)
    file, shape = entry
    is_shape = isinstance(shape, (tuple, list)) and all(isinstance(size, int) for size in shape)
    return isinstance(file, str) and is_shape


def _find_listed(repository: Repository, file: str, index_file: str) -> Path:
    path = repository.find(file)
    if path is None:
        raise repository.lacks(file, f"{index_file} lists it: copy or download it again.")
    return path


def deepspeed_error(model: str) -> InputError:
    return InputError(
        f"{model} is a DeepSpeed checkpoint ({DEEPSPEED_FILE}), such as MAGMA's, whose adapters "
        f"are not implemented. {_MAGMA_ADVICE} Any other needs DeepSpeed to export it for "
        "Hugging Face."
    )


def _refuse_magma(path: Path, content: Mapping[Any, Any]) -> None:
    """Raise if a state dict, or DeepSpeed's wrapper around one, has MAGMA's tensors."""
    inner = content.get("module")
    names = list(map(str, inner if isinstance(inner, dict) else content))
    adapter = next((name for name in names if ".adapter." in name), None)
    if adapter is not None:
        raise InputError(
            f"{path} is a MAGMA checkpoint with adapters, such as {adapter}. They are not "
            f"implemented, and without them it would be another model. {_MAGMA_ADVICE}"
        )
    if any(name.startswith("image_prefix.") for name in names):
        raise InputError(
            f"{path} is a MAGMA checkpoint, whose image encoder is not implemented. {_MAGMA_ADVICE}"
        )
