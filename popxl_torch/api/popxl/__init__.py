"""PopXL, as Poplar SDK 3.4 offers it, on PyTorch."""

from . import _layout, _variables, dtypes, fp8_utils, ops, tensor, transforms, utils
from ._variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
    variable,
)
from .context import (
    get_current_graph,
    get_ir,
    get_main_graph,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from .dtypes import (
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .graph import Graph
from .ir import Ir
from .module import Module
from .random_seed import create_seeds, two_uint32_to_uint64, uint64_to_two_uint32
from .remote_buffer import RemoteBuffer, remote_buffer
from .replica_grouping import ReplicaGrouping
from .session import Session
from .streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from .tensor import (
    Constant,
    Tensor,
    TensorByRef,
    TensorSpec,
    Variable,
    constant,
    graph_input,
    graph_output,
)

gcg, gmg, gir = get_current_graph, get_main_graph, get_ir

# The SDK defines these in popxl.tensor. Here they are built on that module.
vars(tensor).update(_layout.own_members(vars(_variables)))
