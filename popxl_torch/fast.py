"""What fast mode adds to PopXL: its device, bfloat16, fused ops, and variables without host copies.

A program that uses any of this no longer runs on an IPU.
"""

from typing import Callable, List

import torch

import popxl
from popxl.session import _FastDevice as Device

from .engine.dtypes import bfloat16
from .engine.kernels.matmul import has_native_bfloat16

__all__ = ["Device", "bfloat16", "has_native_bfloat16", "read_variable", "write_variable"]


def write_variable(
    session: popxl.Session, variable: popxl.Variable, data_of: Callable[[int], torch.Tensor]
) -> None:
    """Fill a variable with copies of `data_of(group)`, in any dtype, one group at a time."""

    def checked(group: int) -> torch.Tensor:
        data = data_of(group)
        if data.shape != variable.shape:
            raise ValueError(f"{variable!r} cannot take data of shape {tuple(data.shape)}.")
        return data

    _require_fast(session)
    session._executable.write(variable._core, checked)


def read_variable(session: popxl.Session, variable: popxl.Variable) -> List[torch.Tensor]:
    """Each group's data. These are not copies: read them before the next run, and only read."""
    _require_fast(session)
    grouping = variable._core.grouping
    leaders = (grouping.members(group)[0] for group in range(grouping.count))
    return [session._executable.read(variable._core, replica) for replica in leaders]


def _require_fast(session: popxl.Session) -> None:
    if session._strict:
        raise ValueError("This needs a Session on a popxl_torch.fast.Device.")
