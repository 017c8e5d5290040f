"""Everything about a run that can be checked and decided before any weights load."""

from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence, Tuple

from modelling import ModelConfig
from podtune.cluster import Cluster
from podtune.data.batches import Batches
from podtune.data.examples import Corpus, tokenise
from podtune.data.records import Record
from podtune.device import Device, choose_device
from podtune.errors import InputError
from podtune.files.source import ModelSource, open_model
from podtune.finetuning.schedule import learning_rate
from podtune.planning.choices import Choices, for_finetuning
from podtune.settings import FinetuneSettings

_DEFAULT_EPOCHS = 3
_DEFAULT_SEQUENCE_LENGTH = 512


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
    choices: Choices

    @property
    def steps(self) -> int:
        epochs = self.given.epochs or _DEFAULT_EPOCHS
        return self.given.steps or epochs * self.batches.steps_per_epoch

    @property
    def settings(self) -> FinetuneSettings:
        """The given settings, with the choices that they left open filled in."""
        return replace(
            self.given,
            device=self.device.name,
            precision=self.device.precision,
            offload=self.choices.offload,
            sequence_length=self.sequence_length,
            learning_rate=self.given.peak_learning_rate,
            micro_batch_size=self.choices.micro_batch_size,
            micro_batches_per_pass=self.choices.micro_batches_per_pass,
            recompute=self.choices.recompute,
            epochs=None if self.given.steps else self.given.epochs or _DEFAULT_EPOCHS,
        )

    def learning_rate(self, step: int, steps: int = 0) -> float:
        """The rate of a step in this run, or in one that had another number of `steps`."""
        return learning_rate(
            self.given.schedule,
            step,
            peak=self.given.peak_learning_rate,
            warmup_steps=self.given.warmup_steps,
            steps=steps or self.steps,
        )


def make_plan(
    settings: FinetuneSettings,
    records: Sequence[Record],
    cluster: Cluster,
    earlier: Mapping[str, Any],
) -> Plan:
    """`earlier` has the resolved settings of the checkpoint that is resumed, if one is."""
    device, source, config, length = cluster.on_all(lambda: _open(settings))
    corpus = cluster.on_all(lambda: _tokenise(settings, records, source, length))
    batches = Batches(
        corpus.examples, batch_size=settings.batch_size, sequence_length=length, seed=settings.seed
    )
    wanted = _with_earlier_micro_batches(settings, device, earlier)
    choices = Choices(
        *cluster.on_first(
            lambda: for_finetuning(wanted, config, device, length, cluster.local_count)
        )
    )
    placed = cluster.on_all(
        lambda: choose_device(device.name, device.precision, choices.offload, settings.scratch_dir)
    )
    return Plan(settings, placed, source, config, records, corpus, batches, length, choices)


def _open(settings: FinetuneSettings) -> Tuple[Device, ModelSource, ModelConfig, int]:
    device = choose_device(settings.device, settings.precision)
    source = open_model(settings.model, settings.revision, settings.tokenizer)
    config = device.model_config(
        source.hf_config,
        settings.tp,
        settings.dropout,
        settings.dp,
        settings.attention_serialisation,
    )
    length = settings.sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, config.max_positions)
    if length > config.max_positions:
        raise InputError(
            f"--sequence_length {length} is more than {settings.model} can take. "
            f"Give at most {config.max_positions}."
        )
    return device, source, config, length


def _tokenise(
    settings: FinetuneSettings, records: Sequence[Record], source: ModelSource, length: int
) -> Corpus:
    eos = source.eos_token_id if settings.append_eos else None
    corpus = tokenise(
        records, source.tokenizer, sequence_length=length, bos=source.bos_token_id, eos=eos
    )
    if not corpus.examples:
        raise InputError(
            f"{settings.data} has nothing to learn from. "
            "A record needs a text of two tokens or more, or a prompt and a completion."
        )
    return corpus


def _with_earlier_micro_batches(
    settings: FinetuneSettings, device: Device, earlier: Mapping[str, Any]
) -> FinetuneSettings:
    """Dropout masks and rounding depend on them, so they must not follow today's free memory."""
    is_same_layout = (
        [earlier.get(name) for name in ("tp", "dp", "device")]
        == [settings.tp, settings.dp, device.name]
        and settings.offload in ("auto", earlier["offload"])
        and settings.micro_batch_size in (None, earlier["micro_batch_size"])
    )
    if not is_same_layout:
        return settings
    return replace(
        settings,
        micro_batch_size=earlier["micro_batch_size"],
        micro_batches_per_pass=settings.micro_batches_per_pass or earlier["micro_batches_per_pass"],
    )
