"""Running one module on given data."""

import dataclasses
from typing import Any, Callable, Iterable, List, Mapping, Optional, Union

import numpy as np
import popxl
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_store

_Weights = Mapping[popxl.Variable, np.ndarray]


def ops_of_type(ops: Iterable[Any], op_type: type) -> int:
    """How many of the given objects are instances of a type."""
    return sum(isinstance(op, op_type) for op in ops)


@dataclasses.dataclass
class TensorInput:
    """Marks an argument of `run_module` as a tensor."""

    data: Any
    dtype: Optional[popxl.dtype] = None


def run_module(
    module: Module,
    *args: Any,
    weights: Union[_Weights, Callable[[NamedTensors], _Weights], None] = None,
    **kwargs: Any,
) -> List[np.ndarray]:
    """Build a module on one replica, run it once and return its outputs."""
    if any(isinstance(value, TensorInput) for value in kwargs.values()):
        raise ValueError("run_module takes each TensorInput by position, not by keyword.")
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        values = [
            popxl.variable(a.data, a.dtype) if isinstance(a, TensorInput) else a for a in args
        ]
        factories, graph = module.create_graph(*values, **kwargs)
        variables = factories.init()
        outputs = graph.bind(variables).call(*(v for v in values if isinstance(v, popxl.Tensor)))
        streams = [host_store(t) for t in outputs]

    session = popxl.Session(ir, "ipu_hw")
    if weights is not None:
        session.write_variables_data(dict(weights(variables) if callable(weights) else weights))
    with session:
        results = session.run()
    return [results[stream] for stream in streams]
