"""The differentiable all-reduces with which a tensor-parallel region opens and closes."""

from .replicated_all_reduce_TP import (
    replicated_all_reduce,
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
