"""A checkpoint's tensors: whole, in float32, under their Hugging Face names, one at a time."""

import fnmatch
import json
import math
from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping, Tuple

import torch
from safetensors import safe_open

from modelling import ModelConfig, checkpoint_shapes
from podtune.checkpoints.manifest import Checkpoint
from podtune.files.export import export_model
from podtune.files.source import ModelSource

KINDS = ("weights", "first_moments", "second_moments")
FLOAT32_BYTES = 4

Stream = Iterator[Tuple[str, torch.Tensor]]

# In a folder of their own, since some loaders take every safetensors file beside config.json.
_MOMENT_FILES = {kind: f"optimiser/{kind}.safetensors" for kind in KINDS[1:]}


def write_tensors(
    folder: Path, source: ModelSource, config: ModelConfig, streams: Mapping[str, Stream]
) -> None:
    """Makes the folder, and consumes the streams in the order of `KINDS`."""
    export_model(folder, source, config, streams["weights"], "float32")
    for kind, file in _MOMENT_FILES.items():
        (folder / file).parent.mkdir(exist_ok=True)
        _write_safetensors(folder / file, checkpoint_shapes(config), streams[kind])


def _write_safetensors(path: Path, shapes: Mapping[str, Tuple[int, ...]], stream: Stream) -> None:
    """The library would need every tensor in memory at once."""
    spans, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + FLOAT32_BYTES * math.prod(shape)
        spans[name] = (start, end)
    entries = {n: {"dtype": "F32", "shape": shapes[n], "data_offsets": spans[n]} for n in shapes}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in stream:
            file.seek(data_start + spans[name][0])
            file.write(tensor.contiguous().numpy().astype("<f4", copy=False).data)


def tensor_reader(checkpoint: Checkpoint, kind: str) -> Callable[[str], torch.Tensor]:
    if kind in _MOMENT_FILES:
        files = [_MOMENT_FILES[kind]]
    else:
        files = fnmatch.filter(checkpoint.files, "model*.safetensors")
    places: Dict[str, str] = {}
    for path in (str(checkpoint.folder / file) for file in files):
        with safe_open(path, "pt") as opened:
            places.update(dict.fromkeys(opened.keys(), path))

    def read(name: str) -> torch.Tensor:
        # One mapping a tensor: a shared one would keep every page read so far resident.
        with safe_open(places[name], "pt") as opened:
            return opened.get_tensor(name)

    return read
