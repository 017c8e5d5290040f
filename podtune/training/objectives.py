"""What a run optimises: the likelihood of its examples, or by DPO the preferences in its pairs."""

import math
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

import numpy as np

from podtune.data.batches import Batch
from podtune.data.pair_batches import PairBatches
from podtune.evaluation import Evaluator
from podtune.programs.preference import TIE, Preference
from podtune.programs.training import StepResult, TrainingProgram
from podtune.progress import Progress
from podtune.training.checkpoints import RunState
from podtune.training.metrics import Line
from podtune.training.setup import Plan

_AfterBatch = Callable[[int], Any]  # It is given the number of batches done.
_ROWS_AT_ONCE = 8
_PROGRESS_LINES = 5


class Likelihood:
    preference = None
    needs_starting_model = False

    def __init__(self, plan: Plan) -> None:
        self._plan, held_out = plan, plan.data.validation
        self._evaluator = None if held_out is None else Evaluator(held_out, plan.batch_size)
        self.validation_batches = len(self._evaluator or ())

    def study(self, program: TrainingProgram) -> None:
        """There is nothing to learn from the starting model."""

    def step(self, program: TrainingProgram, number: int, rate: float) -> Tuple[Batch, StepResult]:
        batch = self._plan.batches.at(number)
        return batch, program.step(batch, number, rate)

    def validate(self, program: TrainingProgram, after_batch: _AfterBatch) -> Line:
        assert self._evaluator
        scores = self._evaluator.score(program, after_batch)
        return {"eval_loss": scores.loss, "eval_exact_match": scores.exact_match}


class DirectPreference:
    """The reference is the model at step 0. All that a run needs of it is a number for each pair.

    That number, a gap, is the chosen answer's log-probability less the rejected one's.
    """

    def __init__(self, plan: Plan, state: RunState) -> None:
        batches, held_out, steps = plan.batches, plan.data.validation, plan.schedule.steps
        assert isinstance(batches, PairBatches)
        self._batches, self._beta = batches, plan.dpo_beta
        # Each example has a token or more.
        self.preference = Preference(self._beta, min(plan.batch_size, batches.row_length // 2))
        first_epoch = range(1, min(steps, batches.steps_per_epoch) + 1)
        used = np.concatenate([batches.numbers_at(step) for step in first_epoch])
        self._stored = state.counters.setdefault("reference_gaps", {})
        size = max(_ROWS_AT_ONCE, plan.job.choices.micro_batch_size * plan.workload.dp)
        self._sets = {"data": _PairSet(batches, used, self._stored.get("data"), size)}
        self.validation_batches = 0
        if held_out is not None:
            every = PairBatches(held_out, batch_size=1, row_length=batches.row_length, seed=0)
            known = self._stored.get("eval_data")
            self._sets["eval_data"] = _PairSet(every, np.arange(every.pairs), known, size)
            self.validation_batches = len(self._sets["eval_data"].chunks(is_known_too=True))

    @property
    def needs_starting_model(self) -> bool:
        """A run scores only the pairs that it will use, so a longer one may need more."""
        return any(pairs.chunks(is_known_too=False) for pairs in self._sets.values())

    def study(self, program: TrainingProgram) -> None:
        """Score the pairs that lack a reference, with the starting model in the program."""
        for name, pairs in self._sets.items():
            chunks = pairs.chunks(is_known_too=False)
            with Progress("Scoring the reference", len(chunks), lines=_PROGRESS_LINES) as progress:
                for numbers, gaps in pairs.gaps(program, chunks, progress.show):
                    pairs.reference[numbers] = gaps
            self._stored[name] = [None if math.isnan(x) else x for x in pairs.reference.tolist()]

    def step(self, program: TrainingProgram, number: int, rate: float) -> Tuple[Batch, StepResult]:
        batches = self._batches
        batch, numbers = batches.filled(batches.rows_of(batches.numbers_at(number)))
        reference = np.where(numbers >= 0, self._sets["data"].reference[numbers], 0)
        return batch, program.step(batch, number, rate, reference)

    def validate(self, program: TrainingProgram, after_batch: _AfterBatch) -> Line:
        pairs = self._sets["eval_data"]
        found = pairs.gaps(program, pairs.chunks(is_known_too=True), after_batch)
        margins = self._beta * np.concatenate([gaps - pairs.reference[at] for at, gaps in found])
        with np.errstate(invalid="ignore"):  # A model that has diverged is reported elsewhere.
            means = np.logaddexp(0, -margins).mean(), margins.mean(), (margins > TIE).mean()
        return dict(zip(("eval_loss", "eval_margin", "eval_accuracy"), map(float, means)))


Objective = Union[Likelihood, DirectPreference]


def objective_of(plan: Plan, state: RunState) -> Objective:
    return DirectPreference(plan, state) if plan.data.whole.is_paired else Likelihood(plan)


class _PairSet:
    """Some pairs of a corpus, and the reference's gap for each, which is NaN until it is known."""

    def __init__(
        self, batches: PairBatches, used: np.ndarray, known: Optional[List[Any]], rows_at_once: int
    ) -> None:
        self._batches, self._used, self._rows_at_once = batches, np.sort(used), rows_at_once
        self.reference = np.array(known or [None] * batches.pairs, float)

    def chunks(self, is_known_too: bool) -> List[List[np.ndarray]]:
        numbers, size = self._used, self._rows_at_once
        rows = self._batches.rows_of(numbers[is_known_too | np.isnan(self.reference[numbers])])
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def gaps(
        self, program: TrainingProgram, chunks: List[List[np.ndarray]], after_batch: _AfterBatch
    ) -> Iterator[Tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of some pairs at a time, and their gaps under the program's weights."""
        for done, rows in enumerate(chunks, 1):
            batch = self._batches.filled(rows).batch
            for numbers, segments, losses in zip(rows, batch.segments, program.score(batch).losses):
                chosen, rejected = np.bincount(segments, losses)[1:].reshape(-1, 2).T
                yield numbers, rejected - chosen
            after_batch(done)
