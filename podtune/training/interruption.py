"""SIGINT and SIGTERM during training: the first waits for a checkpoint, and the second does not."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Dict

from podtune.errors import Interrupted

_NOTICE = b"\nStopping once this step is saved. A second signal stops at once.\n"


class DeferredSignals:
    """Python lets only the main thread handle signals, so in any other this does nothing."""

    def __init__(self, *, announce: bool) -> None:
        self.received = 0  # The first signal's number.
        self._announce = announce
        self._earlier_handlers: Dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error_type: Any, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and error_type is None:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: object) -> None:
        if self.received:
            raise Interrupted(number)
        self.received = number
        if self._announce:
            with suppress(OSError):  # The same Ctrl-C may have ended the reader of our pipe.
                os.write(2, _NOTICE)  # The console may be in the middle of a write.
