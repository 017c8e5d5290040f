"""Collectives over groups whose members need not be neighbours."""

from .replicated_all_gather_strided import replicated_all_gather_strided
from .replicated_all_reduce_strided import (
    replicated_all_reduce_strided,
    replicated_all_reduce_strided_graph,
    replicated_all_reduce_strided_identical_grad_inputs,
    replicated_all_reduce_strided_identical_inputs,
)
from .replicated_reduce_scatter_strided import replicated_reduce_scatter_strided
