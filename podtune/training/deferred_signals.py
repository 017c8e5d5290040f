"""Put off a signal until the step that it interrupts has been saved."""

import os
import signal
import sys
from contextlib import contextmanager, suppress
from typing import Iterator

from podtune.distributed.signals import STOPPING, handling
from podtune.errors import Interrupted

_NOTICE = b"\nStopping once this step is saved. A second signal stops at once.\n"


class DeferredSignals:
    """Notes the first signal, so that the step can be saved, and raises at the second."""

    def __init__(self, *, announce: bool) -> None:
        self.received = 0  # The first signal's number.
        self._announce = announce

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with handling(self._handle, *STOPPING):
            yield
        if self.received:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number
            if self._announce and sys.__stderr__:  # Without that, 2 may be one of our files.
                with suppress(OSError):  # The terminal or the reader of our pipe may have gone.
                    os.write(2, _NOTICE)  # The console may be in the middle of a write.
        elif number != signal.SIGHUP:  # One hang-up comes from both the shell and the kernel.
            raise Interrupted(number)
