"""Turn texts, pairs and chats into the pieces that a decoder-only model learns."""

from typing import Any, Iterable, Iterator, List, NamedTuple, Optional

from tokenizers import Tokenizer, processors

from podtune.data.chat import ChatTemplate
from podtune.data.long_texts import clip, split_long_texts
from podtune.data.messages import Chat
from podtune.data.pieces import Item, Piece, Tokeniser, TokenSpec, encode_ahead, mask_after
from podtune.data.records import Record
from podtune.data.tally import Event, Tally
from podtune.data.token_rules import (
    IdsOf,
    ids_after,
    ids_mid_text,
    with_start,
)
from podtune.errors import InputError


class _Answered(NamedTuple):
    """A prompt and all that follows it, before any cut."""

    ids: List[int]
    mask: bytearray
    start: int  # These count the start tokens, the whole prompt, and the first answer.
    given: int
    first_answer: int


class ForDecoder(Tokeniser):
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        super().__init__(spec, length, append_eos, tally)
        self._backend = _bare_backend(spec.tokenizer)
        self._template = ChatTemplate(spec.tokenizer, spec.model)
        self._number = self._rows = 0  # The current record, and the rows that it has filled.
        self._waiting: Optional[List[int]] = None  # An unfinished text's ids, short of a row.

    def pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        items = self._items(split_long_texts(records, self._ids))
        for item, ids_of in encode_ahead(items, self._encode):
            to_pieces = self._text_pieces if len(item.texts) == 1 else self._answer_pieces
            pieces = to_pieces(item, ids_of)
            yield from pieces
            self._rows += len(pieces) // len(item.sides)
            if not item.record.continues:
                if self._rows != 1:
                    event = Event.CONTINUED_TEXT if self._rows else Event.NOTHING_TO_LEARN
                    self._tally.add(event, item.record.place)
                self._number, self._rows = self._number + 1, 0

    def _ids(self, text: str) -> List[int]:
        return list(self._backend.encode(text).ids)

    def _item(self, record: Record) -> Item:
        if record.chat:
            self._tally.add(Event.CHAT, record.place)
            prompt, *rest = self._template.turns(record.chat, record.place)
        elif record.prompt is None:
            return Item(record, [record.completion])
        else:
            prompt, rest = record.prompt, [record.completion]
        if self._spec.rule == 1:
            return Item(record, [prompt, *rest])
        texts, whole = [clip(prompt, self._length, self._ids, keep_end=True)], "".join(rest)
        lost_prompt = len(texts[0]) < len(prompt)
        if lost_prompt and prompt.startswith(start := self._spec.tokenizer.bos_token or ""):
            texts[0] = start + texts[0]
        room = kept = len(clip(whole, self._length, self._ids))
        for text in rest:
            texts.append(text[:room])
            room -= len(texts[-1])
        return Item(record, texts, lost_prompt, kept < len(whole))

    def _encode(self, portion: List[Item]) -> List[IdsOf]:
        """Tokenise in one batch all that is sure to be needed."""
        wanted: List[str] = []
        for texts in (side.texts for item in portion for side in item.sides):
            wanted += [*(texts[:-1] or texts), *map("".join, zip(texts, texts[1:]))]
        known = dict(zip(wanted, (each.ids for each in self._backend.encode_batch_fast(wanted))))
        return [lambda text: known[text] if text in known else self._ids(text)] * len(portion)

    def _text_pieces(self, item: Item, ids_of: IdsOf) -> List[Piece]:
        """Each row begins with the start tokens, and then the last label of the row before."""
        record, start = item.record, self._start[: self._length - 1]
        ids, step = ids_of(item.texts[0]), self._length - len(start)
        self._note_unknown(item, ids)
        ids = with_start(start, ids)[len(start) :] if self._waiting is None else self._waiting + ids
        ids = ids if record.continues else ids + self._ending
        learns_first = bool(start and ids and not self._rows)
        last = len(ids) - step if record.continues else max(len(ids) - 1, learns_first)
        pieces = []
        for offset in range(0, last, step):
            row = start + ids[offset : offset + step + 1]
            mask = mask_after(row, len(start) + (not learns_first or offset > 0))
            pieces.append(Piece(row, mask, min(len(row), self._length), self._number, record.place))
        self._waiting = ids[len(pieces) * step :] if record.continues else None
        return pieces

    def _answer_pieces(self, item: Item, ids_of: IdsOf) -> List[Piece]:
        """Return a piece for each side of a record, or none if one has nothing to learn."""
        record, length = item.record, self._length
        sides = [self._uncut(side, ids_of) for side in item.sides]
        dropped = self._overflow(sides, is_chat=bool(record.chat))
        for ids, mask, start, *_ in sides:
            del ids[start : start + dropped], mask[:dropped]
        if not all(side.given and any(side.mask[:length]) for side in sides):
            return []
        if dropped or item.lost_prompt:
            self._tally.add(Event.CUT_PROMPT, record.place)
        is_clipped = any(side.lost_answer for side in item.sides)
        if is_clipped or any(any(side.mask[length:]) for side in sides):
            self._tally.add(Event.CUT_CHAT if record.chat else Event.CUT_ANSWER, record.place)
        origin = self._number, record.place, _opening(record.chat) if record.chat else record.prompt
        return [
            Piece(ids[:length], bytes(mask[:length]), min(len(ids), length), *origin)
            for ids, mask, *_ in sides
        ]

    def _uncut(self, item: Item, ids_of: IdsOf) -> _Answered:
        prompt, *rest = self._parts(item, ids_of)
        start, ending = self._start, self._ending
        if item.record.chat:  # The template decides both.
            start = prompt[:1] if prompt[:1] == [self._spec.tokenizer.bos_token_id] else []
            ending = [] if self._template.end_ids else ending
        # The answer's first token must be predicted from something.
        ids = list(with_start(start, prompt)) or [self._spec.bos] * any(rest)
        given, mask = len(ids), bytearray(len(ids))
        for index, part in enumerate(rest):
            ids += part
            mask += bytes([index % 2 == 0]) * len(part)
        self._note_unknown(item, ids)
        return _Answered(ids + ending, mask + b"\1" * len(ending), len(start), given, len(rest[0]))

    def _overflow(self, sides: List[_Answered], is_chat: bool) -> int:
        """Count the tokens to drop from the start of the prompt, which all sides share."""
        (ids, _, start, given, first_answer), length = sides[0], self._length
        needed, kept = len(ids), max(start, 1)
        if len(sides) > 1:  # A preference means nothing without its prompt.
            needed, kept = max(len(side.ids) for side in sides), max(kept, length // 2)
        elif is_chat:  # It keeps its start, unless no answer would be left.
            needed = given + first_answer if given >= length else 0
        return max(min(needed - length, min(side.given for side in sides) - kept), 0)

    def _parts(self, item: Item, ids_of: IdsOf) -> List[List[int]]:
        """Return the ids of each text. What follows a text never changes its ids."""
        if self._spec.rule == 1:
            return self._as_one_text(item)
        parts = [ids_of(item.texts[0])]
        for context, text in zip(item.texts, item.texts[1:]):
            ids = ids_after(context, text, ids_of)
            if ids is None and not item.record.chat:
                self._as_one_text(item)  # For its warning.
            parts.append(ids_mid_text(text, ids_of) if ids is None else ids)
        return parts

    def _as_one_text(self, item: Item) -> List[List[int]]:
        """Tokenise a pair together, and split it before the first token with any of the answer."""
        encoding, boundary = self._backend.encode("".join(item.texts)), len(item.texts[0])
        count = encoding.char_to_token(boundary)
        if count is None:  # The completion is empty, or starts with something that no token holds.
            ends = (end for _, end in encoding.offsets)
            count = next((index for index, end in enumerate(ends) if end > boundary), len(encoding))
        span = encoding.token_to_chars(count)
        if span and span[0] < boundary:
            self._tally.add(Event.SPLIT_TOKEN, item.record.place)
        return [encoding.ids[:count], encoding.ids[count:]]


def _opening(chat: Chat) -> str:
    """Join the messages before the first answer."""
    first = next(n for n, message in enumerate(chat.messages) if message["role"] == "assistant")
    return "\0".join(message["content"] for message in chat.messages[:first])


def _bare_backend(tokenizer: Any) -> Tokenizer:
    """Copy a tokenizer so that it adds, pads and cuts nothing, and its offsets include spaces."""
    if not tokenizer.is_fast:
        raise InputError(
            f"{type(tokenizer).__name__} cannot tell which characters a token holds. "
            "Give a --tokenizer that has a tokenizer.json."
        )
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = processors.Sequence([])
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend
