"""Add the engine's ops to the current graph."""

import operator
from typing import Any, Iterable, List, Optional, Union

from popxl_torch.engine.ir.graph import Alias, Graph, Node, Op

from ..context import _scoped, get_current_context, get_current_graph
from ..tensor import Tensor, _local_value, _open_graph


def current_core() -> Graph:
    return _open_graph()._core


def recorded(node: Node) -> List[Tensor]:
    """Order and name a node that was just made, and return its results."""
    get_current_context()._order(node)
    for value in node.outputs:
        value.name = _scoped(value.name)
    return [Tensor._of(value) for value in node.outputs]


def apply_many(op: Op, *operands: Tensor, alias: Alias = Alias.NONE, **attrs: Any) -> List[Tensor]:
    values = [_local_value(t) for t in operands]
    if alias is Alias.WRITE:
        (result,) = op.specs([value.spec for value in values], attrs)
        if (result.shape, result.dtype) != (values[0].shape, values[0].dtype):
            raise ValueError(
                f"The result of {op.name}, {result}, does not fit in {operands[0]!r}. "
                "Use the op's copying form."
            )
    node = current_core().add_node(op, values, **attrs)
    node.alias = alias
    return recorded(node)


def apply(op: Op, *operands: Tensor, **attrs: Any) -> Tensor:
    return apply_many(op, *operands, **attrs)[0]


def overwrite(op: Op, *operands: Tensor, **attrs: Any) -> Tensor:
    """Write the op's result over its first operand."""
    return apply(op, *operands, alias=Alias.WRITE, **attrs)


def uncompilable(result: Tensor, fault: str) -> None:
    """Mark the op that made `result` as one that the SDK builds, but refuses to compile."""
    nodes = reversed(current_core().nodes)
    next(node for node in nodes if result._value in node.outputs).fault = fault


def renamed(t: Tensor, name: Optional[str]) -> Tensor:
    if name:
        del get_current_graph()._tensors[t.name]
        t._value.name = _scoped(name)
        Tensor.__init__(t, t._value)
    return t


def axis_of(t: Tensor, axis: int) -> int:
    rank = len(_local_value(t).shape)
    if not -rank <= axis < rank:
        raise ValueError(f"{t!r} has no axis {axis}.")
    return operator.index(axis) % rank


def as_list(items: Union[int, Iterable[Any], None]) -> List[Any]:
    return list(items) if isinstance(items, Iterable) else [items]


def check_memory_proportion(proportion: Optional[float]) -> None:
    """Check a hint for an IPU's planner, which changes no value."""
    if proportion is not None and not 0 <= proportion <= 1:
        raise ValueError(f"available_memory_proportion lies from 0 to 1, unlike {proportion}.")
