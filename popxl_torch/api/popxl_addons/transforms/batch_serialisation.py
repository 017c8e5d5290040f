"""Running a graph over many micro-batches while its weights stay loaded."""

import dataclasses
import warnings
from typing import Any, Dict, Mapping, Optional, Tuple

import popxl
from popxl.ops import CallSiteInfo
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms._remote_handle import RemoteHandle, batch_serial_buffer
from popxl_addons.transforms._serial_loop import SerialLoop
from popxl_addons.utils import null_context

from popxl_torch.engine.ir.notices import warn

__all__ = [
    "BatchSerialResult",
    "RemoteHandle",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "batch_serialise_non_overlapped",
    "batch_serialise_overlapped",
    "null_context",
]

_IO_MODES = ("compute", "io", "io_overlapped")


@dataclasses.dataclass
class BatchSerialResult:
    """A serialised graph, and the handle that holds each tensor that it stores."""

    graph: GraphWithNamedArgs
    stored_buffers: Dict[popxl.Tensor, RemoteHandle]
    _remap_dict: Dict[popxl.Tensor, popxl.Tensor]

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        """Replace shared inputs of the original graph with those of the loop."""
        return ts.remap(self._remap_dict)


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[popxl.Tensor, Any],
    store_streams: Mapping[popxl.Tensor, popxl.DeviceToHostStream],
    store_buffers: Mapping[popxl.Tensor, Any],
    seed_input: Optional[popxl.Tensor] = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """A graph without outputs that loads, calls `graph` and stores, `steps` times.

    Its inputs are the row, a seed if there is a `seed_input`, and every other input without a load
    handle, which all steps share. `rows` only sizes the buffers.
    """
    _checked_mode(graph.graph.ir, steps, rows, io_mode)
    loop = SerialLoop(graph.graph, steps, load_handles, store_streams, store_buffers, seed_input)
    _check_shared(graph.args, loop)
    serialised, shared = loop.build(rows)
    wrapper = GraphWithNamedArgs(serialised, graph.args.remap(shared))
    return BatchSerialResult(wrapper, loop.stored, shared)


def batch_serialise_non_overlapped(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[popxl.Tensor, Any],
    store_streams: Mapping[popxl.Tensor, popxl.DeviceToHostStream],
    store_buffers: Mapping[popxl.Tensor, Any],
    seed_input: Optional[popxl.Tensor] = None,
    rows: int = 1,
    use_io_tiles: bool = False,
) -> BatchSerialResult:
    """`batch_serialise` in the mode "io" or "compute"."""
    tables = (load_handles, store_streams, store_buffers)
    io_mode = "io" if use_io_tiles else "compute"
    return batch_serialise(graph, steps, *tables, seed_input, rows, io_mode)


