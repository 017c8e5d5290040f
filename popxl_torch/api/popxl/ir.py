"""A whole program: its graphs, variables, streams and options."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Set, Union

import popdist

from popxl_torch.engine.comms.processes import world
from popxl_torch.engine.ir import graph as engine
from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ops import collectives, control

from ._dot import as_dot
from ._tracing import graph_name, trace
from .graph import Graph
from .replica_grouping import ReplicaGrouping
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Variable


@dataclass
class _SessionOptions:
    """These steer Graphcore's compiler and hardware. Here, products accumulate in float32."""

    partialsTypeMatMuls: str = ""
    enableStochasticRounding: bool = False
    numIOTiles: int = 0
    engineOptions: Dict[str, str] = field(default_factory=dict)
    enableInplaceAmbiguityChecking: bool = True
    enableStableNorm: bool = False
    aliasZeroCopy: bool = True


class _Bindings:
    """Stands for the SDK's C++ object, through which programs reach the options."""

    def __init__(self) -> None:
        self._options = _SessionOptions()

    def getSessionOptions(self) -> _SessionOptions:
        return self._options


class Ir:
    _ids = itertools.count()

    def __init__(self, replication: Union[int, str] = 1) -> None:
        self._id = next(self._ids)
        self._frozen = False
        self._host_is_stale = False  # from a run until the next download
        self._pb_ir = _Bindings()
        self._graphs: List[Graph] = []
        self._main_graph = Graph(self, engine.Graph(""))
        self._graph_count = 0
        self._last_ipu = 0
        self._buffer_ids = itertools.count(1)
        self._stream_names: Set[str] = set()
        self._variables: List[Variable] = []
        self._streams: Dict[Any, Stream] = {}
        self._is_launched = replication == "popdist"
        self._instance, self._instances = world() if self._is_launched else (0, 1)
        self._replicas = 1
        self._all_replicas = self.replica_grouping()  # what an omitted grouping means
        self._replicate(popdist.getNumTotalReplicas() if self._is_launched else int(replication))
        self.num_host_transfers = 1

    @property
    def id(self) -> int:
        return self._id

    @property
    def main_graph(self) -> Graph:
        return self._main_graph

    @property
    def replication_factor(self) -> int:
        return self._replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        self._replicate(value)
        if self._is_launched:
            warn(
                "Under poprun, assigning replication_factor sets the replicas of each instance, "
                'not their total. Leave it alone on an Ir made with "popdist": give the total to '
                "poprun, or here in POPDIST_NUM_TOTAL_REPLICAS."
            )

    @property
    def instance_replication_factor(self) -> int:
        return self._replicas // self._instances

    @property
    def num_host_transfers(self) -> int:
        return self._transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._transfers = self._changeable("num_host_transfers", value)

    def create_graph(self, fn: Any, *args: Any, **kwargs: Any) -> Graph:
        """Run `fn` once in a new graph, whose inputs stand for the tensors among the arguments."""
        with self.create_empty_graph(graph_name(fn)) as graph:
            trace(fn, args, kwargs)
        return graph

    def create_empty_graph(self, name: Optional[str] = None) -> Graph:
        self._require_open()
        self._graph_count += 1
        return Graph(self, engine.Graph(f"{name or 'graph'}_subgraph({self._graph_count - 1})"))

    def replica_grouping(
        self, stride: int = 1, group_size: Optional[int] = None
    ) -> ReplicaGrouping:
        return ReplicaGrouping._strided(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        return ReplicaGrouping(self, assignment)

    def dot_checkpoint(self, check: str, save_dir: Union[Path, str, None] = None) -> None:
        """Write the graphs as they now are to `<check>.dot`, for Graphviz."""
        folder = Path(save_dir or ".")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{check}.dot").write_text(as_dot(g._core for g in self._graphs), "utf-8")

    def get_all_h2d_streams(self) -> Set[HostToDeviceStream]:
        return self._streams_of(control.HOST_LOAD)

    def get_all_d2h_streams(self) -> Set[DeviceToHostStream]:
        return self._streams_of(control.HOST_STORE)

    def _replicate(self, replicas: int) -> None:
        self._require_open()
        if replicas % self._instances:
            raise ValueError(f"{self._instances} processes cannot share out {replicas} replicas.")
        self._replicas = self._changeable("replication_factor", replicas)
        self._regroup()

    def _regroup(self) -> None:
        """What was made for all replicas stays so, unless their number decided its shape."""
        before, after = self._all_replicas._core, self.replica_grouping()._core
        self._all_replicas._core = after
        for variable in self._variables:
            if variable._core.grouping is before and variable._core.shards == 1:
                variable._core.grouping = after
        for graph in self._graphs:
            for node in graph._core.nodes:
                if node.op is collectives.ALL_REDUCE and node.attrs["group"] is before:
                    node.attrs["group"] = after

    def _streams_of(self, op: engine.Op) -> Set[Any]:
        return {self._streams[node.attrs["stream"]] for node in self._nodes() if node.op is op}

    def _nodes(self) -> List[engine.Node]:
        return [node for graph in self._main_graph._core.reachable() for node in graph.nodes]

    def _require_open(self) -> None:
        if self._frozen:
            raise RuntimeError("An Ir cannot change once it has a Session. Make the Session last.")

    def _changeable(self, name: str, value: int) -> int:
        self._require_open()
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")
        return value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ir):
            raise TypeError(f"An Ir cannot be compared with {other!r}.")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"
