"""Follow a run's validations: which was best, and how many have since brought no gain."""

import math
from typing import Iterable, Optional

from podtune.training.metrics import INITIAL, Line


class Validations:
    """All of this follows from the lines of `metrics.jsonl`, so a resume needs nothing else."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.best: Optional[Line] = None  # The first step with the lowest loss.
        self.without_gain = 0  # In a row. The loss before training counts as one to beat.
        self._lowest = math.inf
        for line in lines:
            self.add(line)

    @property
    def best_step(self) -> Optional[int]:
        return None if self.best is None else self.best["step"]

    def add(self, line: Line) -> None:
        if line.get(f"{INITIAL}eval_loss") is not None:
            self._lowest = line[f"{INITIAL}eval_loss"]
        if "eval_loss" not in line:
            return
        loss = math.inf if line["eval_loss"] is None else line["eval_loss"]
        if loss < (self.best["eval_loss"] if self.best else math.inf):
            self.best = line
        self.without_gain = 0 if loss < self._lowest else self.without_gain + 1
        self._lowest = min(self._lowest, loss)
