"""Linear layers split by columns or by rows. Weights are (in, out)."""

from typing import Any, Callable, Optional, Sequence, Tuple, Union

import numpy as np
import popxl
import torch
from popxl import Tensor, ops

from .arguments import check_fusing, check_sizes, initialiser
from .group import Group, Replicas, pad_or_trim
from .module import TPModule
from .parameter import COLUMNS, ROWS, Parameter, Shape, Split, xavier_normal
from .transfer import is_conv1d


class ColumnParallelLinear(TPModule):
    """A linear layer split by output features. It opens a split region on an identical input.

    A list of `out_features` gives a tuple of outputs, from one product and one collective. One
    number gives one output, of `sections` equal parts. Each output or part is split in whole
    `unit`s, such as heads. With `gather_output`, every shard gets all the features instead.

    With `sequence_parallel` the input is this replica's share of the tokens.
    """

    def __init__(
        self,
        in_features: int,
        out_features: Union[int, Sequence[int]],
        replica_grouping: Replicas,
        *,
        bias: bool = True,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        fuse_sequence_parallel: bool = False,
        init_method: Callable[..., Any] = xavier_normal,
        unit: int = 1,
        sections: int = 1,
        pad_to_multiple: int = 1,
    ) -> None:
        super().__init__(replica_grouping)
        check_sizes(in_features=in_features, unit=unit, sections=sections)
        check_sizes(pad_to_multiple=pad_to_multiple)
        check_fusing(sequence_parallel, fuse_sequence_parallel)
        self._several = isinstance(out_features, Sequence)
        outputs = tuple(out_features) if isinstance(out_features, Sequence) else (out_features,)
        if not outputs or (self._several and sections > 1):
            raise ValueError(
                f"out_features is one number, which may have sections, or a list of one or more, "
                f"not {out_features} with sections={sections}."
            )
        for size in outputs:
            _check_units("out_features", size, unit, sections)
        self._has_bias, self._gathers = bias, gather_output
        self._sequence_parallel, self._fused = sequence_parallel, fuse_sequence_parallel

        draw = initialiser(init_method, transposed=True)

        def draw_each(shape: Shape) -> np.ndarray:
            return np.concatenate([draw((shape[0], size)) for size in outputs], 1)

        parts = outputs if self._several else sections
        columns, elements = (
            Split(axis, self.group.size, unit * pad_to_multiple, parts) for axis in (COLUMNS, 0)
        )
        shape, init = (in_features, sum(outputs)), draw_each if self._several else draw
        self.declare("weight", Parameter(shape, columns, init, transposed=True))
        if bias:
            self.declare("bias", Parameter(shape[1:], elements))
        self._sizes, self._widths = columns.sizes(shape[1]), columns.widths(shape[1])

    def build(self, x: Tensor, tokens: Optional[int] = None) -> Any:
        """`tokens` is how many the shares hold together, if the last of them have padding."""
        _check_features(self, x, self._declared["weight"].shape[0], "in_features")
        if self._sequence_parallel:
            _check_tokens(x)
            tokens = x.shape[0] * self.group.size if tokens is None else tokens
            x = self.group.open_tokens(x, tokens, self._fused)
        elif tokens is None or tokens == x.shape[0]:
            x = self.group.open(x)
        else:
            raise ValueError(
                f"tokens={tokens} with an input of {x.shape[0]} needs sequence_parallel=True."
            )
        rows = x.reshape((-1, x.shape[-1]))
        if self._gathers:
            outputs = self._gather_outputs(self._product(rows))
        else:
            y = self.local(rows)
            outputs = ops.split(y, self._widths, axis=1) if self._several else [y]
        outputs = tuple(output.reshape((*x.shape[:-1], -1)) for output in outputs)
        return outputs if self._several else outputs[0]

    def local(self, x: Tensor) -> Tensor:
        """Return this shard's features of all outputs, inside a region that is already open."""
        return _zero_padding(self._product(x), self._sizes, self._widths, self.group)

    def _product(self, x: Tensor) -> Tensor:
        weight = self.parameter("weight", x.dtype)
        if not self._has_bias:
            return x @ weight
        bias = self.parameter("bias", x.dtype)  # first, so the product can add it before rounding
        return x @ weight + bias

    @classmethod
    def _shaped_like(
        cls, module: Any, replicas: Replicas, **options: Any
    ) -> "ColumnParallelLinear":
        several = isinstance(module, torch.nn.ModuleList)
        ins, outs, biases = zip(*map(_linear_sizes, module if several else [module]))
        if len(set(ins)) > 1 or len(set(biases)) > 1:
            raise ValueError(
                f"Layers that are joined must agree in their input features, {list(ins)}, "
                f"and in having a bias, {list(biases)}."
            )
        return cls(ins[0], outs if several else outs[0], replicas, bias=biases[0], **options)

    def _gather_outputs(self, y: Tensor) -> Sequence[Tensor]:
        by_shard = self.group.gather(y).reshape((y.shape[0], self.group.size, -1))
        parts = [
            part.reshape((y.shape[0], -1)) for part in ops.split(by_shard, self._widths, axis=2)
        ]
        parts = [pad_or_trim(part, size, axis=1) for part, size in zip(parts, self._sizes)]
        return parts if self._several or len(parts) == 1 else [ops.concat(parts, axis=1)]


class RowParallelLinear(TPModule):
    """A linear layer split by input features. It closes a split region with an all-reduce.

    Without `input_is_parallel` it takes all the features, and picks out its own. With
    `sequence_parallel` the output is this replica's share of the tokens.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        replica_grouping: Replicas,
        *,
        bias: bool = True,
        input_is_parallel: bool = True,
        sequence_parallel: bool = False,
        fuse_sequence_parallel: bool = False,
        init_method: Callable[..., Any] = xavier_normal,
        unit: int = 1,
    ) -> None:
        super().__init__(replica_grouping)
        check_sizes(out_features=out_features, unit=unit)
        _check_units("in_features", in_features, unit)
        check_fusing(sequence_parallel, fuse_sequence_parallel)
        self._has_bias, self._input_is_parallel = bias, input_is_parallel
        self._sequence_parallel, self._fused = sequence_parallel, fuse_sequence_parallel
        rows, init = Split(ROWS, self.group.size, unit), initialiser(init_method, transposed=True)
        self.declare("weight", Parameter((in_features, out_features), rows, init, transposed=True))
        if bias:
            self.declare("bias", Parameter((out_features,), summed=sequence_parallel))

    def build(self, x: Tensor) -> Tensor:
        weight = self._declared["weight"]
        size, width = weight.shape[0], weight.shard_shape[0]
        if self._input_is_parallel:
            meaning = f"one of {self.group.size} shards of {size}, as input_is_parallel is True"
            _check_features(self, x, width, meaning)
            own = self._zero_padded_inputs(x.reshape((-1, width)))
        else:
            _check_features(self, x, size, "all of them, as input_is_parallel is False")
            own = self.group.scatter(x.reshape((-1, size)), width)
        bias = self.parameter("bias", x.dtype) if self._has_bias else None
        partial = self._product(own).reshape((*x.shape[:-1], -1))
        if not self._sequence_parallel:
            y = self.group.close(partial)
            return y if bias is None else y + bias
        _check_tokens(x)
        y = self.group.close_tokens(partial, self._fused)
        if bias is not None and x.shape[0] % self.group.size:  # padding stays zero
            is_real = popxl.constant(np.ones((x.shape[0],) + (1,) * (x.rank - 1)), x.dtype)
            bias = bias * self.group.share_of(is_real)
        return y if bias is None else y + bias

    def local(self, x: Tensor) -> Tensor:
        """Return this shard's partial sum, without the bias. The caller closes the region."""
        return self._product(self._zero_padded_inputs(x))

    def _zero_padded_inputs(self, x: Tensor) -> Tensor:
        weight = self._declared["weight"]
        return _zero_padding(x, weight.shape[:1], weight.shard_shape[:1], self.group)

    def _product(self, x: Tensor) -> Tensor:
        return x @ self.parameter("weight", x.dtype)

    @classmethod
    def _shaped_like(cls, module: Any, replicas: Replicas, **options: Any) -> "RowParallelLinear":
        in_features, out_features, bias = _linear_sizes(module)
        return cls(in_features, out_features, replicas, bias=bias, **options)


def _linear_sizes(module: Any) -> Tuple[int, int, bool]:
    if is_conv1d(module):
        return module.weight.shape[0], module.nf, module.bias is not None
    if not isinstance(module, torch.nn.Linear):
        raise ValueError(f"Columns and rows are a Linear's, not a {type(module).__name__}'s.")
    return module.in_features, module.out_features, module.bias is not None


def _zero_padding(x: Tensor, sizes: Sequence[int], widths: Sequence[int], group: Group) -> Tensor:
    """Zero the padding and its gradient. Otherwise an activation like sigmoid would train it."""
    if sum(sizes) == sum(widths) * group.size:
        return x
    sections = [np.arange(width * group.size) < size for size, width in zip(sizes, widths)]
    table = np.concatenate([section.reshape(group.size, -1) for section in sections], 1)
    is_real = ops.greater(group.share_of(popxl.constant(table, popxl.int32)), popxl.constant(0))
    return ops.where(is_real.flatten(), x, popxl.constant(0, x.dtype))


def _check_units(name: str, size: int, unit: int, sections: int = 1) -> None:
    check_sizes(**{name: size})
    if size % (unit * sections):
        parts = f"{sections} equal sections of " if sections > 1 else ""
        raise ValueError(f"{name} of {size} does not make {parts}whole units of {unit}.")


def _check_features(layer: TPModule, x: Tensor, expected: int, meaning: str) -> None:
    if not x.dtype.is_floating_point:  # the weights take the input's type
        raise ValueError(f"{type(layer).__name__} takes floating-point features, not {x.dtype}.")
    if x.shape[-1:] != (expected,):
        raise ValueError(
            f"{type(layer).__name__} takes {expected} features ({meaning}), "
            f"but its input has shape {x.shape}."
        )


def _check_tokens(x: Tensor) -> None:
    if x.rank < 2:
        raise ValueError(f"sequence_parallel needs an axis of tokens, which {x.shape} lacks.")
