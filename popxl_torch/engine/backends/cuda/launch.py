"""Start a kernel of `jit`, which is imported only then, since Triton is optional."""

import functools
import importlib
from typing import Any, Dict, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ..protocol import Operand

HALVES = (torch.float16, torch.bfloat16)


class LaunchError(RuntimeError):
    """Triton could not compile or start a kernel. Its own error is the cause."""


class View(NamedTuple):
    """A tensor as a kernel gets it, so that `jit.access` can take any strides and keep bounds."""

    pointer: Tensor
    shape: Tuple[int, ...]
    strides: Tuple[int, ...]


def launch(name: str, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Run `name`, a module of `jit` and a function. The first argument is a tensor."""
    constants["enable_fp_fusion"] = True  # Triton's default changes with its release.
    if arguments[0].is_meta:
        trace(name, grid, arguments, constants)
        return
    kernel = find(name)
    try:
        with torch.cuda.device_of(arguments[0]):  # Triton takes the thread's current device.
            kernel[tuple(grid)](*views(arguments), **constants)
    except Exception as error:  # Triton compiles anew for sizes and strides that no trial had.
        raise LaunchError(
            f"The kernel {name} could not start on {arguments[0].device} ({summary(error)}). "
            '`--kernels plain`, or kernels="plain" in Python, does without it.'
        ) from error


def summary(error: BaseException) -> str:
    """Return an error's type and last line, which is where a compiler gives its reason."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"


@functools.lru_cache(maxsize=None)
def find(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.jit.{module}"), function)


def views(arguments: Sequence[Any]) -> Sequence[Any]:
    return [View(a, tuple(a.shape), a.stride()) if isinstance(a, Tensor) else a for a in arguments]


def trace(name: str, grid: Sequence[int], arguments: Sequence[Any], constants: Dict) -> None:
    """Issue one op that does nothing, so that a trace on `meta` shows all that a launch fixes."""
    tensors = [a for a in arguments if isinstance(a, Tensor)]
    scalars = [a for a in arguments if not isinstance(a, Tensor)]
    _traced_op()(name, tensors, repr((tuple(grid), scalars, constants)))


@functools.lru_cache(maxsize=None)
def _traced_op() -> Any:
    torch.library.define("popxl_torch::launch", "(str name, Tensor[] tensors, str scalars) -> ()")
    torch.library.impl("popxl_torch::launch", "Meta", lambda *arguments: None)
    return torch.ops.popxl_torch.launch


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, least: int = 1) -> int:
    """Round up to a power of two, which every side of a Triton block is."""
    return max(least, 1 << (count - 1).bit_length())


def are_floats(*operands: Operand, **attrs: Any) -> bool:
    """Return whether all have a type that the kernels compute with, and none is empty."""
    return all(x.dtype in (torch.float32, *HALVES) and all(x.shape) for x in operands)
