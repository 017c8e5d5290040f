"""PyTorch's flash attention, with each segment as a sequence. It has no bias and no seeded dropout.

It needs a key sequence for each query sequence, which only causal attention promises.
"""

import functools
import importlib
import inspect
from typing import Any, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor

from ...ops.attention import ATTENTION, ATTENTION_GRADIENTS, blank_statistics
from ..protocol import Operand
from .attention import Pair
from .launch import HALVES, are_floats
from .trial import Candidate

_MODULE = "torch.nn.attention.varlen"
_WIDEST_HEAD = 256


def candidates(device: torch.device) -> List[Candidate]:
    def fits(q: Operand, k: Operand, *others: Operand, causal: bool, rate: float) -> bool:
        is_plain = causal and not rate and not others[6:]
        has_kernel = q.dtype in HALVES and q.shape[3] % 8 == 0 and q.shape[3] <= _WIDEST_HEAD
        if not (is_plain and has_kernel and are_floats(q) and "window_size" in _options()):
            return False
        return q.shape[2] == k.shape[2] or "enable_gqa" in _options()

    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return []
    return Pair("varlen", _attend, _gradients, fits, (3, 4, *ATTENTION.host_operands)).candidates()


@functools.lru_cache(maxsize=None)
def _options() -> Tuple[str, ...]:
    """Return the names of `varlen_attn`'s parameters, which have grown with each release."""
    try:
        return tuple(inspect.signature(importlib.import_module(_MODULE).varlen_attn).parameters)
    except ImportError:
        return ()


class _Sequences(NamedTuple):
    starts: Tensor  # on the device, and ending with the number of tokens
    longest: int
    window: Tuple[int, int]  # the keys before a query and after it, or -1 for all

    @classmethod
    def find(cls, segments: Tensor, window: Tensor, device: torch.device) -> Optional["_Sequences"]:
        """Return None if a segment comes in several pieces, which must see each other."""
        rows = segments.cpu().numpy()
        is_first = np.ones(rows.shape, bool)
        is_first[:, 1:] = rows[:, 1:] != rows[:, :-1]
        firsts = np.flatnonzero(is_first)
        if len(set(zip(firsts // rows.shape[1], rows.flat[firsts]))) < len(firsts):
            return None
        starts = np.append(firsts, rows.size).astype(np.int32)
        longest = int(np.diff(starts).max())
        before = int(window) - 1 if int(window) < longest else -1
        return cls(torch.from_numpy(starts).to(device, non_blocking=True), longest, (before, 0))

    @property
    def arguments(self) -> Tuple[Tensor, Tensor, int, int]:
        return self.starts, self.starts, self.longest, self.longest


def _tokens(t: Tensor) -> Tensor:
    """Join the rows. Flash attention loads 16 bytes at a time, along the last axis."""
    *others, last = (t := t.flatten(0, 1)).stride()
    is_aligned = last == 1 and not any(n % 8 for n in (*others, t.storage_offset()))
    return t if is_aligned else t.clone(memory_format=torch.contiguous_format)


def _placed_for_plain_form(operands: Tuple[Tensor, ...]) -> List[Tensor]:
    return [*operands[:3], *(t.to(operands[0].device) for t in operands[3:5]), *operands[5:]]


def _attend(*operands: Tensor, **attrs: Any) -> Tuple[Tensor, Tensor]:
    q, k, v, segments, _, window, scale, _ = operands
    sequences = _Sequences.find(segments, window, q.device)
    if sequences is None:
        assert ATTENTION.run
        return ATTENTION.run(*_placed_for_plain_form(operands), **attrs)
    varlen = importlib.import_module(_MODULE)
    out, log_sums = varlen.varlen_attn(
        *map(_tokens, (q, k, v)),
        *sequences.arguments,
        return_aux=varlen.AuxRequest(lse=True),
        scale=float(scale),
        window_size=sequences.window,
        **({"enable_gqa": True} if k.shape[2] < q.shape[2] else {}),
    )
    statistics = blank_statistics(q)
    statistics[0].view(q.shape[2], -1).copy_(log_sums)  # as (heads, tokens)
    return out.reshape(q.shape), statistics


def _gradients(
    out: Tensor, grad: Tensor, statistics: Tensor, *operands: Tensor, **attrs: Any
) -> Tuple[Tensor, ...]:
    """Call the op that `varlen_attn` leaves for autograd, since a program keeps no tape."""
    q, k, v, segments, _, window, scale, _ = operands
    sequences = _Sequences.find(segments, window, q.device)
    if sequences is None:
        assert ATTENTION_GRADIENTS.run
        return ATTENTION_GRADIENTS.run(grad, statistics, *_placed_for_plain_form(operands), **attrs)
    found = torch.ops.torch_attn._varlen_attn_backward(
        *map(_tokens, (grad, q, k, v, out)),
        statistics[0].contiguous().view(q.shape[2], -1),
        *sequences.arguments,
        sequences.window == (-1, 0),
        q.new_empty(2, dtype=torch.uint64),  # the state of a dropout that there is not
        float(scale),
        list(sequences.window),
    )
    return tuple(gradient.reshape(t.shape) for gradient, t in zip(found, operands))
