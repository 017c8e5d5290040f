"""`Plan`: everything about a run that is decided and checked before any weights load."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Optional, Union

from podtune.data.batches import Batches
from podtune.data.corpus import Corpus
from podtune.data.pair_batches import PairBatches, row_length
from podtune.data.splits import VALIDATING
from podtune.errors import InputError
from podtune.job import Job
from podtune.planning.needs import require_disk_space
from podtune.planning.workload import Workload
from podtune.programs.training import AdamW
from podtune.sources import Source
from podtune.training.run_folder import RunFolder
from podtune.training.start import StartOptions

_MOST_DEFAULT_VALIDATIONS = 10


@dataclass(frozen=True)
class Schedule:
    kind: str  # constant, linear or cosine
    peak: float
    warmup_steps: int
    steps: int

    def rate(self, step: int) -> float:
        """Return the rate of a step counted from 1. As in Transformers, a warm-up starts at 0."""
        done = step - 1
        if done < self.warmup_steps:
            return self.peak * (done / self.warmup_steps)
        progress = (done - self.warmup_steps) / (self.steps - self.warmup_steps)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.peak * {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[self.kind]


class Data(NamedTuple):
    path: Source
    eval_path: Optional[Source]
    whole: Corpus  # All of `path`, including any part that is held out.
    training: Corpus
    validation: Optional[Corpus]

    @property
    def sequence_length(self) -> int:
        return self.whole.sequence_length


def read_data(
    job: Job, path: Source, eval_path: Optional[Source], eval_fraction: Optional[float], seed: int
) -> Data:
    """Tokenise the training data, and hold out a fraction of it or read the validation data."""
    whole = job.read_data(path)
    if eval_fraction:
        return Data(path, eval_path, whole, *whole.hold_out(eval_fraction, seed))
    validation = (
        job.read_data(eval_path, flag="--eval_data", splits=VALIDATING) if eval_path else None
    )
    if validation is not None and validation.is_paired != whole.is_paired:
        paired, other = ("--data", "--eval_data") if whole.is_paired else ("--eval_data", "--data")
        raise InputError(
            f'{paired} has "chosen" and "rejected" answers, but {other} has not. A run validates '
            "on the kind of data that it learns from."
        )
    return Data(path, eval_path, whole, whole, validation)


def batches_of(data: Data, batch_size: int, seed: int, pieces: int) -> Union[Batches, PairBatches]:
    """`batch_size` counts rows, or else pairs. Attention splits each row into `pieces`."""
    corpus = data.training
    if not corpus.is_paired:
        return Batches(
            corpus, batch_size=batch_size, sequence_length=data.sequence_length, seed=seed
        )
    length = row_length([corpus] if data.validation is None else [corpus, data.validation], pieces)
    return PairBatches(corpus, batch_size=batch_size, row_length=length, seed=seed)


@dataclass(frozen=True)
class Plan:
    job: Job
    start: StartOptions
    data: Data
    batches: Union[Batches, PairBatches]
    batch_size: int
    schedule: Schedule
    optimiser: AdamW
    save_every: Optional[int]  # None: by the clock.
    eval_every: Optional[int]  # None: see `validation_interval`.
    patience: Optional[int]
    dpo_beta: float = 0.1

    @cached_property
    def workload(self) -> Workload:
        """The job's sizes and layout, with no choice left open."""
        choices = self.job.choices
        return self.job.workload(
            "finetune",
            sequence_length=self.batches.row_length,
            offload=choices.offload,
            recompute=choices.recompute,
            micro_batch_size=choices.micro_batch_size,
            micro_batches_per_pass=choices.micro_batches_per_pass,
        )

    @property
    def validation_interval(self) -> int:
        """The steps between validations: by default an epoch, or several in a long run."""
        epoch = self.batches.steps_per_epoch
        epochs = math.ceil(self.schedule.steps / (epoch * _MOST_DEFAULT_VALIDATIONS))
        return self.eval_every or epochs * epoch

    def validates_after(self, step: int, stops: bool = False) -> bool:
        is_due = stops or step == self.schedule.steps or step % self.validation_interval == 0
        return is_due and self.data.validation is not None


def require_space(plan: Plan, folder: RunFolder, steps_done: int) -> None:
    """Raise unless the disk has room for the model and for the checkpoints still to come."""
    steps, every = plan.schedule.steps, plan.save_every or 1  # The clock may save at any step.
    saves = math.ceil(steps / every) - steps_done // every if steps_done < steps else 0
    # An old checkpoint is removed only after a new one is complete.
    growth = max(1, folder.options.keep_checkpoints + 1 - len(folder.store.folders()))
    room = plan.job.machine(folder.store.path).free
    require_disk_space(plan.workload, room, folder.options.output, min(saves, growth))
