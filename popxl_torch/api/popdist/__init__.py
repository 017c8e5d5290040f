"""What a launcher tells a process. Here the processes are those of `torch.distributed`."""

import os

from popxl_torch.engine.comms.processes import world


def isPopdistEnvSet() -> bool:
    return getNumInstances() > 1


def getInstanceIndex() -> int:
    return world()[0]


def getNumInstances() -> int:
    return world()[1]


def getNumTotalReplicas() -> int:
    """torchrun says nothing of replicas: each process has one, unless this variable sets more."""
    return int(os.environ.get("POPDIST_NUM_TOTAL_REPLICAS", getNumInstances()))


def getNumLocalReplicas() -> int:
    return getNumTotalReplicas() // getNumInstances()
