"""Print warnings and notes to standard error, from the first process of a job only."""

import re
import warnings
from contextlib import contextmanager
from typing import Any, Iterator, Type

from rich.console import Console

from podtune.place import is_first_process

# Paths, prompts and model output pass through here, so nothing in them may be interpreted.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr.quiet = not is_first_process()

# Control codes, those that reverse the direction of text among them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control codes, other than newlines and tabs, so that no terminal obeys them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(text: str) -> None:
    stderr.print(f"Warning: {printable(text)}", style="yellow")


@contextmanager
def plain_sdk_warnings() -> Iterator[None]:
    """Show each of the runtime's warnings once, through `warn`, without a source line."""
    show, seen = warnings.showwarning, set()

    def show_plainly(message: Any, category: Type[Warning], *where: Any, **more: Any) -> None:
        if not category.__module__.startswith("popxl_torch"):
            show(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            warn(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show_plainly
        yield


def report_error(text: str) -> None:
    """Print an error, from whichever process this is."""
    stderr.quiet = False
    stderr.print(f"Error: {printable(text)}", style="red")


def counted(number: int, noun: str) -> str:
    """Return text such as "1 row" or "1,024 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
