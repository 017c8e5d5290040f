"""What a backend offers the compiler: kernels, and a way to capture loops."""

from dataclasses import dataclass
from typing import Any, Callable, Hashable, List, NamedTuple, Optional, Protocol, Sequence, Tuple

import torch
from torch import Tensor

from ..ir.graph import Op, Shape


class Operand(NamedTuple):
    """What the compiler knows of a tensor when it chooses a kernel."""

    shape: Shape
    dtype: torch.dtype
    transposed: bool = False  # A hint: a kernel must still take any strides.


class PackedWeight(Protocol):
    """A constant operand in a kernel's own layout."""

    def unpack(self) -> Tensor: ...


def always(*operands: Operand, **attrs: Any) -> bool:
    return True


def never(*operands: Operand, **attrs: Any) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Kernel:
    """Another way to compute an op. `run` takes and gives what `op.run` does."""

    name: str
    op: Op
    run: Callable[..., Any]
    #: `accepts(*operands, **attrs)`: whether `run` is correct for such operands.
    accepts: Callable[..., bool] = always
    #: Whether it is then also faster, on this processor, than the kernels listed after it and the
    #: plain form. A captured loop does not ask.
    pays: Callable[..., bool] = always
    #: As `Op.host_operands`.
    host_operands: Tuple[int, ...] = ()
    #: Packs each of the operands that `weights` numbers, a constant, when it is written.
    weight_layout: Optional[Callable[[Tensor], PackedWeight]] = None
    weights: Tuple[int, ...] = (1,)
    #: A float32 weight that is written in half precision may be packed so, which loses nothing.
    widens: bool = False
    #: Whatever the strides, `run` reads and writes tensors' contents only in ways that the
    #: backend's `Capture` records.
    capturable: bool = False

    def packed(self, operands: Sequence[Tensor]) -> List[Any]:
        """Return the operands as `run` takes them."""
        layout = self.weight_layout
        return [layout(t) if layout and n in self.weights else t for n, t in enumerate(operands)]


class Watched(Hashable, Protocol):
    """A step of a loop."""

    op: Op


class Capture(Protocol):
    """Records one loop as it runs, and replays the recording in later runs."""

    def watch(self, step: Watched, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what the loop must call in place of one replica's function for a step.

        It is asked for capturable kernels, transfers, and collectives between processes.
        """

    def __call__(self, loop: Callable[..., Sequence[Tensor]], *operands: Tensor) -> Any:
        """Return `loop(*operands)`. The operands are all the tensors that the loop reads."""

    def discard(self) -> None:
        """Forget the recording, and so free the tensors that it keeps alive."""


class Backend(NamedTuple):
    #: Best first. A step that none of them takes runs its op's plain form.
    kernels: Sequence[Kernel] = ()
    #: Makes a `Capture`, given a count of how often the entries that its loop loads have moved.
    capture: Optional[Callable[[Callable[[], int]], Capture]] = None
