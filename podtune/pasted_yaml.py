"""Name what comes along when YAML is copied from a page, which the parser's messages hide."""

import re
from itertools import islice
from typing import Iterable, Optional

from yaml.error import Mark

from podtune.errors import InputError

_CAUSES = {  # By the start of the line.
    "```": "this is a fence of Markdown. Remove it",
    r"[ -]*([\w-]+:)?\xa0": "this has a no-break space. Type an ordinary one in its place",
}


def pasting_error(file: object, lines: Iterable[str], failure: Mark) -> Optional[InputError]:
    """Return an error for the first such line, up to the one where parsing failed."""
    for number, line in enumerate(islice(lines, failure.line + 1), 1):
        for pattern, cause in _CAUSES.items():
            if re.match(pattern, line):
                return InputError(f"{file}, line {number}: {cause}.")
    return None
