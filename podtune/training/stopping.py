"""Decide whether a run ends before its last step, and ask the user's callback."""

from typing import Optional

from podtune.errors import Interrupted
from podtune.results import Callback, means_stop
from podtune.training.checkpoints import Checkpoint
from podtune.training.metrics import STOPPED, Line, as_line, read_metrics
from podtune.training.setup import Plan
from podtune.training.validations import Validations

PATIENCE, CALLBACK = "patience", "callback"


def reason_to_stop(plan: Plan, line: Line, validations: Validations) -> Optional[str]:
    """Return what ends the run early at this line's step, if anything does."""
    if line["step"] >= plan.schedule.steps:
        return None
    if line.get(STOPPED):
        return CALLBACK
    is_spent = plan.patience is not None and validations.without_gain >= plan.patience
    return PATIENCE if is_spent and "eval_loss" in line else None


def earlier_stop(plan: Plan, checkpoint: Optional[Checkpoint]) -> Optional[str]:
    """Return what ends the run at this checkpoint. A new length overrules a callback."""
    if checkpoint is None:
        return None
    lines = read_metrics(checkpoint.folder)
    last = lines[-1] if checkpoint.state.steps == plan.schedule.steps else {**lines[-1], STOPPED: 0}
    return reason_to_stop(plan, last, Validations(lines))


class Listener:
    """Calls a callback, and holds back what that raises until the step has been saved."""

    def __init__(self, callback: Optional[Callback]) -> None:
        self._callback = callback
        self.error: Optional[BaseException] = None

    def wants_to_stop(self, metrics: Line) -> bool:
        try:
            return self._callback is not None and means_stop(self._callback(as_line(metrics)))
        except Interrupted:  # A second signal.
            raise
        except BaseException as error:
            self.error = error
            return False
