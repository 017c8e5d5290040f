"""Spare a process of our own the collector's walks over PyTorch's and Transformers' objects."""

import atexit
import gc


def collect_less() -> None:
    """Full collections find next to nothing, and cost a short command a third of its time."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)
    atexit.register(gc.freeze)
