"""Choose what a run starts from: a model, an adapter on one, or random weights."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Dict, Iterator, NamedTuple, Optional, Tuple

import torch

from modelling import (
    GPTJLMHeadModelTP,
    ModelConfig,
    checkpoint_shapes,
    initial_tensors,
    trained_shapes,
)
from modelling.families.family import HEAD, HEAD_BIAS
from modelling.lora import TOKEN_ROWS
from modelling.quantization import Rounding
from podtune.atomic import digest
from podtune.console import counted, printable, stderr, warn
from podtune.data.columns import Formats
from podtune.errors import InputError
from podtune.job import Job
from podtune.model_files.adapter import LoRAFlags, continued_lora, with_lora, with_tokens
from podtune.model_files.new_rows import table_names
from podtune.model_files.new_tokens import (
    as_flags,
    grown,
    list_tokens,
    missing_markers,
    with_new_tokens,
)
from podtune.model_files.source import ModelSource
from podtune.model_files.tensor_files import ComputedTensors
from podtune.model_files.weights import Reader, Weights
from podtune.model_files.word_vectors import check_word_vectors, read_word_vectors
from podtune.training.checkpoints import RunState

#: In a run's fingerprints, if it began with tokens to learn.
NEW_TOKENS = "new_tokens"


class StartOptions(NamedTuple):
    """The flags that decide the starting weights, or that those are checked against."""

    seed: int
    from_scratch: bool
    word_vectors: Optional[str]
    encoding: Optional[str]
    resume: bool
    output: Optional[str]
    add_tokens: Tuple[str, ...] = ()
    tokenizer: Optional[str] = None
    chat_template: Optional[str] = None


def for_training(
    job: Job,
    start: StartOptions,
    lora: LoRAFlags,
    formats: Formats,
    earlier: Optional[RunState] = None,
) -> Job:
    """Return the job with its new tokens, its LoRA or random weights, and its results' formats.

    A run that resumes from `earlier` keeps the token rule and the rounding that it began with.
    """
    config, rounding = job.source.rounded_as_before(job.config), job.source.base_rounding
    if earlier and config.weight_bits and not config.reads_codes:
        config = config.rounded(Rounding(config.weight_bits, earlier.rounding_rule))
    stored = job.source.stored_rounding
    was, now = rounding or stored, config.rounding or stored
    if lora.rank and job.source.location.adapter and (was and was.bits) != (now and now.bits):
        kind, flag = (f"int{was.bits}",) * 2 if was else ("unrounded", "none")
        warn(
            f"{job.source.name} was trained beside {kind} weights, so this run starts from "
            f"another model. To start from that one, give --quantize {flag}."
        )
    elif not (job.source.location.adapter or config.reads_codes):
        job.source.warn_of_rounding(config.weight_bits)
    # A full run needs the old rounding to merge its starting adapter.
    rounding = config.rounding if lora.rank else rounding
    source = replace(job.source, formats=formats, base_rounding=rounding)
    if earlier:
        source = source.under_rule(earlier.token_rule)
    if start.word_vectors and not start.resume:  # A checkpoint has no need of them.
        check_word_vectors(start.word_vectors, config.hidden_size, start.encoding)
    if lora.rank:
        _require_base_outside(start.output, Path(source.location.name))
    # Runs have not always learnt a larger tokenizer's tokens, and must go on as they began.
    if not earlier or start.add_tokens or NEW_TOKENS in earlier.fingerprints:
        source, config = learning_tokens(source, config, start)
    if lora.rank:
        source, config = learning_adapter(source, config, lora)
    draw = (lambda: _RandomWeights(source, config, start)) if start.from_scratch else None
    return replace(job, source=source, config=config, draw_weights=draw)


def learning_tokens(
    source: ModelSource, config: ModelConfig, start: StartOptions
) -> Tuple[ModelSource, ModelConfig]:
    source.take_chat_template(start.chat_template)  # Its markers become special tokens.
    is_other = start.tokenizer is not None
    options = {"other_tokenizer": is_other, "from_scratch": start.from_scratch}
    return with_new_tokens(source, config, start.add_tokens, seed=start.seed, **options)


def learning_adapter(
    source: ModelSource, config: ModelConfig, flags: LoRAFlags
) -> Tuple[ModelSource, ModelConfig]:
    """Add a new LoRA or that of the source's adapter, which also trains the new tokens' rows."""
    adapter = source.location.adapter
    if adapter:  # Rows alone cannot say that a table was cut.
        source, config = grown(source, config, adapter.tables.base.vocab_size)
    config = continued_lora(flags, adapter, config) if adapter else with_lora(flags, config)
    stored = ModelConfig.from_hf(source.stored_config or source.hf_config)
    return source, with_tokens(config, source.new_rows.ids, stored.vocab_size)


def initial_adapter(job: Job, seed: int, base_fingerprint: str) -> Reader:
    """Return a reader of the LoRA's first values: random, or those of the adapter in --model."""
    adapter = job.source.location.adapter
    if adapter:
        adapter.require_own_base(lambda: base_fingerprint)
    factor = adapter.merger(job.config).factor if adapter else initial_tensors(job.config, seed)
    tables = _initial_tables(job)
    return lambda name: tables[name] if name in tables else factor(name)


