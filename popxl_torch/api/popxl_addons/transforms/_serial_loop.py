"""The graph that runs another once for each micro-batch."""

from typing import Any, Dict, Mapping, Optional, Sequence, Tuple, Union

import popxl
from popxl import ops
from popxl_addons.graph import TensorMap, _forward_inputs
from popxl_addons.transforms._remote_handle import (
    Cursor,
    RemoteHandle,
    as_handle,
    check_shard_group,
    reserve,
)
from popxl_addons.utils import suffix_graph_name

_Source = Union[popxl.HostToDeviceStream, RemoteHandle]


class SerialLoop:
    """What one step loads, shares and stores, and the graph that repeats it."""

    def __init__(
        self,
        graph: popxl.Graph,
        steps: int,
        load_handles: Mapping[popxl.Tensor, Any],
        store_streams: Mapping[popxl.Tensor, popxl.DeviceToHostStream],
        store_buffers: Mapping[popxl.Tensor, Any],
        seed_input: Optional[popxl.Tensor],
    ) -> None:
        self.graph = graph
        self.steps = steps
        self.seed_input = seed_input
        self.loads: Dict[popxl.Tensor, _Source] = {
            t: source if isinstance(source, popxl.HostToDeviceStream) else as_handle(source)
            for t, source in self._own(load_handles, graph.inputs, "an input").items()
        }
        if seed_input is not None and (seed_input not in graph.inputs or seed_input in self.loads):
            raise ValueError(f"seed_input must be an input of {graph.name} with no load handle.")
        self.shared = [t for t in graph.inputs if t not in self.loads and t is not seed_input]

        storable = (*graph.inputs, *graph.outputs)
        self.streams = self._own(store_streams, storable, "an input or output")
        # Where each listed tensor ends up. One that came from a buffer is there already.
        self.stored: Dict[popxl.Tensor, RemoteHandle] = {}
        self.stores: Dict[popxl.Tensor, RemoteHandle] = {}
        for t, target in self._own(store_buffers, storable, "an input or output").items():
            source = self.loads.get(t)
            if isinstance(source, RemoteHandle):
                self.stored[t] = source
            else:
                self.stored[t] = self.stores[t] = as_handle(target)

    def build(self, rows: int) -> Tuple[popxl.Graph, Dict[popxl.Tensor, popxl.Tensor]]:
        """Return the looping graph, and its input for each shared input of the original."""
        for t, handle in (*self.loads.items(), *self.stores.items()):
            if isinstance(handle, RemoteHandle):
                check_shard_group(handle, t)
                reserve(handle, self.steps, rows)

        loop = self.graph.ir.create_empty_graph(suffix_graph_name(self.graph.name, "serialised"))
        with loop, popxl.in_sequence():
            row = popxl.graph_input((), popxl.int32, "row")
            seed = self._add_seed_input()
            shared = _forward_inputs(self.graph, self.shared)
            if self.steps == 1:
                self._run_step(Cursor(row, self.steps), seed, shared)
            else:
                carried = [popxl.constant(0, popxl.int32), *([] if seed is None else [seed])]
                ops.repeat(self._body(), self.steps, *carried, row, *shared.values())
        return loop, shared

    def _body(self) -> popxl.Graph:
        """Build one iteration, which carries the step counter and the seed."""
        body = self.graph.ir.create_empty_graph(suffix_graph_name(self.graph.name, "step"))
        with body, popxl.in_sequence():
            step = popxl.graph_input((), popxl.int32, "step")
            seed = self._add_seed_input()
            row = popxl.graph_input((), popxl.int32, "row")
            shared = _forward_inputs(self.graph, self.shared)
            seed = self._run_step(Cursor(row, self.steps, step), seed, shared)
            popxl.graph_output(step + 1)
            if seed is not None:
                popxl.graph_output(seed)
        return body

    def _run_step(
        self, cursor: Cursor, seed: Optional[popxl.Tensor], shared: TensorMap
    ) -> Optional[popxl.Tensor]:
        """Load, call and store. Return the seed of the next step."""
        args = dict(shared)
        if self.seed_input is not None and seed is not None:
            args[self.seed_input], seed = ops.split_random_seed(seed)
        for t, source in self.loads.items():
            if isinstance(source, RemoteHandle):
                args[t] = cursor.load(source, t.name)
            else:
                args[t] = ops.host_load(source, t.name)
        site = ops.call_with_info(self.graph, inputs_dict=args)
        for t, stream in self.streams.items():
            ops.host_store(stream, site.graph_to_parent(t))
        for t, handle in self.stores.items():
            cursor.store(handle, site.graph_to_parent(t))
        return seed

    def _add_seed_input(self) -> Optional[popxl.Tensor]:
        return None if self.seed_input is None else popxl.graph_input((2,), popxl.uint32, "seed")

    def _own(
        self, table: Mapping[popxl.Tensor, Any], allowed: Sequence[popxl.Tensor], role: str
    ) -> Dict[popxl.Tensor, Any]:
        """Return the table's entries for this graph, in its order. Graphs may share a table."""
        own = {t: table[t] for t in allowed if t in table}
        for t in table:
            if t in self.graph and t not in own:
                raise ValueError(f"Cannot transfer {t.id}: it is not {role} of its graph.")
        return own
