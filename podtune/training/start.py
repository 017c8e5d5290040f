"""What a run starts from: a model, an adapter on one, or random weights."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Protocol

import torch

from modelling import (
    GPTJLMHeadModelTP,
    ModelConfig,
    adapter_shapes,
    checkpoint_shapes,
    initial_tensors,
    trained_shapes,
)
from podtune.atomic import digest
from podtune.console import counted, printable, stderr
from podtune.data.columns import Formats
from podtune.errors import InputError
from podtune.job import lora_flags
from podtune.model_files.adapter import continued_lora, with_lora
from podtune.model_files.source import ModelSource
from podtune.model_files.tensor_files import ComputedTensors
from podtune.model_files.weights import Reader, Weights
from podtune.model_files.word_vectors import WordVectors, check_word_vectors, read_word_vectors
from podtune.settings import FinetuneSettings


class _Program(Protocol):
    def load(self, read: Reader, kind: str) -> None: ...


def find_start(settings: FinetuneSettings, source: ModelSource, config: ModelConfig) -> "Start":
    """Checks all that can be known without reading the model's weights."""
    if settings.word_vectors and not settings.resume:  # A checkpoint has no need of them.
        check_word_vectors(settings.word_vectors, config.hidden_size, settings.encoding)
    if settings.lora_rank:
        _require_lasting_base(settings, source)
        adapter = source.location.adapter
        lora = lora_flags(settings)
        config = continued_lora(lora, adapter, config) if adapter else with_lora(lora, config)
    formats = Formats(settings.prompt_format, settings.completion_format, settings.skip_rows)
    return Start(settings, replace(source, formats=formats), config)


class Start:
    """With LoRA, the base model stays in its own files, and a run saves only the adapter."""

    def __init__(
        self, settings: FinetuneSettings, source: ModelSource, config: ModelConfig
    ) -> None:
        self._settings, self.source, self.config = settings, source, config
        self._fingerprint: Optional[str] = None
        #: What even a full run leaves as it is, such as BART's final_logits_bias, once loaded.
        self.untrained: Dict[str, torch.Tensor] = {}

    @property
    def notes(self) -> List[str]:
        return list(self._notes())

    def fingerprint(self) -> str:
        """Of the weights at the start. With LoRA, of the frozen ones."""
        if self._fingerprint is None and self._settings.from_scratch:
            vectors = self._word_vectors
            self._fingerprint = digest([self._settings.seed, vectors and vectors.digest()])
        elif self._fingerprint is None:
            self._fingerprint = self._weights().fingerprint()
        return self._fingerprint

    def load_into(self, program: _Program) -> None:
        config, adapter = self.config, self.source.location.adapter
        if config.lora is None:
            with self._weights().reading("Loading weights") as read:
                self.load_frozen(program, read)
                program.load(read, kind="weights")
            return
        if adapter:
            adapter.require_own_base(self.fingerprint)
        seed = self._settings.seed
        read = adapter.merger(config).factor if adapter else initial_tensors(config, seed)
        self.load_frozen(program, read)
        program.load(read, kind="weights")

    def load_frozen(self, program: _Program, read_saved: Reader) -> None:
        """`read_saved` gives a checkpoint's weights, which with LoRA lack the frozen ones."""
        if self.config.lora:
            with self._weights().reading("Loading weights") as read:
                program.load(read, kind="frozen")
            return
        trained = trained_shapes(self.config)
        names = (name for name in checkpoint_shapes(self.config) if name not in trained)
        self.untrained = {name: read_saved(name).clone() for name in names}
        program.load(self.untrained.__getitem__, kind="frozen")

    def require_same_base(self, fingerprint: str, checkpoint: Path) -> None:
        could_change = self.config.lora and self.source.location.repository
        if could_change and self.fingerprint() != fingerprint:
            raise InputError(
                f"Cannot resume {checkpoint}: it holds only an adapter, and "
                f"{self.source.location.name} now has other weights than those that it was trained "
                "on. Put them back, or name the original with --model or --revision. The "
                "checkpoint's adapter_config.json records which it was."
            )

    def unchanged_base(self) -> Weights:
        """Days may have passed since the run read these files."""
        weights = self._weights()
        if weights.fingerprint() != self.fingerprint():
            raise InputError(
                f"the weights of {self.source.location.name} have changed since the run began"
            )
        return weights

    def _weights(self) -> Weights:
        source, config = self.source, self.config
        if not self._settings.from_scratch:
            return source.base_weights(config) if config.lora else source.weights(config)
        source.require_embedded_vocabulary(config)
        draw = initial_tensors(config, self._settings.seed)
        weights = Weights(source.name, [ComputedTensors(checkpoint_shapes(config), draw)], config)
        vectors, tables = self._word_vectors, _token_tables(config)
        if vectors is None:
            return weights
        return weights.changed(lambda name, t: vectors.written_into(t) if name in tables else t)

    @cached_property
    def _word_vectors(self) -> Optional[WordVectors]:
        path, config = self._settings.word_vectors, self.config
        if path is None:
            return None
        self.source.require_embedded_vocabulary(config)
        vectors = read_word_vectors(
            path, config.hidden_size, self.source, config.padding_id, self._settings.encoding
        )
        stderr.print(
            printable(
                f"{len(vectors.ids):,} of {counted(len(self.source.vocabulary), 'token')} start "
                f"from the {counted(vectors.words, 'word vector')} of {path}."
            )
        )
        return vectors

    def _notes(self) -> Iterator[str]:
        settings, (base, _, adapter), lora = self._settings, self.source.location, self.config.lora
        whole = sum(map(math.prod, checkpoint_shapes(self.config).values()))
        if settings.from_scratch:
            yield f"All {counted(whole, 'parameter')} start afresh, from --seed {settings.seed}."
        elif lora:
            trained = sum(map(math.prod, adapter_shapes(self.config).values()))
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


def _token_tables(config: ModelConfig) -> List[str]:
    """One, or two where an encoder and a decoder do not share theirs."""
    tables = (n for n in GPTJLMHeadModelTP(config).parameters() if n.endswith("word.weight"))
    return [config.family.stored(name).names[0] for name in tables]


def _require_lasting_base(settings: FinetuneSettings, source: ModelSource) -> None:
    base, output = Path(source.location.name), settings.output
    if output and base.is_dir() and Path(output).resolve() in base.resolve().parents:
        raise InputError(
            f"An adapter needs its base model for good, but {base} lies in --output, where this "
            "run would replace it. Give another --output."
        )
