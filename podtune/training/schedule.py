"""The learning rate of each step."""

import math


def learning_rate(schedule: str, step: int, *, peak: float, warmup_steps: int, steps: int) -> float:
    """The rate of a step counted from 1. As in Transformers, a warm-up starts at exactly 0."""
    done = step - 1
    if done < warmup_steps:
        return peak * (done / warmup_steps)
    progress = (done - warmup_steps) / (steps - warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return peak * factors[schedule]
