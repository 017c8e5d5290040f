"""Which files hold a model's weights: one, the shards of an index, or the pieces of `m.pt`."""

from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Callable, Dict, List

from podtune.errors import InputError
from podtune.files.formats import (
    PickledPiece,
    PickleFile,
    RawPiece,
    SafetensorsFile,
    TensorFile,
    unpickle,
)
from podtune.files.repository import Repository

PIECES_INDEX = "m.pt"

_FORMATS: Dict[str, Callable[[Path], TensorFile]] = {
    "model.safetensors": SafetensorsFile,
    "pytorch_model.bin": PickleFile,
}


def has_weights(repository: Repository) -> bool:
    files = [*_FORMATS, *(f"{file}.index.json" for file in _FORMATS), PIECES_INDEX]
    return any(map(repository.has, files))


def open_tensor_files(repository: Repository) -> List[TensorFile]:
    """The weights in the first layout that the repository has. No other is downloaded."""
    for file, open_file in _FORMATS.items():
        single = repository.find(file)
        paths = [single] if single else _find_shards(repository, f"{file}.index.json")
        if paths:
            return [open_file(path) for path in paths]
    subfolder = _subfolder(repository)
    for folder in (subfolder, PurePosixPath()):
        index = repository.find(str(folder / PIECES_INDEX))
        if index:
            return _open_pieces(repository, folder, index)
    raise repository.lacks(
        "weights",
        f"Expected {' or '.join(_FORMATS)}, whole or as shards with an index, "
        f"or {subfolder / PIECES_INDEX} with its pieces.",
    )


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
    """Where finetuneanon's config may say that the pieces are."""
    given = (repository.read_json("config.json") or {}).get("subfolder") or ""
    folder = PureWindowsPath(str(given))  # It takes either kind of slash.
    if folder.anchor or ".." in folder.parts:
        raise InputError(
            f"The config.json of {repository.name} has the subfolder {given}, which leads out of "
            "the model's folder. Move the pieces inside, and set subfolder to where they lie."
        )
    return PurePosixPath(folder.as_posix())


def _open_pieces(repository: Repository, folder: PurePosixPath, index: Path) -> List[TensorFile]:
    entries = unpickle(index)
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
            pieces.append(PickledPiece(path, str(name)))
        else:
            pieces.append(RawPiece(path, str(name), tuple(shape)))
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
