"""A row of any format: the names of its columns, as typed, and their values."""

import functools
import json
import re
import unicodedata
from typing import Any, List, NamedTuple, Sequence, Tuple

from podtune.data.tally import Place
from podtune.errors import InputError

Names = Tuple[str, ...]
_SHOWN_NAMES = 20


class Row(NamedTuple):
    """A value is text, None, a list, or an object: a tuple of (name, value) pairs."""

    place: Place
    names: Names
    values: Sequence[Any]

    def get(self, column: str) -> Any:
        """None if there is no such column. Dots lead into objects and lists."""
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
    """The columns that a name may mean, and what is left of it to look up inside them."""
    first, _, rest = column.partition(".")
    for wanted, inner in ((column, ""), (first, rest)):
        indices = [index for index, name in enumerate(names) if name == wanted]
        indices = indices or [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
        if indices:
            return indices, inner
    return [], ""


def folded(name: str) -> str:
    """What is left of a column's name without its case and spacing."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", " ", re.sub("[\ufeff\u200b]", "", name).strip())


def listed(names: Sequence[str]) -> str:
    shown = [excerpt(name) for name in names[:_SHOWN_NAMES]]
    if len(names) > _SHOWN_NAMES:
        shown.append(f"and {len(names) - _SHOWN_NAMES:,} more")
    return ", ".join(shown) or "none"


def excerpt(text: str) -> str:
    return json.dumps(text if len(text) <= 40 else f"{text[:40]}...", ensure_ascii=False)
