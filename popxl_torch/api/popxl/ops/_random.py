"""Random ops. One op with one seed always gives the same result."""

from typing import Iterable, Tuple

from popxl_torch.engine.graph import Spec
from popxl_torch.engine.ops import random as engine

from .. import dtypes
from ..tensor import Tensor, _as_shape, _local_value
from ._record import apply


def _seed(seed: Tensor) -> Tensor:
    if _local_value(seed).spec != Spec((2,), dtypes.uint32):
        raise ValueError(f"A seed is uint32 of shape (2,), unlike {seed!r}.")
    return seed


def split_random_seed(seed: Tensor, n: int = 2) -> Tuple[Tensor, ...]:
    return tuple(apply(engine.CHILD_SEED, _seed(seed), index=index) for index in range(n))


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    if not 0 <= p < 1:
        raise ValueError(f"A dropout probability is at least 0 and below 1, unlike {p}.")
    return apply(engine.DROPOUT, t, _seed(seed_tensor), p=p)


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    spec = Spec(_as_shape(shape), dtype)
    return apply(engine.UNIFORM, _seed(seed_tensor), spec=spec, low=low, high=high)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    spec = Spec(_as_shape(shape), dtype)
    return apply(engine.NORMAL, _seed(seed_tensor), spec=spec, mean=mean, std=std)
