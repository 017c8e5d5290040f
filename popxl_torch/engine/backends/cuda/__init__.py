"""A GPU's kernels: our own in Triton, and PyTorch's where they can serve."""

import torch

from .. import adamw
from ..protocol import Backend
from . import cache
from .trial import Trials


def cuda_backend(device: torch.device) -> Backend:
    """List the kernels. Each accepts a step only once it has passed a trial on `device`.

    That may also be `meta`, where they compute nothing, or the CPU under Triton's interpreter.
    """
    candidates = [*cache.candidates()]
    return Backend([*map(Trials.on(device).guard, candidates), *adamw.kernels()])
