"""Checks on what the layers are given, shared so that they all say the same."""

from typing import Any, Callable

import numpy as np
import torch

from .parameter import InitMethod, Shape


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, (int, np.integer)) or size < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {size!r}.")


def check_fusing(sequence_parallel: bool, fuse_sequence_parallel: bool) -> None:
    if fuse_sequence_parallel and not sequence_parallel:
        raise ValueError("fuse_sequence_parallel=True needs sequence_parallel=True.")


def initialiser(init_method: Callable[..., Any], transposed: bool = False) -> InitMethod:
    """From a function of a shape, or one of `torch.nn.init`, which fills PyTorch's layout."""
    origin = getattr(getattr(init_method, "func", init_method), "__module__", None)

    def draw(shape: Shape) -> np.ndarray:
        if origin == torch.nn.init.__name__:
            whole = init_method(torch.empty(shape[::-1] if transposed else shape)).numpy()
            return whole.T if transposed else whole
        whole = np.asarray(init_method(shape))
        if whole.shape != shape:
            raise ValueError(f"init_method was asked for the shape {shape}, not {whole.shape}.")
        return whole

    return draw
