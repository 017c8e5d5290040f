"""Running one of two graphs."""

from typing import Any, Iterable, Optional, Tuple

from popxl_torch.engine.ir.graph import ProgramError
from popxl_torch.engine.ops import control

from .. import dtypes
from ..graph import Graph
from ..tensor import Tensor, _local_value
from ._arguments import Arguments, Named
from ._record import current_core, recorded
from .call import CallSiteInfo

_NO_REFERENCES = "A branch takes no by-reference input. Return the value, or use a remote buffer."


class ConditionalSiteInfo(CallSiteInfo):
    """The caller's inputs are the condition, the then branch's, and the else branch's."""

    @property
    def called_graph(self) -> Any:
        """The pair (then, else)."""
        return self._graphs

    @property
    def _graphs(self) -> Tuple[Graph, ...]:
        return tuple(callee.handle for callee in self._node.callees)

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        return 1 + idx + (0 if then_branch else len(self._node.callees[0].inputs))

    def parent_to_graph_input_index(self, idx: int) -> int:
        if not 0 < idx < len(self._node.inputs):
            raise ValueError(f"Input {idx} of this conditional belongs to neither branch.")
        return idx - self.graph_to_parent_input_index(0, self.is_parent_index_in_then_branch(idx))

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        return 0 < idx <= len(self._node.callees[0].inputs)

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return idx

    parent_to_graph_output_index = graph_to_parent_output_index

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        raise NotImplementedError(_NO_REFERENCES)


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Optional[Iterable[Any]] = None,
    else_inputs: Optional[Iterable[Any]] = None,
    then_inputs_dict: Named = None,
    else_inputs_dict: Named = None,
) -> Tuple[Tensor, ...]:
    inputs = then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    return conditional_with_info(cond, then_branch, else_branch, *inputs).outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Optional[Iterable[Any]] = None,
    else_inputs: Optional[Iterable[Any]] = None,
    then_inputs_dict: Named = None,
    else_inputs_dict: Named = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    if _local_value(cond).dtype is not dtypes.bool or cond.nelms != 1:
        raise ProgramError(f"A condition is one bool, unlike {cond!r}. Cast it to popxl.bool.")
    then = Arguments(then_branch, _positional(then_inputs), then_inputs_dict, check_inputs)
    otherwise = Arguments(else_branch, _positional(else_inputs), else_inputs_dict, check_inputs)
    branches = then_branch._core, else_branch._core
    if len(branches[0].outputs) != len(branches[1].outputs):
        counts = " and ".join(f"{branch.name} has {len(branch.outputs)}" for branch in branches)
        raise ValueError(f"Both branches need the same number of outputs, but {counts}.")
    if any(branch.by_ref for branch in branches):
        raise NotImplementedError(_NO_REFERENCES)
    values = then.values + otherwise.values
    node = control.add_conditional(current_core(), cond._value, branches, values)
    node.fault = then.fault or otherwise.fault
    recorded(node)
    return ConditionalSiteInfo(node)


def _positional(inputs: Any) -> Iterable[Any]:
    return () if inputs is None else [inputs] if isinstance(inputs, Tensor) else inputs
