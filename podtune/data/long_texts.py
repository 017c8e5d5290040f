"""Split or clip texts that are too long to tokenise at once."""

import re
from itertools import islice
from typing import Iterable, Iterator

from podtune.data.records import Record
from podtune.data.token_rules import IdsOf

_PART_CHARACTERS = 2**13
_LONGEST_PART = 2**20
_CONTEXT = 64  # Characters on each side of a cut, with which it is tried out.
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=[^\w\s'])")
_TRIES = 8

_STRIDE = 2**14
_TOKENS_FROM_A_CUT = 4
_MOST_CHARACTERS = 2**19  # Beyond the usual number for each token.
_USUAL_CHARACTERS = 8


def split_long_texts(records: Iterable[Record], ids_of: IdsOf) -> Iterator[Record]:
    """Cut long texts into parts, at places where that changes no token."""
    rest = ""
    for record in records:
        if record.prompt is not None or record.chat:
            yield record
            continue
        text, start = rest + record.completion, 0
        while end := _next_cut(text, start, ids_of):
            yield Record(None, text[start:end], record.place, continues=True)
            start = end
        rest = text[start:] if record.continues else ""
        if not record.continues:
            yield Record(None, text[start:], record.place)


def _next_cut(text: str, start: int, ids_of: IdsOf) -> int:
    """Return where the part that begins at `start` ends, or 0 if the rest stays whole."""
    last = min(start + _LONGEST_PART, len(text) - _CONTEXT)
    for near in range(start + _PART_CHARACTERS, last, _PART_CHARACTERS):
        matches = _WORD_END.finditer(text, near, min(near + _PART_CHARACTERS, last))
        for at in (match.start() for match in islice(matches, _TRIES)):
            before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            if ids_of(before) + ids_of(after) == ids_of(before + after):
                return at
    return last if last == start + _LONGEST_PART else 0


def clip(text: str, tokens: int, ids_of: IdsOf, keep_end: bool = False) -> str:
    """Return the text, or one end of it if it has far more than `tokens` tokens.

    A tokenizer takes hundreds of bytes for each character, and aborts if it cannot have them.
    """
    size, count, most = 0, 0, _MOST_CHARACTERS + _USUAL_CHARACTERS * tokens
    while len(text) - size > _STRIDE:
        start = len(text) - size - _STRIDE if keep_end else size
        count += max(len(ids_of(text[start : start + _STRIDE])) - _TOKENS_FROM_A_CUT, 0)
        size += _STRIDE
        if count > 2 * tokens or size >= most:
            return text[-size:] if keep_end else text[:size]
    return text
