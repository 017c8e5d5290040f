"""Turn records into token ids, mark the supervised ones, and cut them to fit a row."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tokenizers import Tokenizer, processors

from podtune.data.chat import ChatTemplate, refuse_for_encoder_decoder
from podtune.data.long_texts import clip, split_long_texts
from podtune.data.messages import Chat
from podtune.data.records import Record
from podtune.data.tally import Event, Place, Tally
from podtune.data.token_rules import (
    TOKEN_RULE,
    IdsOf,
    added_tokens,
    ids_after,
    ids_mid_text,
    with_start,
)
from podtune.errors import InputError

# A tokenizer needs over 100 bytes of memory for each character, so it gets a portion at a time.
_PORTION_CHARACTERS = 2**17
_RECORD_OVERHEAD = 32  # So that a portion of very short records is not too many.
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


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


def tokenise(
    records: Iterable[Record], spec: TokenSpec, length: int, append_eos: bool, tally: Tally
) -> Iterator[Piece]:
    """Yield pieces of at most `length` inputs, and count in `tally` what is cut or dropped."""
    kind = _ForDecoder if spec.decoder_start is None else _ForEncoderDecoder
    may_overflow = max(spec.tokenizer.get_vocab().values()) >= spec.vocab_size
    for piece in kind(spec, length, append_eos, tally).pieces(records):
        if may_overflow and (largest := max([*piece.ids, *piece.source])) >= spec.vocab_size:
            raise InputError(
                f"{piece.place}: {spec.tokenizer.decode([largest])!r} is token {largest}, but "
                f"{spec.model} embeds only {spec.vocab_size}. Remove it, or pass the --tokenizer "
                "that the model was trained with."
            )
        yield piece


class _Item(NamedTuple):
    """A record as the tokenizer gets it."""

    record: Record
    texts: List[str]  # Given and learnt in turn, or else one plain text.
    lost_prompt: bool = False  # These say what was clipped, for being far longer than a row.
    lost_answer: bool = False


class _Tokeniser:
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        self._spec, self._length, self._tally = spec, length, tally
        self._ending = [spec.eos] * append_eos
        self._start, self._closing = added_tokens(spec.tokenizer)
        unknown = spec.tokenizer.unk_token_id
        self._unknown = None if unknown in (spec.bos, spec.eos) else unknown  # As GPT-2's is.

    def _ids(self, text: str) -> List[int]:
        return list(self._spec.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _note_unknown(self, item: _Item, ids: List[int]) -> None:
        """Count a record in which characters became the unknown token, and name the first."""
        if self._unknown is None or self._unknown not in ids:
            return
        text, name = " ".join(item.texts), self._spec.tokenizer.unk_token
        if ids.count(self._unknown) > text.count(name):
            words = () if self._tally[Event.UNKNOWN_TEXT] else text.replace(name, " ").split()
            word = next((word for word in words if self._unknown in self._ids(word)), "")
            lost = next((each for each in word if self._unknown in self._ids(each)), word)
            self._tally.add(Event.UNKNOWN_TEXT, item.record.place, f"{lost[:20]!r} becomes {name}")


class _ForDecoder(_Tokeniser):
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        super().__init__(spec, length, append_eos, tally)
        self._backend = _bare_backend(spec.tokenizer)
        self._template = ChatTemplate(spec.tokenizer, spec.model)
        self._number = self._rows = 0  # The current record, and the rows that it has filled.
        self._waiting: Optional[List[int]] = None  # An unfinished text's ids, short of a row.

    def pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        items = map(self._item, split_long_texts(records, self._ids))
        for item, ids_of in _encode_ahead(items, self._encode):
            to_pieces = self._text_pieces if len(item.texts) == 1 else self._answer_pieces
            pieces = to_pieces(item, ids_of)
            yield from pieces
            self._rows += len(pieces)
            if not item.record.continues:
                if self._rows != 1:
                    event = Event.CONTINUED_TEXT if self._rows else Event.NOTHING_TO_LEARN
                    self._tally.add(event, item.record.place)
                self._number, self._rows = self._number + 1, 0

    def _ids(self, text: str) -> List[int]:
        return list(self._backend.encode(text).ids)

    def _item(self, record: Record) -> _Item:
        if record.chat:
            self._tally.add(Event.CHAT, record.place)
            prompt, *rest = self._template.turns(record.chat, record.place)
        elif record.prompt is None:
            return _Item(record, [record.completion])
        else:
            prompt, rest = record.prompt, [record.completion]
        if self._spec.rule == 1:
            return _Item(record, [prompt, *rest])
        end, start = (
            clip(prompt, self._length, self._ids, keep_end=True),
            self._spec.tokenizer.bos_token,
        )
        lost_prompt, whole = len(end) < len(prompt), "".join(rest)
        texts = [start + end if lost_prompt and start and prompt.startswith(start) else end]
        room = kept = len(clip(whole, self._length, self._ids))
        for text in rest:
            texts.append(text[:room])
            room -= len(texts[-1])
        return _Item(record, texts, lost_prompt, kept < len(whole))

    def _encode(self, portion: List[_Item]) -> List[IdsOf]:
        """Tokenise in one batch all that is sure to be needed."""
        wanted: List[str] = []
        for _, texts, *_ in portion:
            wanted += [*(texts[:-1] or texts), *map("".join, zip(texts, texts[1:]))]
        known = dict(zip(wanted, (each.ids for each in self._backend.encode_batch_fast(wanted))))
        return [lambda text: known[text] if text in known else self._ids(text)] * len(portion)

    def _text_pieces(self, item: _Item, ids_of: IdsOf) -> List[Piece]:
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
            mask = _mask(row, len(start) + (not learns_first or offset > 0))
            pieces.append(Piece(row, mask, min(len(row), self._length), self._number, record.place))
        self._waiting = ids[len(pieces) * step :] if record.continues else None
        return pieces

    def _answer_pieces(self, item: _Item, ids_of: IdsOf) -> List[Piece]:
        """Return a pair or a chat as one piece, or none if it has nothing to learn."""
        record, length = item.record, self._length
        prompt, *rest = self._parts(item, ids_of)
        start, ending = self._start, self._ending
        if record.chat:  # The template decides both.
            start = prompt[:1] if prompt[:1] == [self._spec.tokenizer.bos_token_id] else []
            ending = [] if self._template.end_ids else ending
        # The answer's first token must be predicted from something.
        ids = list(with_start(start, prompt)) or [self._spec.bos] * any(rest)
        given, mask = len(ids), bytearray(len(ids))
        for index, part in enumerate(rest):
            ids += part
            mask += bytes([index % 2 == 0]) * len(part)
        self._note_unknown(item, ids)
        ids, mask = ids + ending, mask + b"\1" * len(ending)

        # A chat keeps its start, unless no answer would be left.
        needed = len(ids) if not record.chat else given + len(rest[0]) if given >= length else 0
        dropped = max(min(needed - length, given - max(len(start), 1)), 0)
        del ids[len(start) : len(start) + dropped], mask[:dropped]
        if not given or not any(mask[:length]):
            return []
        if dropped or item.lost_prompt:
            self._tally.add(Event.CUT_PROMPT, record.place)
        if any(mask[length:]) or item.lost_answer:
            self._tally.add(Event.CUT_CHAT if record.chat else Event.CUT_ANSWER, record.place)
        ids, group = ids[:length], record.chat and _opening(record.chat)
        return [
            Piece(
                ids,
                bytes(mask[:length]),
                len(ids),
                self._number,
                record.place,
                group or record.prompt,
            )
        ]

    def _parts(self, item: _Item, ids_of: IdsOf) -> List[List[int]]:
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

    def _as_one_text(self, item: _Item) -> List[List[int]]:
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


class _ForEncoderDecoder(_Tokeniser):
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        super().__init__(spec, length, append_eos, tally)
        self._lock = threading.Lock()  # A tokenizer changes its own state to encode a target.

    def pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        spec, length, closing = self._spec, self._length, len(self._closing)
        assert spec.decoder_start is not None
        adds_eos = spec.tokenizer(text_target="a")["input_ids"][-1:] == [spec.eos]
        pairs = _encode_ahead(map(self._item, records), self._encode)
        for number, (item, (source, target)) in enumerate(pairs):
            record = item.record
            self._note_unknown(item, source + target)
            target = target[: len(target) - adds_eos] + self._ending
            if not target:
                self._tally.add(Event.NOTHING_TO_LEARN, record.place)
                continue
            if len(source) > length or item.lost_prompt:
                self._tally.add(Event.CUT_SOURCE, record.place)
            if len(source) > length:  # Keep the closing tokens, as Transformers does.
                source = source[: length - closing] + source[len(source) - closing :]
            if len(target) > length or item.lost_answer:
                self._tally.add(Event.CUT_ANSWER, record.place)
            ids, source = [spec.decoder_start, *target[:length]], source or [spec.bos]
            yield Piece(ids, _mask(ids), len(ids) - 1, number, record.place, record.prompt, source)

    def _ids(self, text: str) -> List[int]:
        with self._lock:
            return super()._ids(text)

    def _item(self, record: Record) -> _Item:
        if record.chat:
            raise refuse_for_encoder_decoder(record.place, self._spec.model)
        if record.prompt is None:
            raise InputError(
                f"{record.place}: an encoder-decoder needs a source and a target, not one text. "
                'Give records with "prompt" and "completion", or --prompt_format and '
                "--completion_format."
            )
        sides = (record.prompt, record.completion)
        texts = [clip(side, self._length, self._ids) for side in sides]
        return _Item(record, texts, *(len(text) < len(side) for text, side in zip(texts, sides)))

    def _encode(self, portion: List[_Item]) -> Iterable[Tuple[List[int], List[int]]]:
        with self._lock:
            sources = self._spec.tokenizer([item.texts[0] for item in portion], **_ONLY_IDS)
            targets = self._spec.tokenizer(
                text_target=[item.texts[1] for item in portion], **_ONLY_IDS
            )
        return zip(sources["input_ids"], targets["input_ids"])


def _opening(chat: Chat) -> str:
    """Join the messages before the first answer."""
    first = next(n for n, message in enumerate(chat.messages) if message["role"] == "assistant")
    return "\0".join(message["content"] for message in chat.messages[:first])


def _mask(ids: List[int], given: int = 1) -> bytes:
    """Supervise every id after the first `given`."""
    return bytes(given).ljust(len(ids), b"\1")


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


def _encode_ahead(
    items: Iterable[_Item], encode: Callable[[List[_Item]], Iterable[Any]]
) -> Iterator[Tuple[_Item, Any]]:
    """Encode one portion in a thread, while the next is read and the last is stored."""
    with ThreadPoolExecutor(1) as thread:
        jobs = ((portion, thread.submit(encode, portion)) for portion in _portions(items))
        job = next(jobs, None)
        while job:
            (portion, result), job = job, next(jobs, None)
            yield from zip(portion, result.result())


def _portions(items: Iterable[_Item]) -> Iterator[List[_Item]]:
    portion: List[_Item] = []
    size = 0
    for item in items:
        portion.append(item)
        size += sum(map(len, item.texts)) + _RECORD_OVERHEAD
        if size >= _PORTION_CHARACTERS:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion
