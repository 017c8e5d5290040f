"""Point errors and warnings at the line of the user's program that caused them."""

import contextlib
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from types import FrameType
from typing import Any, Dict, Iterator, Optional, Type

_OURS = (str(Path(__file__).parents[2]) + os.sep, contextlib.__file__)
_LOCATION = re.compile(r"(\.py|>):\d+")
_shown: Dict[Any, Any] = {}


class PortabilityWarning(UserWarning):
    """The SDK would accept this, but probably not do what the program means."""


class SimulatorWarning(UserWarning):
    """An IPU would run this, but the SDK's own "ipu_model" probably would not."""


def user_location(skip: int = 0) -> str:
    """Return the file and line that called into the runtime, or one `skip` calls further out."""
    frame = sys._getframe()
    while frame.f_back and (_is_ours(frame) or skip > 0):
        skip -= not _is_ours(frame)
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(
    message: str, location: Optional[str] = None, category: Type[Warning] = PortabilityWarning
) -> None:
    location = location or user_location()
    file, _, line = location.rpartition(":")
    try:
        warnings.warn_explicit(message, category, file, int(line), registry=_shown)
    except category:  # a filter made it an error, which shows no line of its own
        raise category(message if location in message else f"{message} (at {location})") from None


def add_location(error: BaseException, location: Optional[str] = None) -> None:
    """Append the user's file and line to one of the runtime's errors, unless it has one."""
    if isinstance(error, (KeyError, AttributeError)) or [type(a) for a in error.args] != [str]:
        return
    if location is None:
        frames = list(traceback.walk_tb(error.__traceback__))
        if not frames or not _is_ours(frames[-1][0]):
            return
        theirs = [f"{f.f_code.co_filename}:{line}" for f, line in frames if not _is_ours(f)]
        location = theirs[-1] if theirs else user_location()
    if not _LOCATION.search(error.args[0]):
        error.args = (f"{error.args[0]} (at {location})",)


@contextlib.contextmanager
def located() -> Iterator[None]:
    """Add locations to errors, except to system errors such as a lack of memory."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (RuntimeError, OSError, MemoryError)):
            add_location(error)
        raise


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)
