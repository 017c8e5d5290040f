"""Compiles an Ir, and runs it."""

import sys
from typing import Any, Dict, Iterable, List, Mapping, Optional, Set, Union

import numpy as np
import popart

from popxl_torch import _environment
from popxl_torch.engine.comms.processes import Processes
from popxl_torch.engine.ir.dtypes import to_host
from popxl_torch.engine.ir.graph import ProgramError, Shape
from popxl_torch.engine.ir.notices import located, warn
from popxl_torch.engine.ir.state import Grouping
from popxl_torch.engine.runtime import profiling
from popxl_torch.engine.runtime.executable import Executable
from popxl_torch.engine.strict.checks import check_node
from popxl_torch.engine.strict.drift import warn_of_drifting_copies
from popxl_torch.engine.strict.hazards import warn_of_hazards
from popxl_torch.engine.strict.liveness import warn_of_dropped_conditionals
from popxl_torch.engine.strict.ordering import check_order

from . import _host_data
from ._capacity import warn_of_capacity
from ._devices import OfflineDevice, _FastDevice, choose_device
from ._listing import listing
from .ir import Ir
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Constant, Variable
from .utils import to_numpy

_Inputs = Optional[Mapping[HostToDeviceStream, Any]]
_Outputs = Dict[DeviceToHostStream, np.ndarray]


class _Engine:
    """Stands for the SDK's C++ session, which programs that detach by hand reach for."""

    is_loaded = False

    def setEngineIsLoaded(self, loaded: bool) -> None:
        self.is_loaded = loaded


