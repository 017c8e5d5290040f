"""The fused head: PyTorch's products, and one pass of ours over each chunk of logits."""

from functools import partial
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ...ir.graph import Op
from ...ops import head
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .launch import are_floats, blocks, launch
from .products import add_product
from .trial import Candidate, Case

_SIZE = 2048  # logits at a time
_ROUTINES = head.Routines(widen=lambda t: t, add_product=add_product)


class _Chunks(head.Chunks):
    """Sends the labels to the device once, and never waits for it."""

    def __init__(self, *operands: Tensor, classes: int) -> None:
        super().__init__(*operands, classes=classes, routines=_ROUTINES)
        self.labels = self.labels.to(self.x.device, non_blocking=True)

    def add_statistics(self, chunk: slice, logits: Tensor, total: Tensor, picked: Tensor) -> Tensor:
        operands = logits, self.labels, total, picked, chunk.start
        launch("head.add_statistics", [len(logits)], *operands, SIZE=_SIZE, num_warps=8)
        return total

    def gradient(self, chunk: slice, logits: Tensor, *by_row: Tensor) -> Tensor:
        out, grid = logits.new_empty(logits.shape), (len(logits), blocks(logits.shape[1], _SIZE))
        operands = logits, self.labels, *by_row, out, chunk.start
        launch("head.gradient", grid, *operands, SIZE=_SIZE, num_warps=8)
        return out


def candidates() -> List[Candidate]:
    return [_candidate(op, place) for op, place in head.PLACE_OF_X.items()]


def _candidate(op: Op, place: int) -> Candidate:
    def accepts(*operands: Operand, **attrs: int) -> bool:
        x, weight = operands[place : place + 2]
        return are_floats(x, weight) and x.dtype is weight.dtype

    assert op.run
    run = partial(op.run, chunked=_Chunks)
    kernel = Kernel("triton", op, run, accepts, host_operands=op.host_operands)
    return Candidate(kernel, partial(_case, place))


def _case(place: int, sample: Sample, *operands: Operand, **attrs: Any) -> Case:
    """Five rows, and the last shard of a vocabulary. No logits are kept."""
    dtype, rows, shape = operands[place].dtype, 5, (48, 16)
    labels, first_class = torch.tensor([50, -1, 3, 92, 48]).int(), torch.tensor(48).int()
    # Small integers make every logit exact, so that both forms find the same largest one.
    x, weight, bias = (
        sample.integers(-1, 2, *size).to(dtype) for size in ((rows, shape[1]), shape, shape[:1])
    )
    own: Tuple[Tensor, ...] = (x, weight, labels, first_class, bias)[: len(operands) - place]
    if place:
        by_row = [sample.normal(torch.float32, rows) + shift for shift in (0, 0, 8)]
        own = (sample.normal(torch.float32, *shape), *by_row, x.new_empty(0), *own)[5 - place :]
    return Case(own, {"classes": 93, **({"keep": 0} if "keep" in attrs else {})})
