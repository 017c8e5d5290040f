"""Move a run's weights and optimiser moments between its program and its files.

Tensors are whole, under their Hugging Face names, and pass one at a time. The program spans the
processes, but only the first has the files.
"""

import fnmatch
import json
import math
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Optional, Sequence, Tuple

import torch

from modelling import ModelConfig, checkpoint_shapes, trained_shapes
from podtune.distributed.cluster import Cluster
from podtune.errors import InputError
from podtune.job import Job
from podtune.model_files import adapter, record
from podtune.model_files.adapter_options import AdapterOptions
from podtune.model_files.export import export_model, export_weights, write_generation_config
from podtune.model_files.merging import Merger
from podtune.model_files.peft_layout import PeftLayout
from podtune.model_files.tensor_files import ComputedTensors, open_safetensors
from podtune.model_files.tokenizer import write_tokenizer
from podtune.model_files.weights import Reader
from podtune.programs.training import TrainingProgram
from podtune.training.checkpoints import Checkpoint, RunState
from podtune.training.run_folder import ADAPTER, MODEL, RunFolder

Stream = Iterator[Tuple[str, torch.Tensor]]
_NamedTensors = Iterable[Tuple[str, torch.Tensor]]

_KINDS = ("weights", "first_moments", "second_moments")
# In a folder of their own, since some loaders take every safetensors file beside config.json.
_MOMENT_FILES = {kind: f"optimiser/{kind}.safetensors" for kind in _KINDS[1:]}
_FLOAT32_BYTES = 4


class ModelState:
    """A program's tensors. With LoRA, the base stays in its own files and is never saved."""

    def __init__(self, job: Job, program: TrainingProgram) -> None:
        self._job, self.program = job, program
        # What even a full run leaves as it is, such as BART's final_logits_bias.
        self._untrained: Dict[str, torch.Tensor] = {}

    def load(self, read: Reader) -> None:
        """Fill in the model's own weights, which with LoRA are only the frozen ones."""
        config = self._job.config
        if config.lora:
            self.program.load(read, kind="frozen")
            return
        trained = trained_shapes(config)
        names = (name for name in checkpoint_shapes(config) if name not in trained)
        self._untrained = {name: read(name).clone() for name in names}
        self.program.load(self._untrained.__getitem__, kind="frozen")
        self.program.load(read, kind="weights")

    def restore(self, checkpoint: Optional[Checkpoint], state: RunState) -> None:
        """Fill in the tensors of the first process's checkpoint."""
        job, program = self._job, self.program
        load_weights = program.load if job.config.lora else self.load
        load_weights(_shared_reader(job, checkpoint, "weights"))
        for kind in _MOMENT_FILES if state.step < state.steps else ():
            program.load(_shared_reader(job, checkpoint, kind), kind=kind)
        program.counters = {**program.counters, **state.counters}

    def save(self, folder: RunFolder, state: RunState, check: Callable[[Stream], Stream]) -> None:
        """Add a checkpoint. The weights pass through `check`, which may raise."""

        def write(weights: Stream, *moments: Stream) -> None:
            with folder.adding_checkpoint(state) as path:
                tensors = chain(check(weights), self._untrained.items())
                write_checkpoint(path, self._job, tensors, moments)

        state.counters.update(self.program.counters)
        write_on_first(self.program, self._job.cluster, _KINDS, write)

    def export(self, folder: RunFolder) -> None:
        """Write `model/`, and with LoRA first `adapter/`."""

        def write(weights: _NamedTensors) -> None:
            if self._job.config.lora:
                weights = list(weights)
                with folder.exporting(ADAPTER) as path:
                    _write_adapter(path, self._job, weights)
            with folder.exporting(MODEL) as path:
                tensors = chain(weights, self._untrained.items())
                write_model(path, self._job, tensors, folder.options.save_precision)

        write_on_first(self.program, self._job.cluster, ["weights"], write)

    def export_best(self, folder: RunFolder, check: Callable[[Stream], Stream]) -> None:
        """Write `best/`: a model, or with LoRA an adapter. The weights pass through `check`."""

        def write(weights: Stream) -> None:
            with folder.exporting_best() as path:
                tensors = chain(check(weights), self._untrained.items())
                if self._job.config.lora:
                    _write_adapter(path, self._job, tensors)
                else:
                    write_model(path, self._job, tensors, folder.options.save_precision)

        write_on_first(self.program, self._job.cluster, ["weights"], write)


