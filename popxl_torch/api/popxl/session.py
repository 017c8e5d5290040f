"""Compiles an Ir, and runs it."""

import sys
from pathlib import Path
from typing import Any, Dict, Iterable, List, Mapping, Optional, Union

import numpy as np
import popart
import torch

from popxl_torch.engine import checks
from popxl_torch.engine.dtypes import to_host
from popxl_torch.engine.executable import Executable, Target
from popxl_torch.engine.graph import ProgramError, Shape
from popxl_torch.engine.memory import HOST, Home
from popxl_torch.engine.processes import Processes

from . import _host_data
from .ir import Ir
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Constant, Variable
from .utils import to_numpy

_Inputs = Optional[Mapping[HostToDeviceStream, Any]]
_Outputs = Dict[DeviceToHostStream, np.ndarray]


class _FastDevice(popart.DeviceInfo):
    """Offered as `popxl_torch.fast.Device`."""

    def __init__(
        self,
        device: Union[str, torch.device] = "cpu",
        offload: str = "none",
        scratch_dir: Union[str, Path, None] = None,
    ) -> None:
        """Remote buffers lie on the device, or by `offload` in "host" memory or on "disk"."""
        if offload not in ("none", "host", "disk"):
            raise ValueError(f"offload is 'none', 'host' or 'disk', not {offload!r}.")
        if (offload == "disk") != (scratch_dir is not None):
            raise ValueError("offload='disk' and scratch_dir go together.")
        place = torch.empty(0, device=device).device  # with its index, as tensors report it
        if place.type == "cuda":
            torch.cuda.set_device(place)  # NCCL works on the current one
        home = Home(HOST, None if scratch_dir is None else Path(scratch_dir))
        self.target = Target(
            False, place, None if offload == "none" or home == Home(place) else home
        )


