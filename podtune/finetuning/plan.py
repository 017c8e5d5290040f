"""Everything about a run that can be checked and decided before any weights load."""

import math
from dataclasses import dataclass, replace
from typing import Sequence

from modelling import ModelConfig
from podtune.data.batches import Batches
from podtune.data.examples import Corpus, tokenise
from podtune.data.records import Record
from podtune.device import Device, choose_device
from podtune.errors import InputError
from podtune.files.source import ModelSource, open_model
from podtune.settings import FinetuneSettings

_DEFAULT_EPOCHS = 3
_DEFAULT_SEQUENCE_LENGTH = 512
_MICRO_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    given: FinetuneSettings
    device: Device
    source: ModelSource
    config: ModelConfig
    records: Sequence[Record]
    corpus: Corpus
    batches: Batches
    sequence_length: int

    @property
    def steps(self) -> int:
        epochs = self.given.epochs or _DEFAULT_EPOCHS
        return self.given.steps or epochs * self.batches.steps_per_epoch

    @property
    def micro_batch_size(self) -> int:
        rows = self.given.micro_batch_size or math.ceil(_MICRO_BATCH_TOKENS / self.sequence_length)
        return min(rows, self.given.batch_size)

    @property
    def settings(self) -> FinetuneSettings:
        """The given settings, with the choices that they left open filled in."""
        return replace(
            self.given,
            device=self.device.name,
            precision=self.device.precision,
            sequence_length=self.sequence_length,
            micro_batch_size=self.micro_batch_size,
            epochs=None if self.given.steps else self.given.epochs or _DEFAULT_EPOCHS,
        )


def make_plan(settings: FinetuneSettings, records: Sequence[Record]) -> Plan:
    device = choose_device(settings.device, settings.precision)
    source = open_model(settings.model, settings.revision, settings.tokenizer)
    config = device.model_config(source.hf_config, settings.tp, settings.dropout)
    length = settings.sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, config.max_positions)
    if length > config.max_positions:
        raise InputError(
            f"--sequence_length {length} is more than {settings.model} can take. "
            f"Give at most {config.max_positions}."
        )
    eos = source.eos_token_id if settings.append_eos else None
    corpus = tokenise(
        records, source.tokenizer, sequence_length=length, bos=source.bos_token_id, eos=eos
    )
    if not corpus.examples:
        raise InputError(
            f"{settings.data} has nothing to learn from. "
            "A record needs a text of two tokens or more, or a prompt and a completion."
        )
    batches = Batches(
        corpus.examples, batch_size=settings.batch_size, sequence_length=length, seed=settings.seed
    )
    return Plan(settings, device, source, config, records, corpus, batches, length)
