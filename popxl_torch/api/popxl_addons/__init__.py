"""Modules, named variables and training transforms on top of `popxl`."""

import os
import subprocess
from typing import Optional

from popxl_addons import layers
from popxl_addons.array_munging import (
    handle_negative_axis,
    pad_axis,
    repeat,
    repeat_axis,
    repeat_shard,
    shard,
    shard2D,
    split2D,
    squeeze_safe,
    tensor_parallel_input,
    unshard,
    unshard2D,
    unshard_arrays,
)
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, function
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.cross_entropy import cross_entropy, cross_entropy_with_grad
from popxl_addons.ops.streams import host_load, host_store
from popxl_addons.performance_utils import total_FLOPs
from popxl_addons.remote import (
    create_remote_buffer,
    load_remote_graph,
    named_buffers,
    named_variable_buffers,
    store_remote_graph,
)
from popxl_addons.seed_variable import seed_variable
from popxl_addons.streams import InputStreams, OutputStreams
from popxl_addons.task_session import TaskSession
from popxl_addons.transforms import (
    BatchSerialResult,
    RemoteHandle,
    autodiff,
    autodiff_with_accumulation,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
    disable_fc_pass,
    enable_fc_pass,
    pipelined_execution,
    recompute_graph,
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from popxl_addons.utils import OrderedDict, WeightsDict, timer
from popxl_addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

__all__ = [
    "GIT_COMMIT",
    "BatchSerialResult",
    "BoundGraph",
    "GraphCache",
    "GraphWithNamedArgs",
    "InputStreams",
    "Module",
    "NamedTensors",
    "NamedVariableFactories",
    "OrderedDict",
    "OutputStreams",
    "RemoteHandle",
    "TaskSession",
    "VariableFactory",
    "WeightsDict",
    "add_replica_sharded_variable_input",
    "add_variable_input",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "create_remote_buffer",
    "cross_entropy",
    "cross_entropy_with_grad",
    "disable_fc_pass",
    "enable_fc_pass",
    "function",
    "handle_negative_axis",
    "host_load",
    "host_store",
    "load_remote_graph",
    "named_buffers",
    "named_variable_buffers",
    "pad_axis",
    "pipelined_execution",
    "recompute_graph",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "seed_variable",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "store_remote_graph",
    "tensor_parallel_input",
    "timer",
    "total_FLOPs",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]

_STARTING_FOLDER = os.getcwd()
GIT_COMMIT: Optional[str]


def __getattr__(name: str) -> Optional[str]:
    """`GIT_COMMIT` is looked up on first use, so that other programs never start git."""
    if name != "GIT_COMMIT":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        found = subprocess.run(command, cwd=_STARTING_FOLDER, capture_output=True, text=True).stdout
    except OSError:
        found = ""
    return globals().setdefault(name, found[:7] or None)
