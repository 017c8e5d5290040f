"""A graph of ops, which is also the context in which they are made."""

from typing import TYPE_CHECKING, Any, Dict, List, Optional, Set, Tuple

from popxl_torch.engine.ir import graph as engine
from popxl_torch.engine.ir.notices import add_location

from .context import _Hooks, get_current_context
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from .ir import Ir
    from .transforms.autodiff import GradGraphInfo


class Graph(_Hooks):
    """Made by `Ir.create_graph` and `Ir.create_empty_graph`."""

    def __init__(self, ir: "Ir", core: engine.Graph) -> None:
        super().__init__()
        self._ir, self._core = ir, core
        self._tensors: Dict[str, Tensor] = {}
        self._written_gradient: Optional[GradGraphInfo] = None  # set by the addons' call_module
        core.handle = self
        ir._graphs.append(self)

    @classmethod
    def _of(cls, ir: "Ir", core: engine.Graph) -> "Graph":
        return core.handle or cls(ir, core)

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def id(self) -> str:
        return self._core.name

    @property
    def ir(self) -> "Ir":
        return self._ir

    @property
    def main_graph(self) -> "Graph":
        return self._ir.main_graph

    @property
    def inputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._core.inputs))

    @property
    def inputs_by_name(self) -> Dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.inputs}

    @property
    def outputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._core.outputs))

    @property
    def tensors(self) -> Tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> Tuple[Variable, ...]:
        return tuple(tensor for tensor in self.tensors if isinstance(tensor, Variable))

    @property
    def constants(self) -> Tuple[Constant, ...]:
        return tuple(tensor for tensor in self.tensors if isinstance(tensor, Constant))

    @property
    def called_graphs(self) -> List["Graph"]:
        callees = dict.fromkeys(callee for node in self._core.nodes for callee in node.callees)
        return [Graph._of(self._ir, callee) for callee in callees]

    @property
    def _by_ref_inputs(self) -> Set[Tensor]:
        return set(map(Tensor._of, self._core.by_ref))

    def _remove_output(self, t: Tensor) -> None:
        self._core.remove_output(t._value)

    def get_tensor(self, tensor_id: str) -> Tensor:
        prefix = f"{self.name}/" if self.name else ""
        if not tensor_id.startswith(prefix) or tensor_id[len(prefix) :] not in self._tensors:
            raise engine.ProgramError(f"{self!r} has no tensor with the id {tensor_id!r}.")
        return self._tensors[tensor_id[len(prefix) :]]

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value._value.graph is self._core

    def __enter__(self) -> "Graph":
        get_current_context().push_graph(self)
        return self

    def __exit__(self, exc_type: Any, exc: Any, traceback: Any) -> None:
        get_current_context().pop_graph()
        if exc is not None:
            add_location(exc)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            raise TypeError(f"A Graph cannot be compared with {other!r}.")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Graph[id={self.id}]"
