"""Look up a row's columns, and build its prompt and completion from them."""

import functools
import json
import re
import unicodedata
from itertools import takewhile
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from podtune.data.tally import Place
from podtune.errors import InputError

Names = Tuple[str, ...]
_SHOWN_NAMES = 20


class Number(str):
    """A number in a file that has types. It is text like any other, until it is written out."""


class Row(NamedTuple):
    """A value is text, None, a list, or an object: a tuple of (name, value) pairs."""

    place: Place
    names: Names
    values: Sequence[Any]

    def get(self, column: str) -> Any:
        """Return a column's value, or None if it is missing. Dots lead into objects and lists."""
        indices, rest = locate(self.names, column)
        if len(indices) > 1:
            raise InputError(
                f'{self.place}: "{column}" appears twice among {listed(self.names)}. Rename one.'
            )
        if not indices:
            return None
        value = self.values[indices[0]]
        if not rest:
            return value
        if isinstance(value, list):
            return Row(self.place, tuple(map(str, range(len(value)))), value).get(rest)
        return row_of(self.place, value).get(rest) if isinstance(value, tuple) else None


def row_of(place: Place, pairs: Tuple[Tuple[str, Any], ...]) -> Row:
    return Row(place, *zip(*pairs)) if pairs else Row(place, (), ())


@functools.lru_cache(maxsize=1024)
def locate(names: Names, column: str) -> Tuple[List[int], str]:
    """Return the indices of the columns that match a name, and any dotted path left over."""
    first, _, rest = column.partition(".")
    for wanted, inner in ((column, ""), (first, rest)):
        indices = [index for index, name in enumerate(names) if name == wanted]
        indices = indices or [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
        if indices:
            return indices, inner
    return [], ""


def folded(name: str) -> str:
    """Normalise a column's name, so that case and spacing do not matter."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", " ", re.sub("[\ufeff\u200b]", "", name).strip())


def listed(names: Sequence[str]) -> str:
    shown = [excerpt(name) for name in names[:_SHOWN_NAMES]]
    if len(names) > _SHOWN_NAMES:
        shown.append(f"and {len(names) - _SHOWN_NAMES:,} more")
    return ", ".join(shown) or "none"


def excerpt(text: str) -> str:
    return json.dumps(text if len(text) <= 40 else f"{text[:40]}...", ensure_ascii=False)


def shared_start(first: str, second: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))


_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Formats(NamedTuple):
    """How rows become examples: `--prompt_format`, `--completion_format` and `--skip_rows`."""

    prompt: Optional[str] = None
    completion: Optional[str] = None
    skip_rows: Tuple[str, ...] = ()  # Each is COLUMN=VALUE.


NO_FORMATS = Formats()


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
        if not is_unicode(text):
            raise InputError(f"{flag} {text!a} is not valid text. Type it in UTF-8.")

    @property
    def only_column(self) -> Optional[str]:
        """The column's name, if the format is nothing else."""
        return self.columns[0] if self._literals == ["", ""] else None

    def fits(self, names: Names) -> bool:
        return all(locate(names, column)[0] for column in self.columns)

    def fill(self, row: Row) -> str:
        text = self._literals[0]
        for column, literal in zip(self.columns, self._literals[1:]):
            text += _cell(row, column) + literal
        return text


def _cell(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, str) and is_unicode(value):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    raise InputError(f'{row.place}: "{column}" {_why_not_text(column, value)}')


def _why_not_text(column: str, value: Any) -> str:
    if value is None:
        return f"has no value. Fill it in, or leave such rows out with --skip_rows '{column}='."
    if isinstance(value, str):
        return why_not_unicode(value)
    kind, part = ("a list", "0") if isinstance(value, list) else ("an object", "NAME")
    return f"is {kind}, not text. In a format, {{{column}.{part}}} takes one part of it."


def why_not_unicode(text: str) -> str:
    half = next(character for character in text if not is_unicode(character))
    return f"holds {half!a}, which is half of a character. Remove it or restore the other half."


def is_unicode(text: str) -> bool:
    """Return False for lone surrogates, which JSON's escapes and shell arguments can hold."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True
