"""The exceptions that podtune raises on purpose, and their exit statuses."""


class InputError(ValueError):
    """A setting, file or model cannot be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """A job that had started cannot go on. The command line exits with status 1."""


class DivergedError(RunError):
    """Training has blown up, so that going on with the same settings cannot help."""


class ConstraintError(RunError):
    """A text has come to a point at which its constraint allows no token."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a job. The command line exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f'{what} needs an extra. In podtune\'s folder, run: pip install ".[{extra}]"')