class Session:
    """A device's name means strict mode, and a `popxl_torch.fast.Device` fast mode.

    In strict mode variables have host copies, which change only on a download, as in the SDK.
    Fast mode has none, memmaps aside: reads and writes go straight to the replicas.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: Union[str, popart.DeviceInfo] = "cpu",
        weights_to_host_on_exit: bool = True,
    ) -> None:
        if not ir._nodes():
            raise RuntimeError("The Ir has no ops to run.")
        for variable in ir._variables:
            if not 0 <= variable._core.entry < variable._core.buffer.entries:
                raise ProgramError(f"{variable!r} lies outside the entries of its remote buffer.")
        self._strict = not isinstance(device_desc, _FastDevice)
        if self._strict:
            _check_device(device_desc, ir)
            _check_program(ir)
        target = device_desc.target if isinstance(device_desc, _FastDevice) else Target(strict=True)
        processes = Processes(ir.replication_factor, ir._instance, ir._instances)
        cores = [variable._core for variable in ir._variables]
        self._executable = Executable(ir.main_graph._core, cores, processes, target)
        ir._frozen = True
        self._ir, self._download_on_exit = ir, weights_to_host_on_exit
        self._inputs, self._outputs = ir.get_all_h2d_streams(), ir.get_all_d2h_streams()
        self._was_attached_stack: List[bool] = []
        self._attached = self._ran_since_download = False
        self._host_copies = {
            variable: _host_data.host_copy(variable)
            for variable in ir._variables
            if self._strict or isinstance(variable._initial, np.memmap)
        }
        self._read_only = [v for v, kept in self._host_copies.items() if not kept.flags.writeable]
        if not self._strict:
            for variable in ir._variables:
                _host_data.upload(self._executable, variable, variable._initial)

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def is_attached(self) -> bool:
        return self._attached

    def __enter__(self) -> "Session":
        self._was_attached_stack.append(self._attached)
        if not self._attached:
            self._attached = True
            self._upload()
        return self

    def __exit__(self, exc_type: Any, exc: Any, traceback: Any) -> None:
        if not self._was_attached_stack.pop():
            if exc_type is None and self._download_on_exit and not self._read_only:
                self.weights_to_host()
            self._attached = False

    def expected_inputs(self) -> List[HostToDeviceStream]:
        return list(self._inputs)

    def create_host_outputs(self) -> _Outputs:
        return {
            stream: _host_data.blank(self._full_input_shape(stream.shape), stream, self._strict)
            for stream in self._outputs
        }

    def run(self, inputs: _Inputs = None, downcast_inputs: bool = True) -> _Outputs:
        """Execute the main graph once."""
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs, downcast_inputs)
        return outputs

    def run_with_outputs(
        self,
        inputs: _Inputs = None,
        outputs: Optional[_Outputs] = None,
        downcast_inputs: bool = True,
    ) -> None:
        self._require_attached("run")
        _host_data.require_streams("inputs", self._inputs, inputs or {})
        _host_data.require_streams("outputs", self._outputs, outputs or {})
        arrays: Dict[Stream, np.ndarray] = dict((outputs or {}).items())
        for stream, data in (inputs or {}).items():
            arrays[stream] = to_numpy(data, downcast=downcast_inputs, copy=False)
        counts = (self._ir.num_host_transfers, self._ir.instance_replication_factor)
        self._ran_since_download = True
        self._executable.run(
            {s._core: _host_data.by_replica(s, array, *counts) for s, array in arrays.items()}
        )

    def weights_from_host(self) -> None:
        self._require_attached("weights_from_host")
        self._upload()

    def weights_to_host(self) -> None:
        self._require_attached("weights_to_host")
        if self._read_only:
            raise ValueError(f"{self._read_only} cannot be downloaded into read-only memmaps.")
        for variable, kept in self._host_copies.items():
            kept[...] = _host_data.download(self._executable, variable)
        self._ran_since_download = False

    def get_tensor_data(self, tensor: Union[Variable, Constant]) -> np.ndarray:
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Any]) -> Dict[Any, np.ndarray]:
        """In strict mode the results are the host copies themselves, which downloads change."""
        if self._strict and self._attached and self._ran_since_download:
            self.weights_to_host()
        return {tensor: self._data_of(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Any, Any]) -> None:
        """In strict mode this uploads every variable, so the others lose undownloaded changes."""
        arrays = {v: _host_data.checked(v, data) for v, data in tensors.items()}
        for variable, array in arrays.items():
            if self._strict:
                self._host_copies[variable][...] = array
            else:
                _host_data.upload(self._executable, variable, array)
        if self._attached:
            self._upload()

    def _full_input_shape(self, shape: Iterable[int]) -> Shape:
        counts = (self._ir.num_host_transfers, self._ir.instance_replication_factor)
        return (*(count for count in counts if count > 1), *shape)

    def _upload(self) -> None:
        if self._strict:
            for variable, array in self._host_copies.items():
                _host_data.upload(self._executable, variable, array)

    def _data_of(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, (Variable, Constant)):
            raise TypeError(f"Only variables and constants have data on the host, not {tensor!r}.")
        if tensor._value.data is not None:
            return to_host(tensor._value.data, tensor.dtype).copy()
        assert isinstance(tensor, Variable)
        if not self._strict:
            return _host_data.download(self._executable, tensor)
        if tensor.dtype.name in ("int8", "uint8"):
            raise ValueError(f"The SDK cannot read back {tensor!r}, because of its dtype.")
        return self._host_copies[tensor]

    def _require_attached(self, action: str) -> None:
        if not self._attached:
            raise ValueError(f"{action} needs an attached session. Use it inside `with session:`.")


def _check_device(device: Any, ir: Ir) -> None:
    if not isinstance(device, popart.DeviceInfo) and device not in ("cpu", "ipu_model", "ipu_hw"):
        raise ValueError(f"{device!r} is not a device. Use 'cpu', 'ipu_model' or 'ipu_hw'.")
    if device == "cpu" and ir.replication_factor > 1:
        raise ValueError("The SDK's 'cpu' device has one replica. Use 'ipu_model'.")
    if device == "ipu_hw":
        print("popxl_torch: 'ipu_hw' is simulated on the CPU; no IPU is used.", file=sys.stderr)


def _check_program(ir: Ir) -> None:
    for node in ir._nodes():
        checks.check_node(node, patterns_applied=node in ir._simplified)
    if ir._pb_ir.getSessionOptions().enableInplaceAmbiguityChecking:
        for graph in ir.main_graph._core.reachable():
            checks.check_order(graph)
