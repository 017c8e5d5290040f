"""Random ops. One op with one seed always gives the same result."""

from typing import Iterable, Tuple

from popxl_torch.engine.ir.graph import ProgramError, Spec
from popxl_torch.engine.ops import random as engine
from popxl_torch.engine.ops.specs import broadcast_shapes

from .. import dtypes
from ..tensor import Tensor, _as_shape, _as_spec, _local_value, constant
from ._record import apply


def _seed(seed: Tensor) -> Tensor:
    if _local_value(seed).spec != Spec((2,), dtypes.uint32):
        raise ValueError(f"A seed is uint32 of shape (2,), unlike {seed!r}.")
    return seed


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """Return the child of `seed` that `split_random_seed` gives at position `modifier`."""
    if _local_value(modifier).shape not in ((), (1,)) or not modifier.dtype.is_int:
        raise ValueError(f"A seed's modifier is one integer, unlike {modifier!r}.")
    return apply(engine.CHILD_SEED, _seed(seed), modifier)


def split_random_seed(seed: Tensor, n: int = 2) -> Tuple[Tensor, ...]:
    return tuple(create_random_seed(seed, constant(index, dtypes.uint32)) for index in range(n))


def _probability(p: float) -> float:
    if not 0 <= p < 1:
        raise ValueError(f"A dropout probability is at least 0 and below 1, unlike {p}.")
    return p


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    return apply(engine.DROPOUT, t, _seed(seed_tensor), p=_probability(p))


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """Apply dropout with a mask of `shape`, which is broadcast over `t`."""
    mask = _as_shape(shape)
    if broadcast_shapes(mask, _local_value(t).shape) != t.shape:
        raise ProgramError(f"A mask of shape {mask} does not broadcast to {t!r}.")
    return apply(engine.DROPOUT, t, _seed(seed_tensor), p=_probability(ratio), mask_shape=mask)


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    spec = _as_spec(shape, dtype)
    return apply(engine.UNIFORM, _seed(seed_tensor), spec=spec, low=low, high=high)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    spec = _as_spec(shape, dtype)
    return apply(engine.NORMAL, _seed(seed_tensor), spec=spec, mean=mean, std=std)
