"""Print warnings and notes to standard error, as a rule from a job's first process only."""

import errno
import os
import re
import sys
import warnings
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, Callable, Dict, Iterator, Optional, Type, cast

from rich.console import Console

from podtune.place import find_place, is_first_process

#: Rewrites this thread's messages, which name flags, for a caller that has keywords instead.
wording: ContextVar[Callable[[str], str]] = ContextVar("wording", default=str)
#: Whether this thread leaves out notes and progress.
is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)
IN_NOTEBOOK = Console().is_jupyter


class _Dispensable:
    """`sys.stdout` or `sys.stderr`, for text that may be lost rather than end a job."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._stream(), attribute)

    def write(self, text: str) -> None:
        self._attempt("write", text)

    def flush(self) -> None:
        self._attempt("flush")

    def _stream(self) -> Any:
        stream = getattr(sys, self._name)
        return getattr(stream, "rich_proxied_file", stream)  # A live bar leads it back to us.

    def _attempt(self, method: str, *arguments: str) -> None:
        stream = self._stream()
        try:
            if stream is not None:  # Python started without it.
                getattr(stream, method)(*arguments)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # The reader or the terminal has gone.
                flush_or_discard(stream)


class _Console(Console):
    def __init__(self, stream: str) -> None:
        file = cast(IO[str], _Dispensable(stream))
        # Paths, prompts and model output pass through here, so nothing in them may be interpreted.
        plain: Dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
        super().__init__(file=file, soft_wrap=True, force_jupyter=False, **plain)
        # A notebook sets FORCE_COLOR, for its children too, but cannot move a cursor.
        self.is_interactive = self.is_interactive and getattr(file, "isatty", bool)()
        self._has_notes = stream == "stderr"

    def print(self, *objects: Any, **options: Any) -> None:
        if self._has_notes and is_quiet.get():
            return
        reword = wording.get()
        super().print(*(reword(x) if isinstance(x, str) else x for x in objects), **options)


def stdout() -> Console:
    """Return a console for remarks on standard output. A result that is lost must raise instead."""
    return _Console("stdout")


def flush_or_discard(stream: Optional[IO[str]]) -> None:
    """Flush, or else lead the stream to nowhere, since Python would fail to flush it at exit."""
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


stderr = _Console("stderr")
stderr.quiet = not is_first_process()

# Control codes, those that reverse the direction of text among them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control codes, other than newlines and tabs, so that no terminal obeys them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    token = is_quiet.set(quiet)
    try:
        yield
    finally:
        is_quiet.reset(token)


def insist(text: str, style: Optional[str] = None) -> None:
    """Print what even a quiet job must say."""
    with quietly(False):
        stderr.print(printable(text), style=style)


def warn(text: str) -> None:
    insist(f"Warning: {text}", "yellow")


def _warn_from_any_process(text: str) -> None:
    """Warn of what may hold for this process alone, such as a fault of its GPU."""
    place = find_place()
    rank = f" from rank {place.rank}" if place.processes > 1 else ""
    with quietly(False):
        _Console("stderr").print(printable(f"Warning{rank}: {text}"), style="yellow")


@contextmanager
def plain_sdk_warnings() -> Iterator[None]:
    """Show each of the runtime's warnings once, through `warn`, without a source line."""
    show, seen = warnings.showwarning, set()

    def show_plainly(message: Any, category: Type[Warning], *where: Any, **more: Any) -> None:
        if not category.__module__.startswith("popxl_torch"):
            show(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            is_local = category.__name__ == "KernelWarning"  # Importing it would import PyTorch.
            (_warn_from_any_process if is_local else warn)(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show_plainly
        yield


def report_error(text: str) -> None:
    """Print an error, from whichever process this is."""
    stderr.quiet = False
    insist(f"Error: {text}", "red")


def counted(number: int, noun: str) -> str:
    """Return text such as "1 row" or "1,024 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