def batch_serialise_overlapped(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[popxl.Tensor, Any],
    store_streams: Mapping[popxl.Tensor, popxl.DeviceToHostStream],
    store_buffers: Mapping[popxl.Tensor, Any],
    seed_input: Optional[popxl.Tensor] = None,
    rows: int = 1,
) -> BatchSerialResult:
    """`batch_serialise` in the mode "io_overlapped"."""
    tables = (load_handles, store_streams, store_buffers)
    return batch_serialise(graph, steps, *tables, seed_input, rows, "io_overlapped")


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Mapping[popxl.Tensor, Any],
    store_streams: Mapping[popxl.Tensor, popxl.DeviceToHostStream],
    store_buffers: Mapping[popxl.Tensor, Any],
    seed_input: Optional[popxl.Tensor] = None,
    rows: int = 1,
    io_mode: str = "io",
) -> Tuple[BatchSerialResult, BatchSerialResult]:
    """Serialise a graph and its gradient, passing through buffers what the gradient needs.

    The named inputs, normally the weights, are not passed so: they join the gradient's `args`.
    A grouping in `store_buffers` shards the buffer that is made for that tensor, if one is.
    """
    io_mode = _checked_mode(forward_graph.graph.ir, steps, rows, io_mode)
    keys = {t: key for key, t in named_inputs_for_grad_graph.to_dict().items()}
    groupings = {t: v for t, v in store_buffers.items() if isinstance(v, popxl.ReplicaGrouping)}
    stores = {t: v for t, v in store_buffers.items() if t not in groupings}
    loads = dict(load_handles)
    args = gradient_graph.args.copy()
    weights = []

    expected = gradient_graph.grad_graph_info.expected_inputs
    for grad_input, connection in zip(gradient_graph.graph.inputs, expected):
        t = connection.fwd_tensor
        if connection.connection_type == ExpectedConnectionType.FwdGrad:
            if grad_input not in loads:
                raise ValueError(f"load_handles needs an entry for the gradient {grad_input.id}.")
        elif t in keys:
            if keys[t] in args and args[keys[t]] is not grad_input:
                raise ValueError(f"{keys[t]!r} names both a weight and another gradient input.")
            args.insert(keys[t], grad_input, overwrite=True)
            weights.append(t)
        elif t in loads and not isinstance(loads[t], popxl.HostToDeviceStream):
            loads[grad_input] = loads[t]
        else:
            if t not in stores:
                group = groupings.get(t)
                stores[t] = RemoteHandle(batch_serial_buffer(t, steps, rows, group), 0, group)
            loads[grad_input] = stores[t]
    gradient_graph.args = args
    for appended in gradient_graph.graph.inputs[len(expected) :]:
        if appended in loads:
            warn(
                f"The SDK ignores the load handle of {appended.name!r}, an input that autodiff did "
                "not make, and then misses that input in the call. Serialise the gradient graph "
                "with batch_serialise."
            )

    tables = (loads, store_streams, stores)
    forward = batch_serialise(forward_graph, steps, *tables, seed_input, rows, io_mode)
    gradient = batch_serialise(gradient_graph, steps, *tables, None, rows, io_mode)

    # The gradient loop's leading inputs are the row and the weights, as the forward loop got them.
    values = [forward.graph.graph.inputs[0], *(forward._remap_dict[t] for t in weights)]
    gradient.graph.grad_graph_info = _LoopGradGraphInfo(
        gradient.graph.graph,
        forward.graph.graph,
        tuple(ExpectedConnection(ExpectedConnectionType.Fwd, t) for t in values),
        (),
    )
    return forward, gradient


class _LoopGradGraphInfo(GradGraphInfo):
    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> Dict[popxl.Tensor, popxl.Tensor]:
        """The weights alone, since the caller gives the row by position."""
        saved = super().inputs_dict(fwd_call_info)
        del saved[self.graph.inputs[0]]
        return saved


def _checked_mode(ir: popxl.Ir, steps: int, rows: int, io_mode: str) -> str:
    if steps < 1 or rows < 1:
        raise ValueError(f"steps and rows must be positive, not {steps} and {rows}.")
    # The mode only chooses tiles, which a loop without outputs hides. So it is checked, no more.
    if io_mode not in _IO_MODES:
        raise ValueError(f"io_mode must be one of {_IO_MODES}, not {io_mode!r}.")
    if io_mode != "compute" and ir._pb_ir.getSessionOptions().numIOTiles < 1:
        raise ValueError(
            f"io_mode {io_mode!r} needs IO tiles: set numIOTiles first, or use io_mode='compute'."
        )
    if io_mode == "io_overlapped" and steps == 1:
        warnings.warn("One step has nothing to overlap with; using io_mode='io'.", stacklevel=3)
        return "io"
    return io_mode


def _check_shared(args: NamedTensors, loop: SerialLoop) -> None:
    for key, t in args.to_dict().items():
        if t not in loop.shared:
            raise ValueError(f"All steps share the named input {key!r}, so none can load it.")
