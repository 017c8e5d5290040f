"""Call a command's function, here or in workers, with the caller's callback and wish for quiet.

A callback stays in the caller's process, where its effects are wanted. The first worker sends it
each step's metrics through a pipe, and waits for the answer.
"""

import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Dict, Iterator, NamedTuple, Optional

from podtune.console import is_quiet, quietly
from podtune.distributed.launcher import launch
from podtune.distributed.worker import import_name
from podtune.errors import RunError
from podtune.place import Layout
from podtune.results import Callback, means_stop

_PIPES = ("metrics", "answers")


class Call(NamedTuple):
    function: str  # A dotted name.
    settings: Any
    quiet: bool
    callback: Optional[Callback] = None


def call_here(call: Call) -> Any:
    with hushed(call.quiet):
        function = import_name(call.function)
        if call.callback is None:
            return function(call.settings)
        return function(call.settings, call.callback)


def call_in_workers(call: Call, layout: Layout) -> Any:
    entry = f"{__name__}.{call_here.__name__}"
    if call.callback is None:
        return launch(entry, call, layout)
    with tempfile.TemporaryDirectory(prefix="podtune-") as name, ExitStack() as stack:
        for pipe in _PIPES:
            os.mkfifo(Path(name, pipe))
        relay = _Relay(call.callback, *(stack.enter_context(_open(name, each)) for each in _PIPES))
        try:
            return launch(entry, call._replace(callback=partial(_ask, name)), layout, relay.serve)
        except RunError:
            if relay.error is None:
                raise
        raise relay.error


@contextmanager
def hushed(quiet: bool) -> Iterator[None]:
    """If asked, leave out podtune's notes and progress, and the bars of the Hub's downloads."""
    with ExitStack() as stack:
        if quiet and not is_quiet.get():
            from huggingface_hub import utils

            stack.enter_context(quietly())
            if not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                stack.callback(utils.enable_progress_bars)
        yield


def _open(folder: str, pipe: str) -> Connection:
    return Connection(os.open(Path(folder, pipe), os.O_RDWR))  # Both ways, so as not to block.


def _ask(folder: str, line: Dict[str, Any]) -> bool:
    """Stand for the callback in a worker."""
    with _open(folder, _PIPES[0]) as metrics, _open(folder, _PIPES[1]) as answers:
        metrics.send_bytes(json.dumps(line).encode())
        stops = json.loads(answers.recv_bytes())
    if stops is None:
        raise RunError("The callback failed.")
    return stops


class _Relay:
    def __init__(self, callback: Callback, metrics: Connection, answers: Connection) -> None:
        self._callback, self._metrics, self._answers = callback, metrics, answers
        self.error: Optional[BaseException] = None

    def serve(self, seconds: float) -> None:
        """Answer the worker, if it asks within this time."""
        if not self._metrics.poll(seconds):
            return
        line, stops = json.loads(self._metrics.recv_bytes()), None
        try:
            stops = means_stop(self._callback(line))
        except BaseException as error:  # Raised once the workers have saved the step.
            self.error = error
        self._answers.send_bytes(json.dumps(stops).encode())
