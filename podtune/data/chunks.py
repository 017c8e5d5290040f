"""Records in portions for a tokenizer, which needs over 100 bytes of memory for each character."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Callable, Iterable, Iterator, List, Sequence, Tuple, TypeVar

from podtune.data.reading import Record

T = TypeVar("T")

_PORTION_CHARACTERS = 2**17
_RECORD_OVERHEAD = 32  # So that a portion of very short records is not too many.
_PART_CHARACTERS = 2**13
_CONTEXT = 64  # Characters on each side of a cut, with which it is tried out.
_LONGEST_PART = 2**20
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=[^\w\s'])")
_TRIES = 8


def encoded(
    records: Iterable[Record], encode: Callable[[List[Record]], Sequence[T]]
) -> Iterator[Tuple[Record, T]]:
    """The tokenizer's threads work on one portion while the next is read and the last is stored."""
    with ThreadPoolExecutor(1) as thread:
        jobs = ((portion, thread.submit(encode, portion)) for portion in _portions(records))
        job = next(jobs, None)
        while job:
            (portion, result), job = job, next(jobs, None)
            yield from zip(portion, result.result())


def in_parts(records: Iterable[Record], ids_of: Callable[[str], List[int]]) -> Iterator[Record]:
    """Cuts long texts where that changes no token."""
    rest = ""
    for record in records:
        if record.prompt is not None:
            yield record
            continue
        text, start = rest + record.completion, 0
        while end := _next_cut(text, start, ids_of):
            yield Record(None, text[start:end], record.place, continues=True)
            start = end
        rest = text[start:] if record.continues else ""
        if not record.continues:
            yield Record(None, text[start:], record.place)


def _next_cut(text: str, start: int, ids_of: Callable[[str], List[int]]) -> int:
    """0 if the rest of the text stays whole."""
    last = min(start + _LONGEST_PART, len(text) - _CONTEXT)
    for near in range(start + _PART_CHARACTERS, last, _PART_CHARACTERS):
        matches = _WORD_END.finditer(text, near, min(near + _PART_CHARACTERS, last))
        for at in (match.start() for match in islice(matches, _TRIES)):
            before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            if ids_of(before) + ids_of(after) == ids_of(before + after):
                return at
    return last if last == start + _LONGEST_PART else 0


def _portions(records: Iterable[Record]) -> Iterator[List[Record]]:
    portion: List[Record] = []
    size = 0
    for record in records:
        portion.append(record)
        size += len(record.prompt or "") + len(record.completion) + _RECORD_OVERHEAD
        if size >= _PORTION_CHARACTERS:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion
