"""Graphs as text."""

import enum
import os
from typing import Any, Dict, Iterable, List, Set

from popxl_torch.engine.ir import graph as engine
from popxl_torch.engine.ir.dtypes import dtype
from popxl_torch.engine.ir.graph import Alias, Node, Place, Spec, Value
from popxl_torch.engine.ir.state import Buffer, Grouping, Stream
from popxl_torch.engine.ops.autograd import BY_PYTORCH, label
from popxl_torch.engine.runtime.meter import describe_loop

from .graph import Graph
from .ir import Ir
from .replica_grouping import _assign
from .tensor import Variable

_UNLISTED = ("specs", "caller", "to")  # attributes that the rest of the line shows
_WIDTH = 100  # beyond which a graph's inputs, or an op's results, get a line each


def listing(program: Any) -> str:
    graph = program if isinstance(program, Graph) else getattr(program, "graph", None)
    if isinstance(graph, Graph):
        return "\n\n".join(map(_Listing(graph.ir).graph, _with_callees(graph._core)))
    ir = getattr(program, "_ir", None) if hasattr(program, "run") else program
    if not isinstance(ir, Ir):
        raise TypeError(f"Expected an Ir, a graph or a Session, not {program!r}.")
    writer = _Listing(ir)
    parts = [writer.heading(), *map(writer.graph, _with_callees(ir.main_graph._core))]
    steps = program._executable.program.walk() if hasattr(program, "_executable") else ()
    loops = [f"# Loop {loop.name}: {loop.status}" for loop in map(describe_loop, steps) if loop]
    return "\n\n".join([*parts, "\n".join(loops)] if loops else parts)


def own_listing(graph: Graph) -> str:
    """List one graph, without the graphs that it calls."""
    return _Listing(graph.ir).graph(graph._core)


def _with_callees(graph: engine.Graph) -> List[engine.Graph]:
    """Return a graph and all that it calls, breadth first."""
    graphs, seen = [graph], {graph}
    for caller in graphs:
        for callee in (callee for node in caller.nodes for callee in node.callees):
            if callee not in seen:
                seen.add(callee)
                graphs.append(callee)
    return graphs


class _Listing:
    def __init__(self, ir: Ir) -> None:
        self._ir = ir
        self._buffers: Dict[Buffer, str] = {}

    def heading(self) -> str:
        ir = self._ir
        lines = [
            f"Ir(replication={ir.replication_factor}, num_host_transfers={ir.num_host_transfers})"
        ]
        variables = [f"  {self._variable(variable)}" for variable in ir._variables]
        for node in ir._nodes():
            if "buffer" in node.attrs:
                self._attribute(node.attrs["buffer"])
        inputs = ir.get_all_h2d_streams()
        used = inputs | ir.get_all_d2h_streams()
        for core, stream in ir._streams.items():
            if stream in used:
                lines.append(f"  {'h2d' if stream in inputs else 'd2h'} {core.name}: {core.spec}")
        for buffer, name in self._buffers.items():
            lines.append(f"  buffer {name}: {buffer.entries} x {buffer.spec}")
        return "\n".join(lines + variables)

    def graph(self, graph: engine.Graph) -> str:
        names = _Names()
        inputs = [("ref " * (v in graph.by_ref)) + names.declared(v) for v in graph.inputs]
        title = f"graph {graph.name or 'main'}"
        lines = [f"{title} ({', '.join(inputs)}):" if inputs else f"{title}:"]
        if len(lines[0]) > _WIDTH:
            lines = [f"{title} (", *(f"    {each}," for each in inputs), "):"]
        for node in graph.nodes:
            lines += names.constants(node.inputs)
            lines.append(f"  {self._node(node, names)}")
        if graph.outputs:
            lines += names.constants(graph.outputs)
            lines.append(f"  return {', '.join(map(names.operand, graph.outputs))}")
        return "\n".join(lines)

    def _variable(self, variable: Variable) -> str:
        core = variable._core
        parts = [f"variable {variable.name}: {Spec(core.shape, variable.dtype)}"]
        if len(core.grouping.assignment) > 1:
            parts.append(f"equal in {_grouping(core.grouping)}")
        if core.shards > 1:
            parts.append(f"in {core.shards} shards")
        if core.value is None:
            parts.append(f"at {self._attribute(core.buffer)}[{core.entry}]")
        return ", ".join(parts)

    def _node(self, node: Node, names: "_Names") -> str:
        arguments = [callee.name for callee in node.callees]
        arguments += [
            ("ref " * (index in node.by_ref)) + names.operand(value)
            for index, value in enumerate(node.inputs)
        ]
        attrs = node.attrs["attrs"] if node.op is BY_PYTORCH else node.attrs
        arguments += [
            f"{key}={self._attribute(value)}"
            for key, value in attrs.items()
            if key not in _UNLISTED and value is not None
        ]
        name = label(node.op, node.attrs) + "_" * (node.alias is not Alias.NONE)
        line = f"{name}({', '.join(arguments)})"
        if node.outputs:
            results = list(map(names.declared, node.outputs))
            separator = ", " if len(", ".join(results)) <= _WIDTH else ",\n  "
            line = f"{separator.join(results)} = {line}"
            if node.outputs[0].place not in (None, Place()):
                line += f" on {node.outputs[0].place}"
        return f"{line}  # {os.path.basename(node.location)}"

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Buffer):
            return self._buffers.setdefault(value, f"remote{len(self._buffers)}")
        if isinstance(value, Grouping):
            return _grouping(value)
        if isinstance(value, (Stream, dtype, enum.Enum)):
            return value.name
        return str(value) if isinstance(value, Spec) else repr(value)


class _Names:
    """Unique names for one graph's tensors, since those that autodiff makes may share one."""

    def __init__(self) -> None:
        self._names: Dict[Value, str] = {}
        self._counts: Dict[str, int] = {}
        self._taken: Set[str] = set()

    def declared(self, value: Value) -> str:
        return f"{self._name(value)}: {value.spec}"

    def operand(self, value: Value) -> str:
        if value.data is None or value.shape:
            return self._name(value)
        number = value.data.item()
        return f"{number:.7g}" if isinstance(number, float) else str(number)

    def constants(self, values: Iterable[Value]) -> List[str]:
        """Return lines that declare new constants. Scalars are written inline instead."""
        new = (v for v in values if v.data is not None and v.shape and v not in self._names)
        return [f"  {self.declared(value)} = constant" for value in new]

    def _name(self, value: Value) -> str:
        if value not in self._names:
            name = value.name
            while name in self._taken:
                self._counts[value.name] = self._counts.get(value.name, 0) + 1
                name = f"{value.name}'{self._counts[value.name]}"
            self._taken.add(name)
            self._names[value] = name
        return self._names[value]


def _grouping(grouping: Grouping) -> str:
    stride = grouping.members(0)[1] if grouping.size > 1 else 1
    if list(grouping.assignment) == _assign(len(grouping.assignment), stride, grouping.size):
        return f"groups(size={grouping.size}, stride={stride})"
    return f"groups(assignment={list(grouping.assignment)})"
