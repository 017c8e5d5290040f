"""AdamW for one weight."""

import math
from typing import Any, Optional, Union

import popxl
from popxl import ops
from popxl_addons._initialisers import filled
from popxl_addons.module import Module

Scalar = Union[float, popxl.Tensor]


class AdamOptimizerStep(Module):
    """Updates `var` in place. Each hyperparameter is a fixed number or a scalar tensor.

    Its variables are `first_order`, `second_order` and, with bias correction, `step`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes `Module`'s arguments. With `cache=True`, weights of one shape share a graph."""
        super().__init__(*args, **kwargs)

    def build(
        self,
        var: popxl.TensorByRef,
        grad: popxl.Tensor,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        *,
        lr: Scalar,
        beta1: Scalar = 0.9,
        beta2: Scalar = 0.999,
        eps: Scalar = 1e-05,
        weight_decay: Scalar = 0.01,
        first_order_dtype: popxl.dtype = popxl.float16,
        bias_correction: bool = True,
        loss_scaling: Scalar = 1,
        global_norm: Optional[Scalar] = None,
        global_norm_max: Optional[Scalar] = None,
    ) -> None:
        first = self._add_moment("first_order", var, first_order_dtype, replica_grouping)
        second = self._add_moment("second_order", var, popxl.float32, replica_grouping)
        step = None
        if bias_correction:
            step = self.add_variable_input("step", filled((), 0), popxl.float32, by_ref=True)

        with popxl.in_sequence():
            grad = _cast(grad, popxl.float32)
            scale = _gradient_scale(loss_scaling, global_norm, global_norm_max)
            if isinstance(scale, popxl.Tensor) or scale != 1:
                grad = grad * scale
            first = ops.var_updates.accumulate_moving_average_(first, grad, beta1)
            second = ops.var_updates.accumulate_moving_average_square_(second, grad, beta2)
            update = ops.var_updates.adam_updater(
                first, second, var, step, weight_decay, beta1, beta2, eps
            )
            ops.scaled_add_(var, _cast(update, var.dtype), b=-lr)

    def _add_moment(
        self,
        name: str,
        var: popxl.Tensor,
        dtype: popxl.dtype,
        grouping: Optional[popxl.ReplicaGrouping],
    ) -> popxl.Tensor:
        """State that is sharded exactly as the weight is."""
        shape = var.meta_shape or var.shape
        return self.add_replica_sharded_variable_input(
            name,
            filled(shape, 0),
            dtype,
            by_ref=True,
            replica_grouping=grouping,
            shard_over=math.ceil(math.prod(shape) / var.nelms),
        )


def _gradient_scale(
    loss_scaling: Scalar, norm: Optional[Scalar], max_norm: Optional[Scalar]
) -> Scalar:
    """The factor that removes the loss scaling and clips to `max_norm`."""
    scale = 1.0 / (
        _float32(loss_scaling) if isinstance(loss_scaling, popxl.Tensor) else loss_scaling
    )
    if norm is None:
        return scale
    if max_norm is None:
        raise ValueError("Clipping by global_norm needs global_norm_max too.")
    limit = _float32(max_norm)
    return scale * limit / ops.maximum(_float32(norm), limit)


def _float32(value: Scalar) -> popxl.Tensor:
    if isinstance(value, popxl.Tensor):
        return _cast(value, popxl.float32)
    return popxl.constant(value, popxl.float32)


def _cast(t: popxl.Tensor, dtype: popxl.dtype) -> popxl.Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)
