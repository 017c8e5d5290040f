"""Match a caller's arguments with the inputs of the graph that it calls."""

from typing import Any, Dict, Iterable, List, Mapping, Optional

import numpy as np
import torch

from popxl_torch.engine.ir.graph import ProgramError, Value

from ..context import get_current_graph
from ..graph import Graph
from ..tensor import Tensor, _as_tensor, _local_value
from ._shaping import init

Named = Optional[Mapping[Tensor, Any]]

_ARRAYS = " A positional array counts as a list of its rows: wrap it in popxl.constant."


class Arguments:
    """The caller's value for each input. `fault` says why the call will not compile, if so."""

    def __init__(self, graph: Graph, positional: Iterable[Any], named: Named, check: bool) -> None:
        _require_callable(graph)
        self._graph, inputs = graph, graph.inputs
        positional = list(positional)
        flat = [item for argument in positional for item in _spread(argument)]
        has_arrays = any(isinstance(a, (np.ndarray, torch.Tensor)) and a.ndim for a in positional)
        self._advice = _ARRAYS if has_arrays else ""
        if len(flat) > len(inputs):
            raise ValueError(
                f"{graph.name} takes {len(inputs)} inputs, but was given {len(flat)}.{self._advice}"
            )
        given: Dict[Tensor, Any] = dict(zip(inputs, flat))
        known = set(inputs)
        for tensor, argument in (named or {}).items():
            if tensor not in known:
                raise ValueError(f"{tensor!r} in inputs_dict is not an input of {graph.name}.")
            if tensor in given:
                raise ValueError(f"{tensor!r} is given by position, and again in inputs_dict.")
            given[tensor] = argument
        missing = [tensor for tensor in inputs if tensor not in given]
        names = [tensor.name for tensor in missing]
        self.fault = f"The call of {graph.name} lacks the inputs {names}." if missing else ""
        if missing and check:
            raise ValueError(self.fault)
        given.update({tensor: init(**tensor.spec, init_type="undef") for tensor in missing})
        self.values: List[Value] = [self._value(tensor, given[tensor]) for tensor in inputs]

    def _value(self, parameter: Tensor, argument: Any) -> Value:
        value = _local_value(_as_tensor(argument, parameter.dtype))
        if value.spec != parameter._value.spec:
            sharding = " A shard and a whole tensor each need a graph made from their own spec."
            raise ProgramError(
                f"The inputs of {self._graph.name} do not match: {parameter.name} is "
                f"{parameter._value.spec}, but {value.name} is {value.spec}."
                + (sharding if value.spec.meta_shape != parameter.meta_shape else self._advice)
            )
        return value


def _spread(argument: Any) -> Iterable[Any]:
    is_single = isinstance(argument, Tensor) or getattr(argument, "ndim", None) == 0
    return argument if isinstance(argument, Iterable) and not is_single else [argument]


def _require_callable(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, not {graph!r}. Make one with ir.create_graph.")
    caller = get_current_graph()
    if graph.ir is not caller.ir:
        raise ValueError(f"{graph.name} belongs to another Ir than its caller.")
    if graph is graph.main_graph:
        raise ValueError("The main graph cannot be called. Make a subgraph with ir.create_graph.")
    # Nothing calls the main graph, so its calls, which are the most, need no search.
    if caller is not caller.main_graph and caller._core in graph._core.reachable():
        raise ValueError(f"{graph.name} would call itself. For a loop, use ops.repeat.")
