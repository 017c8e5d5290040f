"""The two ways in which podtune fails on purpose."""


class InputError(ValueError):
    """A setting, file or model cannot be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """A job that had started cannot go on. The command line exits with status 1."""
