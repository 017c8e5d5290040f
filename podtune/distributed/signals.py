"""The signals that ask a job to stop."""

import signal
import threading
from contextlib import contextmanager
from typing import Any, Callable, Iterator, NoReturn, Tuple

from podtune.errors import Interrupted

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def heeded(*numbers: int) -> Tuple[int, ...]:
    """Leave out SIGHUP if it is ignored, as under nohup."""
    return tuple(n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN)


@contextmanager
def handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    """Handle these signals for a while. Python lets only the main thread, so others do nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.signal(n, handler) for n in heeded(*numbers) if is_main}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


def interrupt(number: int, frame: object) -> NoReturn:
    """A handler that lets any signal unwind a command, just as SIGINT does."""
    raise Interrupted(number)
