"""Which IPU and tile set a tensor lies on. Placement never changes a value."""

from typing import List

from popxl_torch.engine.ir.graph import Node, Place, Value
from popxl_torch.engine.ops import control


def place(node: Node, here: Place) -> None:
    """Put a new node's results `here`, and also those of its operands that lie nowhere yet."""
    if node.callees:
        for outer, inner in zip(node.outputs, node.callees[0].outputs):
            outer.place = inner.place
        return
    operands = _bound_operands(node)
    known = {value.place: value for value in operands if value.place}
    if len(known) > 1:
        first, second, *_ = known
        copy = "ops.io_tile_copy(t)" if first.ipu == second.ipu else "ops.ipu_copy(t, destination)"
        raise ValueError(
            f"{node.op.name} needs its operands in one place, but {known[first].name!r} is on "
            f"{first} and {known[second].name!r} on {second}. Move one with {copy}."
        )
    for value in operands:
        value.place = value.place or here
    for value in node.outputs:
        value.place = here


def _bound_operands(node: Node) -> List[Value]:
    """Return the operands that must be local: all but constants and the offsets of transfers."""
    has_offset = node.op in (control.REMOTE_LOAD, control.REMOTE_STORE)
    return [value for value in node.inputs[has_offset:] if value.data is None]
