"""In-place updates. The target keeps its dtype, and nothing broadcasts."""

import math
from typing import Any, Callable, Optional, Union

from popxl_torch.engine.ir.graph import ProgramError
from popxl_torch.engine.ops import updates as engine
from popxl_torch.engine.ops.indexing import ADD_AT
from popxl_torch.engine.ops.specs import shared_meta_shape

from .. import _layout, dtypes
from ..tensor import Tensor, _local_value, constant
from ._elementwise import add_, cast
from ._indexing import _require_integers
from ._record import apply, axis_of, overwrite, uncompilable

_Factor = Union[float, Tensor]
_ADAM_MODES = ("Adam", "AdamNoBias", "Lamb", "LambNoBias", "AdaMax")


def _factor(f: _Factor) -> Tensor:
    if not isinstance(f, Tensor):
        return constant(f, dtypes.float32)
    if f.nelms != 1:
        raise ProgramError(f"A factor is one number, unlike {f!r}.")
    if f.spec.to_tuple() == ((), dtypes.float32, ()):
        return f
    return cast(f, dtypes.float32).reshape(())


def _complement(f: _Factor) -> Tensor:
    """1 - f. A number is subtracted before it is rounded to float32."""
    return 1 - _factor(f) if isinstance(f, Tensor) else _factor(1 - f)


def _is_zero(f: _Factor) -> bool:
    return not isinstance(f, Tensor) and f == 0


def _like(t: Tensor, X: Tensor) -> Tensor:
    if _local_value(t).shape != _local_value(X).shape:
        raise ProgramError(f"Variable updates do not broadcast, so {t!r} cannot take {X!r}.")
    if t.dtype is not X.dtype and not (t.dtype.is_floating_point and X.dtype.is_floating_point):
        raise ProgramError(f"Only floating-point dtypes may differ, unlike {t!r} and {X!r}.")
    shared_meta_shape(t._value.spec, X._value.spec)
    return X


def _blend(t: Tensor, X: Tensor, keep: _Factor, take: _Factor, square: bool = False) -> Tensor:
    return overwrite(engine.BLEND, t, _like(t, X), _factor(keep), _factor(take), square=square)


def _accumulate(t: Tensor, X: Tensor, f: _Factor, square: bool) -> Tensor:
    result = _blend(t, X, 1, f, square)
    if _is_zero(f):
        uncompilable(result, "The factor cannot be the constant 0. Leave the update out.")
    return result


def accumulate_(t: Tensor, X: Tensor, f: Optional[_Factor] = None) -> Tensor:
    if _local_value(X).dtype.is_int and _local_value(t).dtype.is_floating_point:
        X = cast(X, dtypes.float32)
    if f is None:
        return overwrite(engine.ACCUMULATE, t, _like(t, X))
    return _accumulate(t, X, f, square=False)


def accumulate_square_(t: Tensor, X: Tensor, f: _Factor = 1.0) -> Tensor:
    return _accumulate(t, X, f, square=True)


def accumulate_mean_(t: Tensor, X: Tensor, step: _Factor) -> Tensor:
    count = _factor(step)
    return _blend(t, X, count / (count + 1), 1 / (count + 1))


def accumulate_moving_average_(t: Tensor, X: Tensor, f: _Factor) -> Tensor:
    return _blend(t, X, f, _complement(f))


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: _Factor) -> Tensor:
    return _blend(t, X, f, _complement(f), square=True)


def accumulator_scale_(t: Tensor, f: _Factor) -> Tensor:
    if _is_zero(f):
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


def weight_decay_is_required(weight_decay: Optional[_Factor]) -> bool:
    return isinstance(weight_decay, Tensor) or bool(weight_decay)


def create_adamupdater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    ins: Any,
    mode: Any,
    weight: Optional[Tensor] = None,
    time_step: Optional[Tensor] = None,
    weight_decay: Optional[_Factor] = None,
    beta1: Optional[_Factor] = None,
    beta2: Optional[_Factor] = None,
    epsilon: _Factor = 1e-7,
) -> Tensor:
    """The three updaters' common form. `ins` wires up the SDK's C++ op, and is not needed here."""
    name = getattr(mode, "name", mode)
    if name not in _ADAM_MODES:
        raise ValueError(f"mode is one of {_ADAM_MODES}, not {mode!r}.")
    first, second = acc_first_order, _like(acc_first_order, acc_second_order)
    decays, is_adamax = weight_decay_is_required(weight_decay), name == "AdaMax"
    if decays and weight is None:
        raise ValueError("Weight decay needs the weight.")
    if is_adamax and time_step is None:
        raise ValueError("AdaMax needs time_step.")
    correction = []
    if time_step is not None and not name.endswith("NoBias"):
        betas = [beta1] if is_adamax else [beta1, beta2]
        rates = [_complement(beta) for beta in betas if beta is not None]
        if len(rates) < len(betas):
            raise ValueError("Bias correction by time_step needs beta1 and beta2.")
        if math.prod(_local_value(time_step).shape) != 1:
            raise ProgramError(f"time_step is one number, unlike {time_step!r}.")
        correction = [add_(time_step, constant(1, time_step.dtype)), *rates]
    operands = first, second, _factor(epsilon), *correction
    direction = apply(engine.ADAM_DIRECTION, *operands, root=not is_adamax)
    if not decays or weight is None or weight_decay is None:
        return cast(direction, first.dtype)
    decay = cast(_like(first, weight), dtypes.float32) * _factor(weight_decay)
    return cast(cast(direction, dtypes.float32) + decay, weight.dtype)


def _updater(mode: str) -> Callable[..., Tensor]:
    def updater(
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
        options = weight, time_step, weight_decay, beta1, beta2, epsilon
        return create_adamupdater(acc_first_order, acc_second_order, {}, mode, *options)

    return updater


adam_updater, lamb_updater = _updater("Adam"), _updater("Lamb")


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Optional[Tensor] = None,
    time_step: Optional[Tensor] = None,
    weight_decay: Optional[_Factor] = None,
    beta1: _Factor = 0.9,
    epsilon: _Factor = 1e-7,
) -> Tensor:
    """Divides by the second moment itself, and corrects the bias of only the first."""
    options = weight, time_step, weight_decay, beta1, None, epsilon
    return create_adamupdater(acc_first_order, acc_second_order, {}, "AdaMax", *options)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Optional[_Factor] = None,
    max_weight_norm: Optional[_Factor] = None,
) -> Tensor:
    """LAMB's step, in place. `r1` and `r2` are the squared norms of `t` and of its direction."""
    rate = 1 if learning_rate is None else learning_rate
    limit = math.inf if max_weight_norm is None else max_weight_norm
    result = overwrite(engine.LAMB_STEP, t, _like(t, x), *map(_factor, (r1, r2, rate, limit)))
    if _is_zero(limit):
        uncompilable(result, "max_weight_norm cannot be the constant 0. Pass a tensor or a limit.")
    return result


_layout.publish(
    globals(),
    {
        "accumulate": """accumulate_square accumulate_mean accumulate_moving_average
            accumulate_moving_average_square accumulator_scale accumulator_zero
            sparse_accumulate""",
        "adam_updater": "lamb_updater adamax_updater create_adamupdater weight_decay_is_required",
    },
)
