"""Everything about a run that can be checked and decided before any weights load."""

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, Optional, Tuple
from modelling import ModelConfig
from podtune.training.start import Start, find_start
from podtune.distributed.cluster import Cluster
from podtune.data.batches import Batches
from podtune.data.corpus import Corpus, prepare
from podtune.data.records import DataOptions
from podtune.device import Device, device_of, scratch_root
from podtune.training.schedule import learning_rate
from podtune.model_files.source import open_model
from podtune.planning.choose import Choices, for_finetuning
from podtune.settings import FinetuneSettings


_DEFAULT_EPOCHS = 3
_MOST_DEFAULT_VALIDATIONS = 10


@dataclass(frozen=True)
class Plan:
    given: FinetuneSettings
    device: Device
    start: Start
    data: Corpus  # All of --data.
    training: Corpus
    validation: Optional[Corpus]
    batches: Batches
    choices: Choices

    @property
    def config(self) -> ModelConfig:
        return self.start.config

    @property
    def sequence_length(self) -> int:
        return self.data.sequence_length

    @property
    def steps(self) -> int:
        epochs = self.given.epochs or _DEFAULT_EPOCHS
        return self.given.steps or epochs * self.batches.steps_per_epoch

    @property
    def settings(self) -> FinetuneSettings:
        """The given settings, with the choices that they left open filled in."""
        lora = self.config.lora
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
            lora_alpha=lora.alpha if lora else None,
            lora_targets=lora.targets if lora else (),
        )

    @property
    def eval_every(self) -> int:
        epoch = self.batches.steps_per_epoch
        epochs = math.ceil(self.steps / (epoch * _MOST_DEFAULT_VALIDATIONS))
        return self.given.eval_every or epochs * epoch

    def validates_after(self, step: int) -> bool:
        return self.given.validates and (step == self.steps or step % self.eval_every == 0)

    def learning_rate(self, step: int, steps: int = 0) -> float:
        """The rate of a step in this run, or in one that had another number of `steps`."""
        return learning_rate(
            self.given.schedule,
            step,
            peak=self.given.peak_learning_rate,
            warmup_steps=self.given.warmup_steps,
            steps=steps or self.steps,
        )


def make_plan(settings: FinetuneSettings, cluster: Cluster, earlier: Mapping[str, Any]) -> Plan:
    """`earlier` has the resolved settings of the checkpoint that is resumed, if one is."""
    device, start = cluster.on_all(lambda: _open(settings))
    data, training, validation = cluster.on_all(lambda: _read(settings, start))
    config, length = start.config, data.sequence_length
    batches = Batches(
        training, batch_size=settings.batch_size, sequence_length=length, seed=settings.seed
    )
    wanted = _with_earlier_micro_batches(settings, device, earlier)
    choices = Choices(
        *cluster.on_first(
            lambda: for_finetuning(wanted, config, device, length, cluster.local_count)
        )
    )
    placed = cluster.on_all(lambda: device.with_offload(choices.offload, settings.scratch_dir))
    return Plan(settings, placed, start, data, training, validation, batches, choices)


def _open(settings: FinetuneSettings) -> Tuple[Device, Start]:
    device = device_of(settings)
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    config = device.model_config(
        source.hf_config,
        settings.tp,
        settings.dropout,
        settings.dp,
        settings.attention_serialisation,
        sequence_parallel=settings.sequence_parallel,
    )
    return device, find_start(settings, source, config)


def _read(settings: FinetuneSettings, start: Start) -> Tuple[Corpus, Corpus, Optional[Corpus]]:
    """All of --data, the part to train on, and what to validate on."""
    length = settings.row_length(start.config.max_positions)
    options, spec = DataOptions.from_flags(vars(settings)), start.source.token_spec(start.config)

    def read(path: str) -> Corpus:
        return prepare(path, options, spec, length, scratch_root(settings.scratch_dir))

    data = read(settings.data)
    if settings.eval_fraction:
        return (data, *data.hold_out(settings.eval_fraction, settings.seed))
    return data, data, read(settings.eval_data) if settings.eval_data else None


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