def write_on_first(
    program: TrainingProgram, cluster: Cluster, kinds: Sequence[str], write: Callable[..., None]
) -> None:
    """Call `write` on the first process, with a stream of each kind to consume in that order."""
    streams = [program.tensors(kind=kind) for kind in kinds]

    def drain() -> None:  # Every process helps to gather each tensor, even after a failure.
        for _ in chain(*streams):
            pass

    def write_or_drain() -> None:
        try:
            write(*streams)
        except Exception:
            if cluster.count > 1:
                drain()
            raise

    if not cluster.is_first:
        drain()
    cluster.on_first(write_or_drain)


def write_checkpoint(
    folder: Path, job: Job, weights: _NamedTensors, moments: Sequence[Stream]
) -> None:
    if job.config.lora:
        _write_adapter(folder, job, weights)
    else:
        write_model(folder, job, weights, "float32")
    for file, stream in zip(_MOMENT_FILES.values(), moments):
        (folder / file).parent.mkdir(exist_ok=True)
        _write_safetensors(folder / file, trained_shapes(job.config), stream)


def write_model(folder: Path, job: Job, tensors: _NamedTensors, precision: str) -> None:
    """Write a whole model. With LoRA, `tensors` are the adapter's, to be merged into the base."""
    source, config = job.source, job.config
    if config.lora is None:
        export_model(folder, replace(source, base_rounding=None), config, tensors, precision)
        return
    factors = PeftLayout(config).tensors(dict(tensors))
    file = ComputedTensors({n: tuple(t.shape) for n, t in factors.items()}, factors.__getitem__)
    options = AdapterOptions("the adapter", _peft_config(job))
    merger = Merger("the adapter", source.location.name, options, file, config)
    base = job.open_weights()
    if base.fingerprint() != job.fingerprint:  # Days may have passed since the run read them.
        raise InputError(f"the weights of {source.location.name} have changed since the run began")
    merged = source.as_tuned_on(base).changed(merger.merge)
    export_weights(folder, source, config, merged, precision)


def _write_adapter(folder: Path, job: Job, tensors: _NamedTensors) -> None:
    source = job.source
    folder.mkdir(parents=True)
    stored = PeftLayout(job.config).tensors(dict(tensors))
    adapter.write_adapter_files(folder, _peft_config(job), stored)
    write_tokenizer(source.tokenizer, folder)
    write_generation_config(folder, source, job.config)
    base = record.Record(source.formats, job.fingerprint, source.hf_config)
    record.write_record(folder, base._replace(base_rounding=source.base_rounding))


def _peft_config(job: Job) -> Dict[str, Any]:
    modules = adapter.adapted_modules(job.config)
    return adapter.peft_config(job.config, modules, job.source.reference)


def _write_safetensors(path: Path, shapes: Mapping[str, Tuple[int, ...]], stream: Stream) -> None:
    """Write a tensor at a time. The library would need them all in memory at once."""
    spans, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + _FLOAT32_BYTES * math.prod(shape)
        spans[name] = (start, end)
    entries = {n: {"dtype": "F32", "shape": shapes[n], "data_offsets": spans[n]} for n in shapes}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in stream:
            file.seek(data_start + spans[name][0])
            file.write(tensor.contiguous().numpy().astype("<f4", copy=False).data)


def _shared_reader(job: Job, checkpoint: Optional[Checkpoint], kind: str) -> Reader:
    """Return a reader that broadcasts. Every process must ask for the same tensors in turn."""
    cluster = job.cluster
    reader = cluster.on_all(lambda: checkpoint and _reader(checkpoint, kind, job.config))
    return lambda name: cluster.share(cluster.on_all(lambda: reader and reader(name)))


def _reader(checkpoint: Checkpoint, kind: str, config: ModelConfig) -> Reader:
    if kind in _MOMENT_FILES:
        files = [_MOMENT_FILES[kind]]
    elif adapter.TENSORS in checkpoint.files:
        return PeftLayout(config).reader(open_safetensors(checkpoint.folder / adapter.TENSORS))
    else:
        files = fnmatch.filter(checkpoint.files, "model*.safetensors")
    opened = [open_safetensors(checkpoint.folder / file) for file in files]
    holders = {name: file for file in opened for name in file.shapes}
    return lambda name: holders[name].read(name)


def saved_config(checkpoint: Checkpoint) -> Dict[str, Any]:
    """Return the model's config.json. An adapter's folder has it inside its record."""
    if adapter.TENSORS in checkpoint.files:
        return json.loads((checkpoint.folder / record.FILE).read_bytes())["base_config"]
    return json.loads((checkpoint.folder / "config.json").read_bytes())
