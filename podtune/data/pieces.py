"""What tokenising takes and gives, and the steps that every kind of model shares."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from podtune.data.records import Record
from podtune.data.tally import Event, Place, Tally
from podtune.data.token_rules import (
    TOKEN_RULE,
    added_tokens,
)

# A tokenizer needs over 100 bytes of memory for each character, so it gets a portion at a time.
_PORTION_CHARACTERS = 2**17
_RECORD_OVERHEAD = 32  # So that a portion of very short records is not too many.


class TokenSpec(NamedTuple):
    """What tokenising needs to know about a model."""

    model: str  # Its name, for messages.
    tokenizer: Any
    vocab_size: int  # The rows of its embedding.
    bos: int
    eos: int
    decoder_start: Optional[int] = None  # Only an encoder-decoder has one.
    rule: int = TOKEN_RULE


class Piece(NamedTuple):
    """An example as it is stored. Its labels are its ids, shifted by one."""

    ids: Sequence[int]
    mask: bytes  # For each id, 1 if the model learns to predict it. The first is always 0.
    length: int  # All the ids are inputs, or all but the last, which is then only a label.
    record: int
    place: Place
    prompt: Optional[str] = None  # Examples that share it are held out together.
    source: Sequence[int] = ()


class Item(NamedTuple):
    """A record as the tokenizer gets it."""

    record: Record
    texts: List[str]  # Given and learnt in turn, or else one plain text.
    lost_prompt: bool = False  # These say what was clipped, for being far longer than a row.
    lost_answer: bool = False
    rejected: Optional["Item"] = None

    @property
    def sides(self) -> List["Item"]:
        return [self, self.rejected] if self.rejected else [self]


class Tokeniser:
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        self._spec, self._length, self._tally = spec, length, tally
        self._ending = [spec.eos] * append_eos
        self._start, self._closing = added_tokens(spec.tokenizer)
        unknown = spec.tokenizer.unk_token_id
        self._unknown = None if unknown in (spec.bos, spec.eos) else unknown  # As GPT-2's is.

    def _ids(self, text: str) -> List[int]:
        return list(self._spec.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _items(self, records: Iterable[Record]) -> Iterator[Item]:
        for record in records:
            yield self._item(record)._replace(
                rejected=record.rejected and self._item(record.rejected)
            )

    def _item(self, record: Record) -> Item:
        raise NotImplementedError

    def _note_unknown(self, item: Item, ids: List[int]) -> None:
        """Count a record in which characters became the unknown token, and name the first."""
        if self._unknown is None or self._unknown not in ids:
            return
        text, name = " ".join(item.texts), self._spec.tokenizer.unk_token
        if ids.count(self._unknown) > text.count(name):
            words = () if self._tally[Event.UNKNOWN_TEXT] else text.replace(name, " ").split()
            word = next((word for word in words if self._unknown in self._ids(word)), "")
            lost = next((each for each in word if self._unknown in self._ids(each)), word)
            self._tally.add(Event.UNKNOWN_TEXT, item.record.place, f"{lost[:20]!r} becomes {name}")


def mask_after(ids: List[int], given: int = 1) -> bytes:
    """Supervise every id after the first `given`."""
    return bytes(given).ljust(len(ids), b"\1")


def encode_ahead(
    items: Iterable[Item], encode: Callable[[List[Item]], Iterable[Any]]
) -> Iterator[Tuple[Item, Any]]:
    """Encode one portion in a thread, while the next is read and the last is stored."""
    with ThreadPoolExecutor(1) as thread:
        jobs = ((portion, thread.submit(encode, portion)) for portion in _portions(items))
        job = next(jobs, None)
        while job:
            (portion, result), job = job, next(jobs, None)
            yield from zip(portion, result.result())


def _portions(items: Iterable[Item]) -> Iterator[List[Item]]:
    portion: List[Item] = []
    size = 0
    for item in items:
        portion.append(item)
        size += sum(len(text) for side in item.sides for text in side.texts) + _RECORD_OVERHEAD
        if size >= _PORTION_CHARACTERS:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion
