"""Write a model as a folder that Transformers 4 and 5 load."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Tuple

import torch
from safetensors.torch import save_file

from modelling import ModelConfig, checkpoint_shapes
from modelling.layers.embeddings import sinusoids
from modelling.tensors import rounded_tensors
from podtune.errors import InputError
from podtune.model_files.record import Record, write_record
from podtune.model_files.source import ModelSource
from podtune.model_files.special_ids import as_value
from podtune.model_files.tensor_files import ROUNDED_FILE
from podtune.model_files.tokenizer import write_tokenizer
from podtune.model_files.weights import Weights

_SHARD_BYTES = 2**30  # Also the most that an export holds in memory, besides one tensor.
_SHARED_TABLE = "model.shared.weight"
_SOURCE_ONLY_KEYS = (
    *("_from_model_config", "_name_or_path", "auto_map"),
    *("is_split", "subfolder", "transformers_weights"),
)

_NamedTensors = Iterable[Tuple[str, torch.Tensor]]


def export_model(
    folder: Path,
    source: ModelSource,
    config: ModelConfig,
    tensors: _NamedTensors,
    precision: Optional[str],
    codes: Optional[_NamedTensors] = None,
) -> None:
    """Make the folder, and write the model there with the given tensors.

    Without a `precision`, each tensor keeps its own. `codes` are the config's quantised tensors,
    if they stand in for some of the others.
    """
    hf_config = {**source.hf_config, "architectures": [config.family.architecture]}
    hf_config.update(config.family.older_spelling(hf_config))
    folder.mkdir(parents=True)
    write_generation_config(folder, source, config)
    write_tokenizer(source.tokenizer, folder)
    rounding = None if codes is None else config.rounding
    write_record(
        folder, Record(source.formats, base_rounding=source.base_rounding, rounding=rounding)
    )
    sizes: Counter[torch.dtype] = Counter()
    floats = _in_precision(_with_redundant(source, config, tensors), precision, sizes)
    shards = _group_in_shards(itertools.chain(floats, codes or ()))
    _write_weights(folder, shards, ROUNDED_FILE if rounding else "model.safetensors")
    dtype = str(max(sizes, key=sizes.__getitem__)).rpartition(".")[2]
    hf_config.update(dtype=dtype, torch_dtype=dtype)  # The second is that of Transformers 4.
    _write_json(folder / "config.json", hf_config)


def write_generation_config(folder: Path, source: ModelSource, config: ModelConfig) -> None:
    """Write the model's own, with the tokens that podtune starts from and stops at."""
    ids = {"eos_token_id": as_value(source.eos_token_ids)}
    if config.encoder is None:  # An encoder-decoder would take it for its decoder's start.
        ids["bos_token_id"] = source.bos_token_id
    _write_json(folder / "generation_config.json", {**source.generation_config, **ids})


def export_weights(
    folder: Path,
    source: ModelSource,
    config: ModelConfig,
    weights: Weights,
    precision: Optional[str],
    codes: Optional[_NamedTensors] = None,
) -> None:
    """Call `export_model` with tensors that are read from files."""
    replaced = () if codes is None else rounded_tensors(config)
    with weights.reading("Writing the model") as read:
        # Copies, because the tensors of a pickle may overlap, and those of safetensors may not.
        tensors = (
            (name, read(name).clone(memory_format=torch.contiguous_format))
            for name in checkpoint_shapes(config)
            if name not in replaced
        )
        export_model(folder, source, config, tensors, precision, codes)


def _with_redundant(
    source: ModelSource, config: ModelConfig, tensors: _NamedTensors
) -> _NamedTensors:
    """Add what Transformers would report as missing: sinusoids, and copies of a shared table."""
    is_unused = config.family.is_stale(_SHARED_TABLE)
    is_expected = is_unused and source.hf_config.get("share_encoder_decoder_embeddings", True)
    older = config.family.older_spelling(source.hf_config)
    is_untied_in_4 = config.tied_head and older.get("tie_word_embeddings") is False
    for name, tensor in tensors:
        yield name, tensor
        if is_expected and name == config.stored("encoder.embeddings.word.weight").names[0]:
            yield _SHARED_TABLE, tensor.clone()
        if is_untied_in_4 and name == config.stored("embeddings.word.weight").names[0]:
            yield config.family.head, tensor.clone()
    for stack in ("encoder.", "") if config.sinusoidal_positions else ():
        table = torch.from_numpy(sinusoids(config.max_positions, config.hidden_size)).float()
        yield config.stored(f"{stack}embeddings.positions").names[0], table


def _in_precision(
    tensors: _NamedTensors, precision: Optional[str], sizes: "Counter[torch.dtype]"
) -> _NamedTensors:
    """Convert the tensors, and count the bytes of each type in `sizes`."""
    for name, tensor in tensors:
        tensor = _rounded(name, tensor, precision) if precision else tensor
        sizes[tensor.dtype] += tensor.nbytes
        yield name, tensor


def _group_in_shards(tensors: _NamedTensors) -> Iterator[Dict[str, torch.Tensor]]:
    """Yield each shard in the same dictionary, so that only one is ever in memory."""
    shard: Dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        tensor = tensor.contiguous()
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def _rounded(name: str, tensor: torch.Tensor, precision: str) -> torch.Tensor:
    rounded = tensor.to(getattr(torch, precision))
    if rounded is not tensor and rounded.isinf().any():
        overflowed = tensor[rounded.isinf() & tensor.isfinite()]
        if len(overflowed):
            raise InputError(
                f"{name} holds {float(overflowed[0]):g}, which overflows {precision}. "
                "Use --save_precision float32."
            )
    return rounded


def _write_weights(folder: Path, shards: Iterable[Dict[str, torch.Tensor]], whole: str) -> None:
    """Write the shards. If there is only one, it is named `whole`."""
    written: Dict[Path, List[str]] = {}
    total_size = 0
    for shard in shards:
        path = folder / f"{len(written)}.safetensors"
        save_file(shard, str(path), metadata={"format": "pt"})
        # safetensors makes its files private.
        shutil.copymode(folder / "generation_config.json", path)
        written[path] = list(shard)
        total_size += sum(tensor.nbytes for tensor in shard.values())
    _name_shards(folder, written, total_size, whole)


def _name_shards(folder: Path, written: Dict[Path, List[str]], total_size: int, whole: str) -> None:
    if len(written) == 1:
        next(iter(written)).rename(folder / whole)
        return
    weight_map: Dict[str, str] = {}
    for number, (path, names) in enumerate(written.items(), 1):
        file = f"{Path(whole).stem}-{number:05}-of-{len(written):05}.safetensors"
        path.rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / f"{whole}.index.json", index)


def _write_json(path: Path, content: Dict[str, Any]) -> None:
    kept = {key: value for key, value in content.items() if key not in _SOURCE_ONLY_KEYS}
    path.write_text(json.dumps(kept, indent=2, sort_keys=True) + "\n")
