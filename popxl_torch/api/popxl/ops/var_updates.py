"""In-place updates. The target keeps its dtype, and nothing broadcasts."""

from typing import Optional, Union

from popxl_torch.engine.graph import ProgramError
from popxl_torch.engine.ops import updates as engine
from popxl_torch.engine.ops.indexing import ADD_AT

from .. import dtypes
from ..tensor import Tensor, _local_value, constant
from ._elementwise import add_, cast
from ._indexing import _require_integers
from ._record import apply, axis_of, overwrite

_Factor = Union[float, Tensor]


def _factor(f: _Factor) -> Tensor:
    if not isinstance(f, Tensor):
        return constant(f, dtypes.float32)
    if f.nelms != 1:
        raise ProgramError(f"A factor is one number, unlike {f!r}.")
    return cast(f, dtypes.float32).reshape(())


def _like(t: Tensor, X: Tensor) -> Tensor:
    if _local_value(t).shape != _local_value(X).shape:
        raise ProgramError(f"Variable updates do not broadcast, so {t!r} cannot take {X!r}.")
    if t.dtype is not X.dtype and not (t.dtype.is_floating_point and X.dtype.is_floating_point):
        raise ProgramError(f"Only floating-point dtypes may differ, unlike {t!r} and {X!r}.")
    return X


def _blend(t: Tensor, X: Tensor, keep: _Factor, take: _Factor, square: bool = False) -> Tensor:
    return overwrite(engine.BLEND, t, _like(t, X), _factor(keep), _factor(take), square=square)


def _non_zero(f: _Factor) -> _Factor:
    if not isinstance(f, Tensor) and f == 0:
        raise ProgramError("Accumulating with a constant factor of 0 does not compile.")
    return f


def accumulate_(t: Tensor, X: Tensor, f: Optional[_Factor] = None) -> Tensor:
    if f is None:
        return overwrite(engine.ACCUMULATE, t, _like(t, X))
    return _blend(t, X, 1, _non_zero(f))


def accumulate_square_(t: Tensor, X: Tensor, f: _Factor = 1.0) -> Tensor:
    return _blend(t, X, 1, _non_zero(f), square=True)


def accumulate_mean_(t: Tensor, X: Tensor, step: _Factor) -> Tensor:
    count = _factor(step)
    return _blend(t, X, count / (count + 1), 1 / (count + 1))


def accumulate_moving_average_(t: Tensor, X: Tensor, f: _Factor) -> Tensor:
    return _blend(t, X, f, 1 - f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: _Factor) -> Tensor:
    return _blend(t, X, f, 1 - f, square=True)


def accumulator_scale_(t: Tensor, f: _Factor) -> Tensor:
    if not isinstance(f, Tensor) and f == 0:
        return accumulator_zero_(t)
    return overwrite(engine.SCALE, t, _factor(f))


def accumulator_zero_(t: Tensor) -> Tensor:
    return overwrite(engine.ZERO, t)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Optional[_Factor] = None,
    W: Optional[Tensor] = None,
) -> Tensor:
    """`W` only tells an IPU how to lay `t` out."""
    axis = axis_of(t, axis)
    counts = (_require_integers(indices).shape, (indices.nelms,))
    if _local_value(X).shape not in [t.shape[:axis] + n + t.shape[axis + 1 :] for n in counts]:
        raise ProgramError(f"{X!r} is not one slice of {t!r} for each of {indices!r}.")
    rows = X if f is None else cast(X, dtypes.float32) * _factor(f)
    return overwrite(ADD_AT, t, rows, indices, axis=axis)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    return overwrite(engine.ASSIGN, t, _like(t, X))


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Optional[Tensor] = None,
    time_step: Optional[Tensor] = None,
    weight_decay: Optional[_Factor] = None,
    beta1: Optional[_Factor] = None,
    beta2: Optional[_Factor] = None,
    epsilon: _Factor = 1e-7,
) -> Tensor:
    """The direction of an AdamW step. It first increments `time_step`, in place."""
    first, second = acc_first_order, _like(acc_first_order, acc_second_order)
    decays = isinstance(weight_decay, Tensor) or bool(weight_decay)
    if decays and weight is None:
        raise ValueError("Weight decay needs the weight.")
    correction = []
    if time_step is not None:
        if beta1 is None or beta2 is None:
            raise ValueError("Bias correction by time_step needs beta1 and beta2.")
        step = add_(time_step, constant(1, time_step.dtype))
        correction = [step, _factor(1 - beta1), _factor(1 - beta2)]
    direction = apply(engine.ADAM_DIRECTION, first, second, _factor(epsilon), *correction)
    if not decays or weight is None or weight_decay is None:
        return cast(direction, first.dtype)
    decay = cast(weight, dtypes.float32) * _factor(weight_decay)
    return cast(cast(direction, dtypes.float32) + decay, weight.dtype)
