"""A GPU's kernels: our own in Triton, and PyTorch's where they can serve."""

from typing import List

import torch

from ..protocol import Backend
from . import attention, cache, head, norms, optimiser, pointwise, products, quantized, varlen
from .capture import Recorder
from .trial import Candidate, Trials


def candidates(device: torch.device) -> List[Candidate]:
    """List the kernels, best first, before any trial."""
    modules = attention, cache, head, norms, optimiser, pointwise, products, quantized
    return varlen.candidates(device) + [each for module in modules for each in module.candidates()]


def cuda_backend(device: torch.device) -> Backend:
    """Each kernel accepts a step only once it has passed a trial on `device`.

    That may also be `meta`, where they compute nothing, or the CPU under Triton's interpreter.
    """
    capture = Recorder.on(device).capture if device.type == "cuda" else None
    return Backend([*map(Trials.on(device).guard, candidates(device))], capture)
