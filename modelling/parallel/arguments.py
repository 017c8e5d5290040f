"""Check the arguments that several split layers take."""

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
    """Wrap a function of a shape, or one that fills a tensor as those of `torch.nn.init` do."""
    if not callable(init_method):
        raise ValueError(f"init_method must be a function, not {init_method!r}.")

    def filled(shape: Shape) -> np.ndarray:
        tensor = torch.full(shape[::-1] if transposed else shape, torch.nan)
        result = init_method(tensor)
        whole = result if isinstance(result, torch.Tensor) else tensor
        if whole.isnan().any():
            raise ValueError(f"init_method did not fill its tensor of shape {tuple(tensor.shape)}.")
        return (whole.T if transposed else whole).detach().numpy()

    def draw(shape: Shape) -> np.ndarray:
        try:
            whole = np.asarray(init_method(shape))
        except (AttributeError, TypeError):  # only a call tells which kind a lambda is
            whole = filled(shape)
        if whole.shape != shape:
            raise ValueError(f"init_method was asked for the shape {shape}, not {whole.shape}.")
        return whole

    return draw
