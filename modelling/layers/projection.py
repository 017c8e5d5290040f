"""The linear layers of a block, with their quantised weights and LoRA adapters."""

import itertools
from dataclasses import replace
from typing import Callable, Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops
from popxl_addons import NamedTensors
from popxl_addons.layers.linear_gq import LinearGQ

from .. import kernels
from ..config import ModelConfig
from ..lora import LoRA
from ..parallel.module import TPModule
from ..parallel.parameter import ROWS, Parameter, Split, xavier_normal
from ..quantization import CODES, FINE, GROUP, SPREADS, LinearScheme, count_groups
from .quantized import QuantizedPart, declare_quantized, pad_to_groups, quantized_weight


class Projection(TPModule):
    """One shard's part of a linear layer, for use inside an open region. It has no collectives.

    Split by columns, it gives this shard's outputs, and may have a bias. Split by rows, it gives a
    partial sum. Padding needs no mask, since attention and every activation map 0 to 0.

    `name` is its path within a block. The config decides its `bits` and whether it has an
    `adapter`. With both, only the adapter can be trained. With `ends_in_values`, the last of the
    split's sections is attention's values.
    """

    #: Called with each input as the graph is built.
    observer: Optional[Callable[[Tensor], None]] = None

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        inputs: int,
        outputs: int,
        split: Split,
        bias: bool = False,
        ends_in_values: bool = False,
    ) -> None:
        super().__init__(split.shards)
        self.config, self.inputs, self.outputs, self.split = config, inputs, outputs, split
        self.bits, self.has_bias = config.weight_bits, bias
        if config.rounding:
            # No group crosses a unit of the split, so that tp does not change the rounding.
            unit = split.unit if split.axis == ROWS else inputs
            values = split.sizes(outputs)[-1] if ends_in_values else 0
            self._scheme = LinearScheme(config.rounding, inputs, unit, values)
            self._declare_quantized_weight()
        else:
            shape = inputs, outputs
            self.declare("weight", Parameter(shape, split, xavier_normal, transposed=True))
        if bias:
            self.declare("bias", Parameter((outputs,), replace(split, axis=0)))
        self.adapter = self._make_adapter(name, config.lora) if config.lora else None

    def local(self, x: Tensor, seed: Optional[Tensor]) -> Tensor:
        """Return this shard's part of the product. `seed` is for the adapter's dropout."""
        if self.observer:
            self.observer(x)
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

    def _declare_quantized_weight(self) -> None:
        scheme, by_rows = self._scheme, self.split.axis == ROWS
        each = count_groups(scheme.unit)
        groups, fine = self.inputs // scheme.unit * each, scheme.fine_outputs
        # Codes are (outputs, groups), the other way round from the weight.
        split = replace(self.split, axis=1, unit=each) if by_rows else replace(self.split, axis=0)
        if fine:
            declare_quantized(self, (fine, groups), replace(split, sections=1), 8, scheme, FINE)
            split = replace(split, sections=tuple(split.sizes(self.outputs)[:-1]))
        declare_quantized(self, (self.outputs - fine, groups), split, self.bits, scheme)
        if scheme.has_spreads:
            spreads = QuantizedPart((self.inputs,), self.split if by_rows else None, scheme=scheme)
            self.declare(SPREADS, spreads)

    def _quantized_product(self, x: Tensor) -> Tensor:
        scheme, bias = self._scheme, self._bias(x.dtype) if self.has_bias else None
        even = x * self.parameter(SPREADS, x.dtype) if scheme.has_spreads else x
        if not scheme.fine_outputs:
            return self._times_codes(even, self.bits, bias)
        both = [self._times_codes(even, self.bits, None), self._times_codes(x, 8, None, FINE)]
        y = ops.concat(both, axis=1)
        return y if bias is None else y + bias

    def _times_codes(
        self, x: Tensor, bits: int, bias: Optional[Tensor], prefix: str = ""
    ) -> Tensor:
        x, fused = pad_to_groups(x, self._scheme.unit), self.config.execution.fused
        if bits == 4 and not fused:
            y = self._linear_gq(x)
            return y if bias is None else y + bias
        return kernels.quantized_product(x, quantized_weight(self, bits, prefix), bias, fused)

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


def _fan_in_uniform(shape: Tuple[int, ...]) -> np.ndarray:
    return np.random.uniform(-1, 1, shape) / np.sqrt(shape[0])
