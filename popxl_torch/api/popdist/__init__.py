"""What a launcher tells a process. popxl_torch runs all replicas in one."""


def isPopdistEnvSet() -> bool:
    return False


def getInstanceIndex() -> int:
    return 0


def getNumInstances() -> int:
    return 1
