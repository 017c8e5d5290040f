"""The linear layers of a block, with their quantised weights and LoRA adapters."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Callable, Dict, Optional, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, ops
from popxl_addons import NamedTensors
from popxl_addons.layers.linear_gq import LinearGQ

from .. import kernels
from ..config import ModelConfig
from ..lora import LoRA
from ..parallel.group import pad_or_trim
from ..parallel.module import TPModule
from ..parallel.parameter import ROWS, Parameter, Split, xavier_normal
from ..quantization import CODES, GROUP, OFFSETS, SCALES, count_groups, quantize

Quantizer = Callable[[torch.Tensor], Dict[str, torch.Tensor]]


class Projection(TPModule):
    """One shard's part of a linear layer, for use inside an open region. It has no collectives.

    Split by columns, it gives this shard's outputs, and may have a bias. Split by rows, it gives a
    partial sum. Padding needs no mask, since attention and every activation map 0 to 0.

    `name` is its path within a block. The config decides its `bits` and whether it has an
    `adapter`. With both, only the adapter can be trained.
    """

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        inputs: int,
        outputs: int,
        split: Split,
        bias: bool = False,
    ) -> None:
        super().__init__(split.shards)
        self.config, self.inputs, self.outputs, self.split = config, inputs, outputs, split
        self.bits, self.has_bias = config.weight_bits, bias
        if self.bits:
            self._declare_quantized_weight()
        else:
            shape = inputs, outputs
            self.declare("weight", Parameter(shape, split, xavier_normal, transposed=True))
        if bias:
            self.declare("bias", Parameter((outputs,), replace(split, axis=0)))
        self.adapter = self._make_adapter(name, config.lora) if config.lora else None

    def local(self, x: Tensor, seed: Optional[Tensor]) -> Tensor:
        """Return this shard's part of the product. `seed` is for the adapter's dropout."""
        y = self._quantized_product(x) if self.bits else self._product(x)
        return y if self.adapter is None else y + self.adapter(x, seed)

    def _bias(self, dtype: popxl.dtype) -> Tensor:
        return self.parameter("bias", dtype)

    def _product(self, x: Tensor) -> Tensor:
        weight = self.parameter("weight", x.dtype)
        if not self.has_bias:
            return x @ weight
        bias = self._bias(x.dtype)  # first, so that the product can add it before it rounds
        return x @ weight + bias

    def _make_adapter(self, name: str, lora: LoRA) -> Optional["Adapter"]:
        stored = self.config.family.stored(f"blocks.0.{name}.weight")
        targeted = lora.targeted(stored)
        return Adapter(lora, self, len(stored.names), targeted) if targeted else None

    @property
    def _input_unit(self) -> int:
        """The run of inputs that no group may cross, so that tp does not change the rounding."""
        return self.split.unit if self.split.axis == ROWS else self.inputs

    def _declare_quantized_weight(self) -> None:
        unit, split = self._input_unit, self.split
        groups = count_groups(unit)
        # Codes are (outputs, groups), the other way round from the weight.
        if split.axis == ROWS:
            split = replace(split, axis=1, unit=groups)
        else:
            split = replace(split, axis=0)
        shape = self.outputs, self.inputs // unit * groups
        quantizer = functools.partial(_quantize_transposed, self.bits, unit)
        declare_quantized(self, shape, split, self.bits, quantizer, unit)

    def _quantized_product(self, x: Tensor) -> Tensor:
        bias = self._bias(x.dtype) if self.has_bias else None
        x, fused = pad_to_groups(x, self._input_unit), self.config.execution.fused
        if self.bits == 4 and not fused:
            y = self._linear_gq(x)
            return y if bias is None else y + bias
        return kernels.quantized_product(x, quantized_weight(self, self.bits), bias, fused)

    def _linear_gq(self, x: Tensor) -> Tensor:
        """Multiply by 4-bit weights with the addons' layer, whose variables become this one's."""
        outputs, holders = self.parameters()[CODES].shard_shape[0], self.group.grouping.transpose()
        factories, graph = LinearGQ(outputs, False, holders, GROUP, dim=0).create_graph(x)
        own = {name: self.add_variable_factory(f, name) for name, f in factories.to_dict().items()}
        return graph.bind(NamedTensors(**own)).call(x)[0]


class Adapter(TPModule):
    """LoRA's term of a projection's output: `x @ down @ up`, scaled.

    The matrix on the weight's split side is split like the weight, so the forward pass needs no
    collective. A checkpoint may store the weight as several `tensors`, such as query, key and
    value. Each of those that is `targeted` has its own pair of matrices.
    """

    def __init__(
        self, lora: LoRA, projection: Projection, tensors: int, targeted: Sequence[int]
    ) -> None:
        split, outputs = projection.split, projection.outputs
        super().__init__(split.shards)
        self._lora, self._by_rows = lora, split.axis == ROWS
        widths = [outputs] if self._by_rows else split.widths(outputs)
        #: For each of this shard's outputs, the number of its tensor.
        self._tensor_of = np.repeat(np.arange(len(widths)) % tensors, widths)
        self._targeted = np.array(targeted)
        if tensors > 1:
            sections = tuple(split.sizes(outputs)[index] for index in targeted)
            split, outputs = replace(split, sections=sections), sum(sections)
        down, up = (split, None) if self._by_rows else (None, split)
        down_shape = projection.inputs, len(targeted) * lora.rank
        # Each shard computes only one term of the unsplit matrix's gradient.
        self.declare("down", Parameter(down_shape, down, _fan_in_uniform, summed=not down))
        self.declare("up", Parameter((lora.rank, outputs), up, summed=not up))

    def build(self, x: Tensor, seed: Optional[Tensor]) -> Tensor:
        lora = self._lora
        down, up = self.parameter("down", x.dtype), self.parameter("up", x.dtype)
        if seed is not None and lora.dropout:
            x = ops.dropout(x, self.group.own_seed(seed) if self._by_rows else seed, lora.dropout)
        return (x @ down) @ self._joined(up)

    def _joined(self, up: Tensor) -> Tensor:
        """Put the pairs' `up` matrices into a block matrix, so that one product serves all."""
        lora, owns = self._lora, self._targeted[:, None] == self._tensor_of
        pieces, start = [], 0
        for is_adapted, outputs in itertools.groupby(owns.any(0)):
            width = len(list(outputs))
            zeros = (lora.rank, width), up.dtype
            pieces.append(up[:, start : start + width] if is_adapted else ops.init(*zeros))
            start += width * int(is_adapted)
        wide = ops.concat(pieces, axis=1) if len(pieces) > 1 else up
        scales = popxl.constant(owns[:, None] * lora.alpha / lora.rank, up.dtype)
        return (wide * scales).reshape((-1, len(self._tensor_of)))


