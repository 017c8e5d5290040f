"""Writing continuations to standard output."""

import itertools
import json
import sys
from dataclasses import asdict
from typing import Iterable

from podtune.console import printable
from podtune.generation.continuation import Continuation


def print_json(continuation: Continuation) -> None:
    """Everything outside printable ASCII is escaped, so the text is both safe and unaltered."""
    print(json.dumps(asdict(continuation.result())), flush=True)


def print_text(continuation: Continuation, opening: Iterable[str] = ()) -> None:
    for piece in itertools.chain(opening, continuation.pieces(), "\n"):
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(printable(piece).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
