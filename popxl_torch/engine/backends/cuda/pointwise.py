"""Dropout, rotation and gated activations, each in one pass."""

from typing import Any, List, Tuple

import torch
from torch import Tensor

from ...ops.gating import GATE, GATE_GRADIENTS
from ...ops.products import ROTATE
from ...ops.random import DROPOUT, Mask
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .launch import are_floats, blocks, launch, padded
from .trial import Candidate, Case, few_rows

_SIZE = 1024  # elements for each program


def candidates() -> List[Candidate]:
    def has_whole_mask(x: Operand, seed: Operand, p: float, mask_shape: Any = None) -> bool:
        return are_floats(x) and (mask_shape is None or tuple(mask_shape) == x.shape)

    def has_heads(x: Operand, *tables: Operand) -> bool:
        return are_floats(x, *tables) and len(x.shape) == 4 and x.shape[3] <= _SIZE

    dropout = Kernel("triton", DROPOUT, _dropout, has_whole_mask, host_operands=(1,))
    return [
        Candidate(dropout, _dropout_case),
        Candidate(Kernel("triton", ROTATE, _rotate, has_heads, capturable=True), _rotation_case),
        Candidate(Kernel("triton", GATE, _gate, are_floats, capturable=True), few_rows),
        Candidate(Kernel("triton", GATE_GRADIENTS, _gate_gradients, are_floats), few_rows),
    ]


def _dropout(x: Tensor, seed: Tensor, p: float, mask_shape: Any = None) -> Tensor:
    out, grid = x.new_empty(x.shape), [blocks(x.numel(), _SIZE)]
    launch("pointwise.dropout", grid, x.reshape(-1), out.view(-1), *Mask.of(seed, p), SIZE=_SIZE)
    return out


def _dropout_case(sample: Sample, x: Operand, seed: Operand, p: float, **attrs: Any) -> Case:
    return Case([sample.normal(x.dtype, 3, 400), torch.tensor([3, 5], dtype=seed.dtype)], {"p": p})


def _rotate(x: Tensor, *tables: Tensor) -> Tensor:
    batch, length, heads, features = x.shape
    out, width = x.new_empty(x.shape), padded(features, 2)
    together = min(padded(heads), _SIZE // width)
    grid = batch * length, blocks(heads, together)
    sines, cosines = (table.expand(batch, length, -1) for table in tables)
    launch("pointwise.rotate", grid, x, sines, cosines, out, HEADS=together, WIDTH=width)
    return out


def _rotation_case(sample: Sample, x: Operand, *tables: Operand) -> Case:
    angles = [sample.normal(table.dtype, 2, 2, table.shape[-1]) for table in tables]
    return Case([sample.normal(x.dtype, 2, 2, *x.shape[2:]), *angles], {})


def _gate(gates: Tensor, values: Tensor, activation: str) -> Tuple[Tensor, Tensor]:
    out, activated = gates.new_empty(gates.shape), gates.new_empty(gates.shape)
    _over_rows("pointwise.gate", activation, gates, values, out, activated)
    return out, activated


def _gate_gradients(grad: Tensor, *saved: Tensor, activation: str) -> Tensor:
    both = grad.new_empty((len(grad), 2 * grad.shape[1]))
    _over_rows("pointwise.gate_gradients", activation, grad, *saved, *both.chunk(2, 1))
    return both


def _over_rows(name: str, activation: str, *matrices: Tensor) -> None:
    rows, columns = matrices[0].shape
    launch(name, (rows, blocks(columns, _SIZE)), *matrices, ACTIVATION=activation, SIZE=_SIZE)
