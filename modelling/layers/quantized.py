"""Linears and heads whose weights are quantised. They cannot be trained."""

import functools
from dataclasses import dataclass, replace
from typing import Callable, Dict, Optional, Sequence

import popxl
import torch
from popxl import Tensor, ops
from popxl_addons import NamedTensors
from popxl_addons.layers.linear_gq import LinearGQ

from .. import kernels
from ..config import ModelConfig
from ..parallel.module import TPModule
from ..parallel.parameter import Parameter, Split
from ..quantization import CODES, GROUP, OFFSETS, SCALES, quantize

Encoding = Callable[[torch.Tensor], Dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Part(Parameter):
    """One of the tensors that stand for the `weight` of the same module."""

    #: Gives them all, by name, from that whole weight.
    encode: Optional[Encoding] = None


def declare_codes(
    module: TPModule, shape: Sequence[int], split: Split, bits: int, encode: Encoding
) -> None:
    """`shape` and `split` are in outputs and groups."""
    for name, size in ((CODES, GROUP if bits == 8 else GROUP // 4), (SCALES, 1), (OFFSETS, 1)):
        module.declare(name, Part((*shape, size), split, encode=encode))


def codes_of(module: TPModule, bits: int) -> Sequence[Tensor]:
    # LinearGQ's words are unsigned, but PyTorch computes only with signed ones.
    codes = module.parameter(CODES, popxl.uint8 if bits == 8 else popxl.int16)
    return [codes, *(module.parameter(name, popxl.float16) for name in (SCALES, OFFSETS))]


def padded_to_groups(x: Tensor, unit: int) -> Tensor:
    for size in (unit, GROUP):
        if x.shape[-1] % size:
            zeros = ops.init((*x.shape[:-1], -x.shape[-1] % size), x.dtype)
            x = ops.concat([x, zeros], axis=x.rank - 1)
        x = x.reshape((*x.shape[:-1], -1, size))
    return x.reshape((x.shape[0], -1))


def groups_in(features: int) -> int:
    return -(-features // GROUP)


class QuantizedLinear(TPModule):
    """Stands in for a split linear. The weight is quantised whole, so tp does not change it."""

    def __init__(
        self,
        config: ModelConfig,
        parameters: Dict[str, Parameter],
        adjust_bias: Optional[Callable[[Tensor], Tensor]] = None,
    ) -> None:
        super().__init__(config.execution.tensor_parallel)
        self._bits, self._fused = config.weight_bits, config.execution.fused
        self._has_bias, self._adjust_bias = "bias" in parameters, adjust_bias
        (inputs, outputs), split = parameters["weight"].shape, parameters["weight"].split
        assert split
        self._unit = split.unit if split.axis == 0 else inputs
        groups = groups_in(self._unit)
        split = replace(split, axis=1, unit=groups) if split.axis == 0 else replace(split, axis=0)
        shape = (outputs, -(-inputs // self._unit) * groups)
        encode = functools.partial(_quantize_transposed, self._bits, self._unit)
        declare_codes(self, shape, split, self._bits, encode)
        if self._has_bias:
            self.declare("bias", parameters["bias"])

    def _product(self, x: Tensor) -> Tensor:
        bias = self.parameter("bias", x.dtype) if self._has_bias else None
        if bias is not None and self._adjust_bias:
            bias = self._adjust_bias(bias)
        x = padded_to_groups(x, self._unit)
        if self._bits == 4 and not self._fused:
            return self._by_linear_gq(x) if bias is None else self._by_linear_gq(x) + bias
        return kernels.quantized_product(x, codes_of(self, self._bits), bias, self._fused)

    def _by_linear_gq(self, x: Tensor) -> Tensor:
        outputs, holders = self.parameters()[CODES].shard_shape[0], self.group.grouping.transpose()
        factories, graph = LinearGQ(outputs, False, holders, GROUP, dim=0).create_graph(x)
        own = {name: self.add_variable_factory(f, name) for name, f in factories.to_dict().items()}
        return graph.bind(NamedTensors(**own)).call(x)[0]


def _quantize_transposed(bits: int, unit: int, weight: torch.Tensor) -> Dict[str, torch.Tensor]:
    return quantize(weight.T, bits, unit)