def start_fingerprint(job: Job) -> str:
    """Checksum the model that a run starts from, with any adapter that it goes on training."""
    name, repository, adapter = job.source.location
    # A built-in model never changes, but its weights' last bits vary with the processor.
    base = job.fingerprint if repository or (adapter and not job.config.lora) else name
    return digest([base, adapter and job.config.lora and adapter.fingerprint()])


def _initial_tables(job: Job) -> Dict[str, torch.Tensor]:
    """Return what LoRA trains of the embeddings and the head."""
    config, adapter = job.config, job.source.location.adapter
    assert config.lora
    weights = base = job.open_weights()
    if adapter:
        weights = base.changed(adapter.merger(config).merge_tables)
    weights, tokens = job.source.with_new_rows(weights, config), list(config.lora.tokens)
    tables, owners = {}, table_names(config)
    if config.head_bias:
        owners[config.stored(HEAD_BIAS).names[0]] = HEAD_BIAS
    for name, owner in owners.items():
        if config.trains(owner):
            tables[name] = weights.read(name)
            continue
        has_rows = owner != HEAD_BIAS and bool(tokens)
        if has_rows:
            tables[name[: -len("weight")] + TOKEN_ROWS] = weights.read(name)[tokens]
        if adapter and adapter.tables.replaces_frozen:
            # PEFT may have stored the base's values in half precision.
            is_same = weights.read(name).isclose(base.read(name).float(), rtol=2**-7, atol=1e-6)
            is_same[tokens if has_rows else []] = True
            if not is_same.all():
                raise InputError(
                    f"{adapter.name} can be run, but not trained further: it holds a frozen "
                    f"{name} that is not its base's. To train a new adapter on top, first merge "
                    f"this one: podtune convert --model {adapter.name} --output FOLDER."
                )
    return tables


def describe_start(job: Job, start: StartOptions) -> Iterator[str]:
    (base, _, adapter), lora = job.source.location, job.config.lora
    whole = sum(map(math.prod, checkpoint_shapes(job.config).values()))
    if fresh := sorted(job.source.new_rows.fresh):
        yield (
            f"Adding {counted(len(fresh), 'token')} from id {fresh[0]:,} on, in an embedding of "
            f"{job.config.vocab_size:,} rows: {list_tokens(job.source.tokenizer, fresh)}."
        )
    if start.chat_template and (markers := missing_markers(job.source)):
        yield f"The chat template's markers are not tokens. To add them, give {as_flags(markers)}"
    if start.from_scratch:
        yield f"All {counted(whole, 'parameter')} start afresh, from --seed {start.seed}."
    elif lora:
        shapes = trained_shapes(job.config)
        trained = sum(map(math.prod, shapes.values()))
        frozen = sum(
            math.prod(s) for n, s in checkpoint_shapes(job.config).items() if n not in shapes
        )
        action = f"Continuing the adapter {adapter.name}" if adapter else "Training an adapter"
        yield (
            f"{action} of rank {lora.rank} and alpha {lora.alpha:g}: "
            f"{counted(trained, 'parameter')}, beside {frozen:,} frozen ones in {base}."
        )
        yield from _describe_tables(job.config)
    elif adapter:
        yield (
            f"Merging the adapter {adapter.name} into {base}, and training every weight. "
            f"To go on training only the adapter, add --lora_rank {adapter.options.rank('')}."
        )


def _describe_tables(config: ModelConfig) -> Iterator[str]:
    assert config.lora
    kinds = {table: "head" if table == HEAD else "embedding" for table in config.tables}
    for is_whole, part in ((True, "all"), (False, counted(len(config.lora.tokens), "row"))):
        names = dict.fromkeys(kinds[t] for t in kinds if config.trains(t) == is_whole)
        if names and (is_whole or config.lora.tokens):
            yield f"That includes {part} of the {' and the '.join(names)}."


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
