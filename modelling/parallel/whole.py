"""The parts of an imported module that no declaration splits."""

from typing import Any, Callable, Dict, Iterator, Union

import popxl
from popxl import Tensor, ops
from torch import nn

from .module import TPModule

_ACTIVATIONS: Dict[type, Callable[[Tensor], Tensor]] = {
    nn.Identity: lambda x: x,
    nn.ReLU: ops.relu,
    nn.SiLU: ops.swish,
    nn.Tanh: ops.tanh,
}


class Whole(TPModule):
    """Holds the children and parameters of its original, and can be called if that is simple."""

    def __getitem__(self, key: Union[int, slice, str]) -> Any:
        return getattr(self, key) if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (child for child in vars(self).values() if isinstance(child, TPModule))

    def build(self, x: Tensor) -> Tensor:
        kind = type(self.original)
        if kind is nn.Sequential:
            for child in self:
                x = child(x)
            return x
        if kind is nn.LayerNorm:
            return self._layer_norm(x)
        if kind is nn.GELU:
            return ops.gelu(x) if self.original.approximate == "tanh" else ops.geluerf(x)
        if kind is nn.Dropout:
            if self.original.training and self.original.p:
                raise ValueError(
                    f"A Dropout of {self.original.p} needs a seed. Call popxl.ops.dropout in its "
                    "place, or import the module after eval() to leave it out."
                )
            return x
        if kind not in _ACTIVATIONS:
            raise ValueError(
                f"An imported {kind.__name__} has no forward pass. Compute it from "
                ".parameter(name, dtype), or give it a subclass of TPModule in splits."
            )
        return _ACTIVATIONS[kind](x)

    def _layer_norm(self, x: Tensor) -> Tensor:
        shape = tuple(self.original.normalized_shape)
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"A LayerNorm over {shape} cannot take the shape {x.shape}.")
        weight, bias = (
            self.parameter(name, x.dtype)
            if name in self._declared
            else ops.init(shape, x.dtype) + popxl.constant(absent, x.dtype)
            for name, absent in (("weight", 1), ("bias", 0))
        )
        rows = x.reshape((-1, weight.nelms))
        normed = ops.layer_norm(rows, weight.flatten(), bias.flatten(), self.original.eps)
        return normed.reshape(x.shape)
