"""Keeps weights that have blown up out of checkpoints and models."""

from typing import NoReturn

import numpy as np

from podtune.console import counted
from podtune.data.batches import Batch
from podtune.errors import DivergedError
from podtune.programs.training import TrainingProgram
from podtune.training.manifest import State
from podtune.training.plan import Plan
from podtune.training.tensors import Stream

_LONGEST_STREAK = 25  # So many skipped steps in a row blame the weights, not one odd batch.


def check_step(plan: Plan, state: State, program: TrainingProgram) -> None:
    step, streak, is_last = state.step, state.streak, state.step == state.steps
    # A short run cannot reach a long streak, but must not pass for a success either.
    if streak >= _LONGEST_STREAK or (is_last and streak >= step / 2):
        steps = counted(streak, "step")
        _stop(plan, state, f"the loss or gradients were not finite for {steps} in a row")
    if is_last:  # No later step will show what the last update did, so some of its rows must.
        rows = plan.choices.micro_batch_size * plan.given.dp
        batch = Batch(*(part[:rows] for part in plan.batches.at(step - streak) if part is not None))
        if not np.isfinite(program.score(batch).losses).all():
            _stop(plan, state, "the loss is not finite after the last update")


def checked(plan: Plan, state: State, weights: Stream) -> Stream:
    for name, tensor in weights:
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):  # Both carry a NaN on.
            _stop(plan, state, f"{name} is no longer finite")
        yield name, tensor


def _stop(plan: Plan, state: State, cause: str) -> NoReturn:
    is_exact = plan.device.precision == "float32"
    raise DivergedError(
        f"Stopped at step {state.step} without saving a model: {cause}. Lower --learning_rate or "
        f"add --warmup_steps{'' if is_exact else ', or use --precision float32'}. "
        "To use the same --output, add --overwrite true."
    )
