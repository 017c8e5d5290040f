"""What a Session runs on: a simulated IPU in strict mode, or PyTorch's device in fast mode."""

import os
import sys
from pathlib import Path
from typing import Any, Tuple, Union

import popart
import torch

from popxl_torch import _environment
from popxl_torch.engine.runtime.executable import Target
from popxl_torch.engine.runtime.memory import HOST, BufferLocation

from .ir import Ir

_NAMES = ("cpu", "ipu_model", "ipu_hw")


class _FastDevice(popart.DeviceInfo):
    """A device for fast mode, exported as `popxl_torch.fast.Device`."""

    def __init__(
        self,
        device: Union[str, torch.device] = "cpu",
        offload: str = "none",
        scratch_dir: Union[str, Path, None] = None,
        kernels: str = "auto",
    ) -> None:
        """Remote buffers lie on the device, or by `offload` in "host" memory or on "disk".

        With `kernels="plain"`, every op runs in its plain PyTorch form, and no loop is captured.
        """
        if kernels not in ("auto", "plain"):
            raise ValueError(f"kernels is 'auto' or 'plain', not {kernels!r}.")
        if offload not in ("none", "host", "disk"):
            raise ValueError(f"offload is 'none', 'host' or 'disk', not {offload!r}.")
        if (offload == "disk") != (scratch_dir is not None):
            raise ValueError("offload='disk' and scratch_dir go together.")
        place = torch.empty(0, device=device).device  # with its index, as tensors report it
        if place.type == "cuda":
            torch.cuda.set_device(place)  # NCCL works on the current one
        location = BufferLocation(HOST, None if scratch_dir is None else Path(scratch_dir))
        self.target = Target(
            False,
            place,
            None if offload == "none" or location == BufferLocation(place) else location,
            plain=kernels == "plain",
        )


class OfflineDevice(popart.DeviceInfo):
    """The device that the SDK compiles for, until a Session is entered and acquires hardware."""


class _CompileOnlyDevice(popart.DeviceInfo):
    def attach(self) -> bool:
        raise RuntimeError("POPXL_OFFLINE_DEVICE allows only compiling. Unset it to run.")


def choose_device(description: Any, ir: Ir) -> Tuple[popart.DeviceInfo, Target]:
    if isinstance(description, _FastDevice):
        return popart.DeviceInfo(), description.target
    fast = _environment.fast_device() if description in _NAMES else None
    if fast:
        device = OfflineDevice() if description == "ipu_hw" else popart.DeviceInfo()
        return device, _FastDevice(fast).target
    return _strict_device(description, ir), Target(strict=True)


def _strict_device(description: Any, ir: Ir) -> popart.DeviceInfo:
    if isinstance(description, popart.DeviceInfo):
        return description
    if isinstance(description, str) and os.environ.get("POPXL_OFFLINE_DEVICE"):
        return _CompileOnlyDevice()
    if description not in _NAMES:
        raise ValueError(f"{description!r} is not a device. Use 'cpu', 'ipu_model' or 'ipu_hw'.")
    if description == "cpu" and (ir.replication_factor > 1 or ir._last_ipu):
        raise ValueError("The SDK's 'cpu' device has one replica, on one IPU. Use 'ipu_model'.")
    if description != "ipu_hw":
        return popart.DeviceInfo()
    print("popxl_torch: 'ipu_hw' is simulated on the CPU; no IPU is used.", file=sys.stderr)
    return OfflineDevice()
