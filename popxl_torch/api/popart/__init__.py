"""The few names of PopART that PopXL programs use."""

import enum

from popxl_torch.engine.ir.graph import ProgramError as popart_exception

__all__ = ["CommGroupType", "DeviceInfo", "popart_exception", "versionString"]


class CommGroupType(enum.Enum):
    """PopART's kinds of replica group. Programs import it, but ops take a `ReplicaGrouping`."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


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
