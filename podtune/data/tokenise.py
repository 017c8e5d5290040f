"""Turn records into token ids, mark the supervised ones, and cut them to fit a row."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, takewhile
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tokenizers import Encoding, Tokenizer, processors

from podtune.data.records import Record
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

# A tokenizer needs over 100 bytes of memory for each character, so it gets a portion at a time.
_PORTION_CHARACTERS = 2**17
_RECORD_OVERHEAD = 32  # So that a portion of very short records is not too many.
_PART_CHARACTERS = 2**13
_LONGEST_PART = 2**20
_CONTEXT = 64  # Characters on each side of a cut, with which it is tried out.
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=[^\w\s'])")
_TRIES = 8
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


class TokenSpec(NamedTuple):
    """What tokenising needs to know about a model."""

    model: str  # Its name, for messages.
    tokenizer: Any
    vocab_size: int  # The rows of its embedding.
    bos: int
    eos: int
    decoder_start: Optional[int] = None  # Only an encoder-decoder has one.


class Piece(NamedTuple):
    """An example as it is stored. Its labels are its ids, shifted by one."""

    ids: Sequence[int]
    mask: bytes  # For each id, 1 if the model learns to predict it. The first is always 0.
    length: int  # All the ids are inputs, or all but the last, which is then only a label.
    record: int
    place: Place
    prompt: Optional[str] = None
    source: Sequence[int] = ()


def tokenise(
    records: Iterable[Record], spec: TokenSpec, length: int, append_eos: bool, tally: Tally
) -> Iterator[Piece]:
    """Yield pieces of at most `length` inputs, and count in `tally` what is cut or dropped."""
    to_pieces = _for_decoder if spec.decoder_start is None else _for_encoder_decoder
    may_overflow = max(spec.tokenizer.get_vocab().values()) >= spec.vocab_size
    for piece in to_pieces(records, spec, length, [spec.eos] * append_eos, tally):
        if may_overflow and (largest := max([*piece.ids, *piece.source])) >= spec.vocab_size:
            raise InputError(
                f"{piece.place}: {spec.tokenizer.decode([largest])!r} is token {largest}, but "
                f"{spec.model} embeds only {spec.vocab_size}. Remove it, or pass the --tokenizer "
                "that the model was trained with."
            )
        yield piece


def _for_decoder(
    records: Iterable[Record], spec: TokenSpec, length: int, ending: List[int], tally: Tally
) -> Iterator[Piece]:
    backend = _bare_backend(spec.tokenizer)

    def encode(portion: List[Record]) -> List[Encoding]:
        has_pairs = any(record.prompt is not None for record in portion)
        method = backend.encode_batch if has_pairs else backend.encode_batch_fast  # No offsets.
        return method([(record.prompt or "") + record.completion for record in portion])

    def pair_pieces(record: Record, encoding: Encoding) -> List[Piece]:
        ids, given = encoding.ids, _prompt_tokens(record, encoding, tally)
        if ids and not given:  # The answer's first token must be predicted from something.
            ids.insert(0, spec.bos)
        ids, given = ids + ending, max(given, 1)
        if given >= len(ids):
            return []
        dropped = min(max(len(ids) - length, 0), given - 1)  # One token of the prompt stays.
        if dropped:
            tally.add(Event.CUT_PROMPT, record.place)
        if len(ids) - dropped > length:
            tally.add(Event.CUT_ANSWER, record.place)
        ids = ids[dropped : dropped + length]
        mask = _mask(ids, given - dropped)
        return [Piece(ids, mask, len(ids), number, record.place, record.prompt)]

    number, rows = 0, 0
    waiting: List[int] = []  # The ids of an unfinished text that do not yet fill a row.
    parts = split_long_texts(records, lambda text: backend.encode(text).ids)
    for record, encoding in _encode_ahead(parts, encode):
        if record.prompt is not None:
            pieces = pair_pieces(record, encoding)
        else:  # Each row's last label is the next row's first token.
            ids = waiting + encoding.ids + ([] if record.continues else ending)
            starts = range(0, len(ids) - (length if record.continues else 1), length)
            spans = (ids[start : start + length + 1] for start in starts)
            pieces = [Piece(s, _mask(s), min(len(s), length), number, record.place) for s in spans]
            waiting = ids[len(pieces) * length :] if record.continues else []
        yield from pieces
        rows += len(pieces)
        if not record.continues:
            if rows != 1:
                tally.add(Event.CONTINUED_TEXT if rows else Event.NOTHING_TO_LEARN, record.place)
            number, rows = number + 1, 0


def _for_encoder_decoder(
    records: Iterable[Record], spec: TokenSpec, length: int, ending: List[int], tally: Tally
) -> Iterator[Piece]:
    tokenizer = spec.tokenizer
    assert spec.decoder_start is not None

    def encode(portion: List[Record]) -> Iterable[Tuple[List[int], List[int]]]:
        sources = tokenizer([record.prompt for record in portion], **_ONLY_IDS)
        targets = tokenizer(text_target=[record.completion for record in portion], **_ONLY_IDS)
        return zip(sources["input_ids"], targets["input_ids"])

    is_added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    closing = len(list(takewhile(bool, reversed(is_added))))
    adds_eos = tokenizer(text_target="a")["input_ids"][-1:] == [spec.eos]
    pairs = _encode_ahead(map(_require_pair, records), encode)
    for number, (record, (source, target)) in enumerate(pairs):
        target = target[: len(target) - adds_eos] + ending
        if not target:
            tally.add(Event.NOTHING_TO_LEARN, record.place)
            continue
        if len(source) > length:  # Keep the closing tokens, as Transformers does.
            tally.add(Event.CUT_SOURCE, record.place)
            source = source[: length - closing] + source[len(source) - closing :]
        if len(target) > length:
            tally.add(Event.CUT_ANSWER, record.place)
        ids, source = [spec.decoder_start, *target[:length]], source or [spec.bos]
        yield Piece(ids, _mask(ids), len(ids) - 1, number, record.place, record.prompt, source)


def _mask(ids: List[int], given: int = 1) -> bytes:
    """Supervise every id after the first `given`."""
    return bytes(given).ljust(len(ids), b"\1")


def _prompt_tokens(record: Record, encoding: Encoding, tally: Tally) -> int:
    """Count the tokens that hold nothing of the completion."""
    boundary = len(record.prompt or "")
    count = encoding.char_to_token(boundary)
    if count is None:  # The completion is empty, or starts with something that no token holds.
        ends = (end for _, end in encoding.offsets)
        count = next((index for index, end in enumerate(ends) if end > boundary), len(encoding))
    span = encoding.token_to_chars(count)
    if span and span[0] < boundary:
        tally.add(Event.SPLIT_TOKEN, record.place)
    return count


def _require_pair(record: Record) -> Record:
    if record.prompt is None:
        raise InputError(
            f"{record.place}: an encoder-decoder needs a source and a target, not one text. Give "
            'records with "prompt" and "completion", or --prompt_format and --completion_format.'
        )
    return record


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


def split_long_texts(
    records: Iterable[Record], ids_of: Callable[[str], List[int]]
) -> Iterator[Record]:
    """Cut long texts into parts, at places where that changes no token."""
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
    """Return where the part that begins at `start` ends, or 0 if the rest stays whole."""
    last = min(start + _LONGEST_PART, len(text) - _CONTEXT)
    for near in range(start + _PART_CHARACTERS, last, _PART_CHARACTERS):
        matches = _WORD_END.finditer(text, near, min(near + _PART_CHARACTERS, last))
        for at in (match.start() for match in islice(matches, _TRIES)):
            before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            if ids_of(before) + ids_of(after) == ids_of(before + after):
                return at
    return last if last == start + _LONGEST_PART else 0


def _encode_ahead(
    records: Iterable[Record], encode: Callable[[List[Record]], Iterable[Any]]
) -> Iterator[Tuple[Record, Any]]:
    """Encode one portion in a thread, while the next is read and the last is stored."""
    with ThreadPoolExecutor(1) as thread:
        jobs = ((portion, thread.submit(encode, portion)) for portion in _portions(records))
        job = next(jobs, None)
        while job:
            (portion, result), job = job, next(jobs, None)
            yield from zip(portion, result.result())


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