@dataclass(frozen=True)
class QuantizedPart(Parameter):
    """One of the tensors that replace a module's `weight` when it is quantised."""

    #: Computes all of those tensors, by name, from the whole weight.
    quantizer: Optional[Quantizer] = None
    #: The run of inputs that no group crosses, in a block's linear.
    unit: int = 0


def split_unit(config: ModelConfig, features: int) -> int:
    """Return how many of these features stay on one shard together: a group, if quantised."""
    return math.gcd(features, GROUP) if config.weight_bits else 1


def declare_quantized(
    module: TPModule,
    shape: Sequence[int],
    split: Split,
    bits: int,
    quantizer: Quantizer,
    unit: int = 0,
) -> None:
    """Declare a weight's codes, scales and offsets. `shape` and `split` are (outputs, groups)."""
    for name, size in ((CODES, GROUP if bits == 8 else GROUP // 4), (SCALES, 1), (OFFSETS, 1)):
        module.declare(name, QuantizedPart((*shape, size), split, quantizer=quantizer, unit=unit))


def quantized_weight(module: TPModule, bits: int) -> Sequence[Tensor]:
    """Return this shard's codes, scales and offsets."""
    # LinearGQ's words are unsigned, but PyTorch computes only with signed ones.
    codes = module.parameter(CODES, popxl.uint8 if bits == 8 else popxl.int16)
    return [codes, *(module.parameter(name, popxl.float16) for name in (SCALES, OFFSETS))]


def pad_to_groups(x: Tensor, unit: int) -> Tensor:
    """Pad each run of `unit` features with zeros to whole groups, to match a quantised weight."""
    for size in (unit, GROUP):
        x = pad_or_trim(x, x.shape[-1] + -x.shape[-1] % size, axis=x.rank - 1)
        x = x.reshape((*x.shape[:-1], -1, size))
    return x.reshape((x.shape[0], -1))


def _quantize_transposed(bits: int, unit: int, weight: torch.Tensor) -> Dict[str, torch.Tensor]:
    return quantize(weight.T, bits, unit)


def _fan_in_uniform(shape: Tuple[int, ...]) -> np.ndarray:
    return np.random.uniform(-1, 1, shape) / np.sqrt(shape[0])
