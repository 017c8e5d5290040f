"""What a run saves. Tensors are whole, under their Hugging Face names, and pass one at a time."""

import fnmatch
import json
import math
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Tuple

import torch
from safetensors import safe_open

from modelling import trained_shapes
from podtune.model_files import adapter, record
from podtune.model_files.adapter import adapted_modules
from podtune.model_files.adapter_options import AdapterOptions
from podtune.model_files.export import export_model, export_weights
from podtune.model_files.merging import PREFIX, Merger
from podtune.model_files.tensor_files import ComputedTensors
from podtune.model_files.tokenizer import write_tokenizer
from podtune.training.manifest import Checkpoint
from podtune.training.start import Start

KINDS = ("weights", "first_moments", "second_moments")
FLOAT32_BYTES = 4

Stream = Iterator[Tuple[str, torch.Tensor]]
_NamedTensors = Iterable[Tuple[str, torch.Tensor]]
_Shapes = Mapping[str, Tuple[int, ...]]

# In a folder of their own, since some loaders take every safetensors file beside config.json.
_MOMENT_FILES = {kind: f"optimiser/{kind}.safetensors" for kind in KINDS[1:]}


def write_tensors(folder: Path, start: Start, streams: Mapping[str, Stream]) -> None:
    """Makes a checkpoint's folder, and consumes the streams in the order of `KINDS`."""
    if start.config.lora:
        write_adapter(folder, start, streams["weights"])
    else:
        write_model(folder, start, streams["weights"], "float32")
    for kind, file in _MOMENT_FILES.items():
        (folder / file).parent.mkdir(exist_ok=True)
        _write_safetensors(folder / file, trained_shapes(start.config), streams[kind])


def write_adapter(folder: Path, start: Start, tensors: _NamedTensors) -> None:
    source = start.source
    folder.mkdir(parents=True)
    adapter.write_adapter_files(folder, _peft_config(start), _in_float32(tensors))
    write_tokenizer(source.tokenizer, folder)
    record.write_record(
        folder, record.Record(source.formats, start.fingerprint(), source.hf_config)
    )


def write_model(folder: Path, start: Start, tensors: _NamedTensors, precision: str) -> None:
    """`tensors` are the trained ones. With LoRA, they are merged into the base from its files."""
    source, config = start.source, start.config
    if config.lora is None:
        export_model(folder, source, config, chain(tensors, start.untrained.items()), precision)
        return
    factors = {PREFIX + name: tensor for name, tensor in _in_float32(tensors).items()}
    file = ComputedTensors({n: tuple(t.shape) for n, t in factors.items()}, factors.__getitem__)
    options = AdapterOptions("the adapter", _peft_config(start))
    merger = Merger("the adapter", source.location.name, options, file, config)
    export_weights(folder, source, config, start.unchanged_base().changed(merger.merge), precision)


def tensor_reader(checkpoint: Checkpoint, kind: str) -> Callable[[str], torch.Tensor]:
    prefix = ""
    if kind in _MOMENT_FILES:
        files = [_MOMENT_FILES[kind]]
    elif adapter.TENSORS in checkpoint.files:
        files, prefix = [adapter.TENSORS], PREFIX
    else:
        files = fnmatch.filter(checkpoint.files, "model*.safetensors")
    places: Dict[str, str] = {}
    for path in (str(checkpoint.folder / file) for file in files):
        with safe_open(path, "pt") as opened:
            places.update(dict.fromkeys(opened.keys(), path))

    def read(name: str) -> torch.Tensor:
        # One mapping a tensor: a shared one would keep every page read so far resident.
        with safe_open(places[prefix + name], "pt") as opened:
            return opened.get_tensor(prefix + name)

    return read


def saved_config(checkpoint: Checkpoint) -> Dict[str, Any]:
    """The model's config.json. Beside an adapter, that file would pass for a whole model's."""
    if adapter.TENSORS in checkpoint.files:
        return json.loads((checkpoint.folder / record.FILE).read_bytes())["base_config"]
    return json.loads((checkpoint.folder / "config.json").read_bytes())


def _peft_config(start: Start) -> Dict[str, Any]:
    return adapter.peft_config(start.config, adapted_modules(start.config), start.source.reference)


def _in_float32(tensors: _NamedTensors) -> Dict[str, torch.Tensor]:
    """Copies, since safetensors refuses tensors that share memory."""
    return {name: torch.empty(tensor.shape).copy_(tensor) for name, tensor in tensors}


def _write_safetensors(path: Path, shapes: _Shapes, stream: Stream) -> None:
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
