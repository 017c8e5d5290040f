"""Choose what a run starts from: a model, an adapter on one, or random weights."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

from modelling import (
    GPTJLMHeadModelTP,
    ModelConfig,
    adapter_shapes,
    checkpoint_shapes,
    initial_tensors,
)
from podtune.atomic import digest
from podtune.console import counted, printable, stderr, warn
from podtune.data.columns import Formats
from podtune.errors import InputError
from podtune.job import Job
from podtune.model_files.adapter import LoRAFlags, continued_lora, with_lora
from podtune.model_files.source import ModelSource
from podtune.model_files.tensor_files import ComputedTensors
from podtune.model_files.weights import Reader, Weights
from podtune.model_files.word_vectors import check_word_vectors, read_word_vectors
from podtune.training.checkpoints import RunState


class StartOptions(NamedTuple):
    """The flags that decide the starting weights, or that those are checked against."""

    seed: int
    from_scratch: bool
    word_vectors: Optional[str]
    encoding: Optional[str]
    resume: bool
    output: Optional[str]


def for_training(
    job: Job,
    start: StartOptions,
    lora: LoRAFlags,
    formats: Formats,
    earlier: Optional[RunState] = None,
) -> Job:
    """Return the job with its LoRA or random weights, and the formats that its results record.

    A run that resumes from `earlier` keeps the token rule that it began with.
    """
    config, bits = job.config, job.source.base_bits
    if lora.rank and job.source.location.adapter and (bits or 0) != config.weight_bits:
        kind, flag = (f"int{bits}", f"int{bits}") if bits else ("unrounded", "none")
        warn(
            f"{job.source.name} was trained beside {kind} weights, so this run starts from "
            f"another model. To start from that one, give --quantize {flag}."
        )
    # A full run needs the old rounding to merge its starting adapter.
    bits = (config.weight_bits or None) if lora.rank else bits
    source = replace(job.source, formats=formats, base_bits=bits)
    if earlier:
        source = source.under_rule(earlier.token_rule)
    if start.word_vectors and not start.resume:  # A checkpoint has no need of them.
        check_word_vectors(start.word_vectors, config.hidden_size, start.encoding)
    if lora.rank:
        _require_base_outside(start.output, Path(source.location.name))
        adapter = source.location.adapter
        config = continued_lora(lora, adapter, config) if adapter else with_lora(lora, config)
    draw = (lambda: _RandomWeights(source, config, start)) if start.from_scratch else None
    return replace(job, source=source, config=config, draw_weights=draw)


def initial_adapter(job: Job, seed: int, base_fingerprint: str) -> Reader:
    """Return a reader of the LoRA's first values: random, or those of the adapter in --model."""
    adapter = job.source.location.adapter
    if adapter is None:
        return initial_tensors(job.config, seed)
    adapter.require_own_base(lambda: base_fingerprint)
    return adapter.merger(job.config).factor


def describe_start(job: Job, start: StartOptions) -> Iterator[str]:
    (base, _, adapter), lora = job.source.location, job.config.lora
    whole = sum(map(math.prod, checkpoint_shapes(job.config).values()))
    if start.from_scratch:
        yield f"All {counted(whole, 'parameter')} start afresh, from --seed {start.seed}."
    elif lora:
        trained = sum(map(math.prod, adapter_shapes(job.config).values()))
        action = f"Continuing the adapter {adapter.name}" if adapter else "Training an adapter"
        yield (
            f"{action} of rank {lora.rank} and alpha {lora.alpha:g}: "
            f"{counted(trained, 'parameter')}, beside {whole:,} frozen ones in {base}."
        )
    elif adapter:
        yield (
            f"Merging the adapter {adapter.name} into {base}, and training every weight. "
            f"To go on training only the adapter, add --lora_rank {adapter.options.rank('')}."
        )


class _RandomWeights(Weights):
    """Weights drawn from the seed, with any word vectors written into the token embeddings."""

    def __init__(self, source: ModelSource, config: ModelConfig, start: StartOptions) -> None:
        source.require_embedded_vocabulary(config)
        draw, path, vectors = initial_tensors(config, start.seed), start.word_vectors, None
        super().__init__(source.name, [ComputedTensors(checkpoint_shapes(config), draw)], config)
        if path is not None:
            size, padding = config.hidden_size, config.padding_id
            vectors = read_word_vectors(path, size, source, padding, start.encoding)
            note = (
                f"{len(vectors.ids):,} of {counted(len(source.vocabulary), 'token')} start "
                f"from the {counted(vectors.words, 'word vector')} of {path}."
            )
            stderr.print(printable(note))
            # There are two tables where an encoder and a decoder do not share theirs.
            own = (n for n in GPTJLMHeadModelTP(config).parameters() if n.endswith("word.weight"))
            tables, write = [config.family.stored(n).names[0] for n in own], vectors.written_into
            self._changes = (lambda name, tensor: write(tensor) if name in tables else tensor,)
        self._fingerprint = digest([start.seed, vectors and vectors.digest()])

    def fingerprint(self) -> str:
        return self._fingerprint


def _require_base_outside(output: Optional[str], base: Path) -> None:
    if output and base.is_dir() and Path(output).resolve() in base.resolve().parents:
        raise InputError(
            f"An adapter needs its base model for good, but {base} lies in --output, where this "
            "run would replace it. Give another --output."
        )
