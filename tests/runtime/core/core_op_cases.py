"""One record for each use of an op: its inputs, a PyTorch reference, and what it refuses.

The records themselves are in core_cases_*.py, by family.
"""

from dataclasses import dataclass
from typing import Callable

import numpy as np
from core_programs import random
from popart import popart_exception as PE
from popxl import ops
from popxl.ops import collectives, var_updates


@dataclass
class Case:
    name: str  # the op's, then any variant after a colon
    inputs: tuple
    reference: Callable  # on PyTorch tensors, in which uint32 is int64
    op: Callable = None  # by default, the op of that name
    grads: tuple = ()  # the inputs that a gradient reaches
    blocked: bool = False  # whether asking for the first input's gradient is an error
    writes: bool = False  # whether the first input becomes the result
    bad: tuple = ()  # each is an exception, and the inputs that raise it
    replicas: int = 1  # above 1, inputs and results have a leading axis of replicas

    def __post_init__(self):
        self.op = self.op or op_named(self.name.split(":")[0])
        self.blocked |= self.writes


def op_named(name):
    return next(getattr(m, name) for m in (ops, var_updates, collectives) if hasattr(m, name))


def given(name, inputs, reference, *args, options=None, **fields):
    """A case whose op takes `args` and `options` after its tensors."""
    op = op_named(name.split(":")[0])
    return Case(name, inputs, reference, lambda *ts: op(*ts, *args, **options or {}), **fields)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def same(t):
    return t


X, Y, ROW, CUBE = random(3, 4), random(3, 4, seed=1), random(4), random(2, 3, 4)
POSITIVE, HALF, SCALAR = abs(X) + 0.5, X.astype(np.float16), np.float32(0.7)
N, M, LARGE = ints(7, -7, 0, 9), ints(2, 2, -3, -4), ints(2**24 + 1, -(2**24) - 3)
U, V = ints(2**32 - 1, 0, 2**31, dtype=np.uint32), ints(2, 1, 2**31 + 1, dtype=np.uint32)
ODD = np.array([1, np.inf, -np.inf, np.nan], np.float32)
SPREAD = random(4, 2, 3)  # over four replicas
A, B, ABC = (0,), (0, 1), (0, 1, 2)
MIXED = ((PE, X, HALF), (PE, X, random(3)))
