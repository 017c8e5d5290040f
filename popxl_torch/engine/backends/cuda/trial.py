"""Compare each kernel with its plain form on a small input, before any program relies on it.

The trial comes while a program is compiled, so that a step whose kernel fails is placed and
captured as its plain form needs.
"""

import functools
import warnings
from dataclasses import replace
from typing import Any, Callable, Dict, Hashable, NamedTuple, Optional, Sequence, Set

import torch
from torch import Tensor

from ..comparing import Sample, compare, listed
from ..protocol import Kernel, Operand
from .launch import LaunchError, summary

# Of a result's largest element. A trial looks for faults, and must pass with TF32 products too.
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 4e-3}


class KernelWarning(UserWarning):
    """A kernel failed its trial, so a slower form runs in its place."""


class Case(NamedTuple):
    """A trial. `plain` and `own` replace the op's function and the kernel's."""

    operands: Sequence[Tensor]
    attrs: Dict[str, Any]
    plain: Optional[Callable[..., Any]] = None
    own: Optional[Callable[..., Any]] = None
    host_operands: Sequence[int] = ()  # of `own`


class Candidate(NamedTuple):
    kernel: Kernel
    #: `case(sample, *operands, **attrs)` shrinks a step, but keeps what its code is compiled for.
    case: Callable[..., Case]
    #: Kernels that depend on each other's results share this, and fail together.
    family: str = ""


def few_rows(sample: Sample, *operands: Operand, **attrs: Any) -> Case:
    """The case for an op that treats all rows alike."""
    return Case([sample.like(operand) for operand in operands], attrs)


class Trials:
    """The verdicts on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passed: Set[Hashable] = set()
        self._failed: Set[str] = set()
        self._reported: Set[str] = set()

    @staticmethod
    @functools.lru_cache(maxsize=None)
    def on(device: torch.device) -> "Trials":
        return Trials(device)

    def guard(self, candidate: Candidate) -> Kernel:
        """Return the kernel, accepting only operands for whose kind it has passed."""
        kernel = candidate.kernel
        if self._device.type == "meta":  # It has no values to compare.
            return kernel

        def accepts(*operands: Operand, **attrs: Any) -> bool:
            return kernel.accepts(*operands, **attrs) and self._passes(candidate, operands, attrs)

        return replace(kernel, accepts=accepts)

    def _passes(self, candidate: Candidate, operands: Sequence[Operand], attrs: Dict) -> bool:
        kernel, case = candidate.kernel, candidate.case(Sample(), *operands, **attrs)
        name = f"{kernel.name} for {candidate.family or kernel.op.name}"
        key = name, repr(case.attrs), *((t.shape, t.dtype) for t in case.operands)
        if key not in self._passed and name not in self._failed:
            if fault := self._fault(kernel, case):
                self._failed.add(name)
                self._report(name, fault)
            else:
                self._passed.add(key)
        return key in self._passed

    def _fault(self, kernel: Kernel, case: Case) -> Optional[BaseException]:
        on_host = case.host_operands if case.own else kernel.host_operands
        given = [
            t.clone() if place in on_host else t.to(self._device, copy=True)
            for place, t in enumerate(case.operands)
        ]
        plain = case.plain or kernel.op.run
        assert plain
        tolerance = max(_TOLERANCES.get(t.dtype, 0.0) for t in case.operands)
        expected = listed(plain(*case.operands, **case.attrs))
        try:
            found = listed((case.own or kernel.run)(*given, **case.attrs))
            compare([t.cpu() for t in found], expected, tolerance)
        except LaunchError as error:  # Its advice is for a job that it ends.
            return error.__cause__
        except Exception as error:  # Drivers and compilers raise errors of every kind.
            return error
        return None

    def _report(self, name: str, fault: BaseException) -> None:
        if isinstance(fault, ModuleNotFoundError) and fault.name == "triton":
            message = "Triton is not installed, so most ops run in their plain forms"
        else:
            message = (
                f"The kernel {name} failed its trial on {self._device} "
                f"({summary(fault)}), so another form runs in its place"
            )
        if message not in self._reported:
            self._reported.add(message)
            warnings.warn(f"{message}. That is slower, and as correct.", KernelWarning, 2)