class Session:
    """A device's name means strict mode, and a `popxl_torch.fast.Device` fast mode.

    With POPXL_TORCH_DEVICE set, a name means fast mode too.

    Variables have host copies, which change only on a download, as in the SDK.
    On a `fast.Device` they have none, memmaps aside: reads and writes go straight to the replicas.
    """

    @located()
    def __init__(
        self,
        ir: Ir,
        device_desc: Union[str, popart.DeviceInfo] = "cpu",
        weights_to_host_on_exit: bool = True,
    ) -> None:
        self._device, target = choose_device(device_desc, ir)
        if _environment.is_on(_environment.LISTING):  # first, since it helps with a refusal
            sys.stderr.write(f"{listing(ir)}\n\n")
        if _environment.is_on(_environment.PROFILE):
            profiling.record_until_exit()
        self._strict = target.strict
        self._keeps_copies = not isinstance(device_desc, _FastDevice)
        _check_program(ir, self._strict)
        if self._strict:
            _check_portability(ir)
            warn_of_capacity(ir, device_desc)
        processes = Processes(ir.replication_factor, ir._instance, ir._instances)
        cores = [variable._core for variable in ir._variables]
        self._executable = Executable(ir.main_graph._core, cores, processes, target)
        ir._frozen = True
        self._ir, self._download_on_exit = ir, weights_to_host_on_exit
        self._inputs, self._outputs = ir.get_all_h2d_streams(), ir.get_all_d2h_streams()
        self._discarded = _unused_variables(ir) if self._strict else set()
        self._pb_session = _Engine()
        self._was_attached_stack: List[Union[bool, popart.DeviceInfo]] = []
        self._ran_since_download = self._wrote_since_run = False
        self._host_copies = {
            variable: _host_data.host_copy(variable)
            for variable in ir._variables
            if self._keeps_copies or isinstance(variable._initial, np.memmap)
        }
        self._read_only = [v for v, kept in self._host_copies.items() if not kept.flags.writeable]
        if not self._keeps_copies:
            for variable in ir._variables:
                _host_data.upload(self._executable, variable, variable._initial)

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def is_attached(self) -> bool:
        return self._device.isAttached and self._pb_session.is_loaded

    @located()
    def __enter__(self) -> "Session":
        before: Union[bool, popart.DeviceInfo] = self.is_attached
        if not before:
            if isinstance(self._device, OfflineDevice):
                before, self._device = self._device, popart.DeviceInfo()
            self._device.attach()
            self._pb_session.setEngineIsLoaded(True)
            self._upload()
            self._wrote_since_run = False
        self._was_attached_stack.append(before)
        return self

    def __exit__(self, exc_type: Any, exc: Any, traceback: Any) -> None:
        before = self._was_attached_stack.pop()
        if before is True:
            return
        try:
            if exc_type is None and self._download_on_exit and not self._read_only:
                self.weights_to_host()
        finally:
            self._device.detach()
            self._pb_session.setEngineIsLoaded(False)
            if isinstance(before, popart.DeviceInfo):
                self._set_device(before)

    def expected_inputs(self) -> Set[HostToDeviceStream]:
        return set(self._inputs)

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

    @located()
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
        self._set_stale(True)
        self._wrote_since_run = False
        self._executable.run(
            {s._core: _host_data.by_replica(s, array, *counts) for s, array in arrays.items()}
        )

    @located()
    def weights_from_host(self) -> None:
        self._require_attached("weights_from_host")
        self._upload()

    @located()
    def weights_to_host(self) -> None:
        self._require_attached("weights_to_host")
        if self._read_only:
            raise ValueError(f"{self._read_only} cannot be downloaded into read-only memmaps.")
        for variable, kept in self._host_copies.items():
            kept[...] = _host_data.download(self._executable, variable)
        self._set_stale(False)

    def get_tensor_data(self, tensor: Union[Variable, Constant]) -> np.ndarray:
        return self.get_tensors_data([tensor])[tensor]

    @located()
    def get_tensors_data(self, tensors: Iterable[Any]) -> Dict[Any, np.ndarray]:
        """The results are the host copies themselves, if there are any, which downloads change."""
        if self._keeps_copies and self.is_attached and self._ran_since_download:
            self.weights_to_host()
        return {tensor: self._data_of(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    @located()
    def write_variables_data(self, tensors: Mapping[Any, Any]) -> None:
        """This uploads every host copy, so the other variables lose undownloaded changes."""
        arrays = {v: _host_data.checked(v, data) for v, data in tensors.items()}
        for variable in arrays:
            self._require_own(variable)
            if variable in self._discarded:
                warn(f"No op uses {variable!r}, so the SDK discards it. Leave it out of the write.")
        if self._keeps_copies and self.is_attached and self._ran_since_download:
            self._warn_of_lost_changes(arrays)
        if self._strict and self.is_attached:
            self._warn_of_repeated_upload()
        for variable, array in arrays.items():
            if self._keeps_copies:
                self._host_copies[variable][...] = array
            else:
                _host_data.upload(self._executable, variable, array)
        if self.is_attached:
            self._upload()

    def _full_input_shape(self, shape: Iterable[int]) -> Shape:
        counts = (self._ir.num_host_transfers, self._ir.instance_replication_factor)
        return (*(count for count in counts if count > 1), *shape)

    def _set_device(self, device: popart.DeviceInfo) -> None:
        self._device = device

    def _set_stale(self, is_stale: bool) -> None:
        self._ran_since_download = self._ir._host_is_stale = is_stale

    def _warn_of_lost_changes(self, written: Mapping[Variable, Any]) -> None:
        changing = self._executable.changing
        lost = [v for v in self._host_copies if v not in written and v._core.buffer in changing]
        if lost:
            warn(
                f"Writing a variable uploads them all, so {lost[0]!r} loses what the runs since "
                "the last download did to it. Call session.weights_to_host() first."
            )

    def _warn_of_repeated_upload(self) -> None:
        if self._wrote_since_run:
            warn(
                "While attached, each write uploads all variables, and this is the second since "
                "the last run. Gather the writes into one write_variables_data, or write before "
                "entering the session."
            )
        self._wrote_since_run = True

    def _upload(self) -> None:
        if self._keeps_copies:
            self._set_stale(False)
            for variable, array in self._host_copies.items():
                _host_data.upload(self._executable, variable, array)

    def _data_of(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, (Variable, Constant)):
            raise TypeError(f"Only variables and constants have data on the host, not {tensor!r}.")
        self._require_own(tensor)
        if self._strict and tensor.dtype.name in ("int8", "uint8"):
            raise ValueError(f"The SDK cannot read back {tensor!r}. Send it through a stream.")
        if tensor._value.data is not None:
            return to_host(tensor._value.data, tensor.dtype).copy()
        assert isinstance(tensor, Variable)
        if not self._keeps_copies:
            return _host_data.download(self._executable, tensor)
        if tensor in self._discarded:
            raise ProgramError(
                f"No op uses {tensor!r}, made at {tensor._core.location}, so the SDK discards it. "
                "Use it in the program, or keep its data on the host."
            )
        return self._host_copies[tensor]

    def _require_own(self, tensor: Union[Variable, Constant]) -> None:
        if tensor.ir is not self._ir:
            raise ValueError(f"{tensor!r} belongs to another Ir. Use the Session of that one.")

    def _require_attached(self, action: str) -> None:
        if not self.is_attached:
            raise ValueError(f"{action} needs an attached session. Use it inside `with session:`.")


def _check_program(ir: Ir, strict: bool) -> None:
    nodes = ir._nodes()
    if not nodes:
        raise RuntimeError("The Ir has no ops to run. Make them inside `with ir.main_graph:`.")
    for variable in ir._variables:
        _check_grouping(ir, variable._core.grouping, repr(variable), variable._core.location)
        if not 0 <= variable._core.entry < variable._core.buffer.entries:
            raise ProgramError(
                f"{variable!r}, made at {variable._core.location}, lies outside the entries of "
                "its remote buffer. Give the buffer more entries."
            )
    for node in nodes:
        check_node(node, strict)
        if "group" in node.attrs:
            _check_grouping(ir, node.attrs["group"], node.op.name, node.location)


def _check_portability(ir: Ir) -> None:
    main, options = ir.main_graph._core, ir._pb_ir.getSessionOptions()
    variables = [variable._core for variable in ir._variables]
    check_order(main, options.enableInplaceAmbiguityChecking)
    warn_of_hazards(main, {variable._value for variable in ir._variables})
    if options.aliasZeroCopy:
        warn_of_dropped_conditionals(main, {v.value for v in variables if v.value})
    if options.enableStochasticRounding:
        warn_of_drifting_copies(main, variables)


def _check_grouping(ir: Ir, grouping: Grouping, user: str, location: str) -> None:
    if len(grouping.assignment) != ir.replication_factor:
        raise ProgramError(
            f"{user} at {location} was made for a replication factor of "
            f"{len(grouping.assignment)}, but the Ir's is {ir.replication_factor}. "
            "Set ir.replication_factor before making groupings, shards and collectives."
        )


def _unused_variables(ir: Ir) -> Set[Variable]:
    used = {value for node in ir.main_graph._core.nodes for value in node.inputs}
    return {v for v in ir._variables if v._core.value is v._value and v._value not in used}
