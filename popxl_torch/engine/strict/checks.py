"""Refuse the nodes that the SDK accepts when they are made, but cannot compile."""

from ..ir import dtypes
from ..ir.graph import Node, ProgramError
from ..ops.collectives import SUM_BACKWARDS

_NOT_ON_IPUS = (dtypes.bfloat16, dtypes.float64, dtypes.complex64, dtypes.complex128)


def check_node(node: Node, strict: bool) -> None:
    if node.fault:
        raise ProgramError(f"{node.op.name} at {node.location}: {node.fault}")
    if strict and (fault := _sdk_fault(node)):
        raise ProgramError(f"{node.op.name} at {node.location} {fault}")


def _sdk_fault(node: Node) -> str:
    if node.op.fast_only:
        return "exists only in fast mode, not on an IPU. Write it with PopXL's own ops."
    for value in node.inputs + node.outputs:
        if value.dtype in _NOT_ON_IPUS:
            return f"uses {value.dtype.name}, in which IPUs do not compute. Use float32 or float16."
    if node.op is SUM_BACKWARDS:
        return (
            "does not compile as it is. Once every graph is built and differentiated, "
            "call popxl_addons.patterns.apply_pre_alias_patterns(ir)."
        )
    return node.op.sdk_fault
