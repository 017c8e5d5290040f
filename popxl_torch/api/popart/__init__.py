"""The few names of PopART that PopXL programs use."""

from popxl_torch.engine.graph import ProgramError as popart_exception

__all__ = ["DeviceInfo", "popart_exception", "versionString"]


class DeviceInfo:
    """A device that a Session uses as it is given."""

    isAttached = False

    def attach(self) -> bool:
        self.isAttached = True
        return True

    def detach(self) -> None:
        self.isAttached = False


def versionString() -> str:
    return "3.4.0 (popxl_torch)"
