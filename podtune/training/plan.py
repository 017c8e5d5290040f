"""Everything about a run that can be checked and decided before any weights load."""

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, Optional

from modelling import ModelConfig
from podtune.data.batches import Batches
from podtune.data.corpus import Corpus
from podtune.device import Device
from podtune.job import Job
from podtune.planning.choose import Choices
from podtune.settings import FinetuneSettings
from podtune.training.schedule import learning_rate
from podtune.training.start import Start, find_start

_DEFAULT_EPOCHS = 3
_MOST_DEFAULT_VALIDATIONS = 10


@dataclass(frozen=True)
class Plan:
    given: FinetuneSettings
    job: Job
    start: Start
    data: Corpus  # All of --data.
    training: Corpus
    validation: Optional[Corpus]
    batches: Batches

    @property
    def device(self) -> Device:
        return self.job.device

    @property
    def choices(self) -> Choices:
        return self.job.choices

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


def make_plan(settings: FinetuneSettings, job: Job, earlier: Mapping[str, Any]) -> Plan:
    """`earlier` has the resolved settings of the checkpoint that is resumed, if one is."""
    start = job.cluster.on_all(lambda: find_start(settings, job.source, job.config))
    job = replace(job, source=start.source, config=start.config)
    training = data = job.read_data(settings.data)
    validation = None
    if settings.eval_fraction:
        training, validation = data.hold_out(settings.eval_fraction, settings.seed)
    elif settings.eval_data:
        validation = job.read_data(settings.eval_data, flag="--eval_data")
    length = data.sequence_length
    batches = Batches(
        training, batch_size=settings.batch_size, sequence_length=length, seed=settings.seed
    )
    wanted = _with_earlier_micro_batches(settings, job.device, earlier)
    job = job.fit(
        "finetune",
        sequence_length=length,
        micro_batch_size=wanted.micro_batch_size,
        micro_batches_per_pass=wanted.micro_batches_per_pass,
    )
    return Plan(settings, job, start, data, training, validation, batches)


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
