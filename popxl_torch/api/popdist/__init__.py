"""What a launcher tells a process. Here the processes are those of `torch.distributed`."""

from popxl_torch.engine.processes import world


def isPopdistEnvSet() -> bool:
    return getNumInstances() > 1


def getInstanceIndex() -> int:
    return world()[0]


def getNumInstances() -> int:
    return world()[1]
