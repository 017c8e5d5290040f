"""An accelerator's collectives, which travel in their own type while it computes.

Each op starts one of the library's own collectives, and gives no tensor: `WAIT` turns its result
into one. With NCCL, that makes the device's stream wait, and not the host.
"""

import functools
from typing import Any, Callable, List, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..ir.graph import Op, Result, Shape
from ..ir.state import Grouping
from ..ops.collectives import ALL_REDUCE
from ..ops.shaping import pad_flat
from .ring import Ring

#: The reductions that need no wider type than their operands'.
REDUCTIONS = {"add": "SUM", "min": "MIN", "max": "MAX"}


class _Started(NamedTuple):
    work: Any
    sent: Tensor  # kept, or its memory could be reused while it is read
    result: Callable[[], Tensor]


def _wait(started: _Started) -> Tensor:
    started.work.wait()
    return started.result()


def _start_reduce(ring: Ring, members: List[Tensor], group: Grouping, how: str = "add") -> _Started:
    assert ALL_REDUCE.run
    total = ALL_REDUCE.run(members, group, how).contiguous()  # a copy, to be overwritten
    reduction = getattr(dist.ReduceOp, REDUCTIONS[how])
    work = dist.all_reduce(total, reduction, ring.channel(), async_op=True)
    return _Started(work, total, lambda: total)


def _start_gather(ring: Ring, members: List[Tensor], group: Grouping, axis: int) -> _Started:
    (share,) = members
    sent, whole = share.reshape(-1).contiguous(), share.new_empty((group.size, *share.shape))
    gather = _library("all_gather_single", "all_gather_into_tensor")
    work = gather(whole.view(-1), sent, ring.channel(), async_op=True)
    return _Started(work, sent, lambda: whole.movedim(0, axis).flatten(axis, axis + 1))


def _start_scatter(ring: Ring, members: List[Tensor], group: Grouping, shape: Shape) -> _Started:
    (term,) = members
    share = term.new_empty(shape)
    sent = pad_flat(term, (group.size * share.numel(),)).contiguous()
    scatter = _library("reduce_scatter_single", "reduce_scatter_tensor")
    work = scatter(share.view(-1), sent, dist.ReduceOp.SUM, ring.channel(), async_op=True)
    return _Started(work, sent, lambda: share)


def _library(name: str, older_name: str) -> Callable[..., Any]:
    """PyTorch 2.13 warns of the older names."""
    return getattr(dist, name, None) or getattr(dist, older_name)


_starter = functools.partial(Op, collective=True)

START_REDUCE = _starter("start_all_reduce", _start_reduce)
#: These two take one member in each process, in the processes' order. They go on reading it, so
#: they count as its views: nothing may overwrite it before the wait.
START_GATHER = _starter("start_all_gather", _start_gather, result=Result.VIEW)
START_SCATTER = _starter("start_reduce_scatter", _start_scatter, result=Result.VIEW)
WAIT = Op("wait", _wait)
#: Both halves in one step, for a captured loop.
REDUCE = _starter("all_reduce", lambda *operands, **attrs: _wait(_start_reduce(*operands, **attrs)))

OPS = (START_REDUCE, START_GATHER, START_SCATTER, REDUCE)
