"""Formats such as `{question} =>`, which build text from a row's columns."""

import re
from typing import Any, List, NamedTuple, Optional, Tuple

from podtune.data.rows import Names, Row, locate
from podtune.errors import InputError

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Formats(NamedTuple):
    """How rows become examples: `--prompt_format`, `--completion_format` and `--skip_rows`."""

    prompt: Optional[str] = None
    completion: Optional[str] = None
    skip_rows: Tuple[str, ...] = ()  # Each is COLUMN=VALUE.


class Template:
    """A parsed format. Unlike `str.format`, it has no attributes, indices or conversions."""

    def __init__(self, text: str, flag: str = "A format") -> None:
        self.text = text
        self.columns: List[str] = []
        self._literals = [""]  # Before, between and after the columns.
        end = 0
        for match in _BRACES.finditer(text):
            self._literals[-1] += text[end : match.start()]
            end = match.end()
            if match[0] in ("{{", "}}"):
                self._literals[-1] += match[0][0]
            elif match[1] and match[1].strip():
                self.columns.append(match[1].strip())
                self._literals.append("")
            else:
                raise InputError(
                    f"{flag} {text!r} has a {match[0]} that names no column, at character "
                    f"{match.start() + 1}. "
                    "Write {name} for a column, and {{ or }} for a brace."
                )
        self._literals[-1] += text[end:]
        if not _is_unicode(text):
            raise InputError(f"{flag} {text!a} is not valid text. Type it in UTF-8.")

    def fits(self, names: Names) -> bool:
        return all(locate(names, column)[0] for column in self.columns)

    def fill(self, row: Row) -> str:
        text = self._literals[0]
        for column, literal in zip(self.columns, self._literals[1:]):
            text += _cell(row, column) + literal
        return text


def _cell(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, str) and _is_unicode(value):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    raise InputError(f'{row.place}: "{column}" {_fault(column, value)}')


def _fault(column: str, value: Any) -> str:
    if value is None:
        return f"has no value. Fill it in, or leave such rows out with --skip_rows '{column}='."
    if isinstance(value, str):
        half = next(character for character in value if not _is_unicode(character))
        return f"holds {half!a}, which is half of a character. Remove it or restore the other half."
    turn = value[0] if isinstance(value, list) and value else None
    if isinstance(turn, tuple) and {"role", "from"} & {name for name, _ in turn}:
        return "holds chat messages, which are not supported. Write them as text."
    kind, part = ("a list", "0") if isinstance(value, list) else ("an object", "NAME")
    return f"is {kind}, not text. In a format, {{{column}.{part}}} takes one part of it."


def _is_unicode(text: str) -> bool:
    """JSON's escapes and a shell's arguments can both hold lone surrogates."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True
