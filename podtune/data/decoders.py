"""From records to a decoder's tokens: which are supervised, and how each is made to fit a row."""

from typing import Any, Iterable, Iterator, List, NamedTuple, Optional, Tuple

from tokenizers import Encoding, Tokenizer, processors

from podtune.data.chunks import encoded, in_parts
from podtune.data.corpus import Piece
from podtune.data.reading import Record
from podtune.data.tally import Event, Tally
from podtune.errors import InputError


class Framing(NamedTuple):
    """What an example needs besides its text."""

    sequence_length: int
    bos: int
    eos: int
    append_eos: bool
    decoder_start: Optional[int] = None  # Only an encoder-decoder has one.


def decoder_pieces(
    records: Iterable[Record], tokenizer: Any, framing: Framing, tally: Tally
) -> Iterator[Piece]:
    backend = _bare(tokenizer)

    def encode(portion: List[Record]) -> List[Encoding]:
        has_pairs = any(record.prompt is not None for record in portion)
        method = backend.encode_batch if has_pairs else backend.encode_batch_fast  # No offsets.
        return method([(record.prompt or "") + record.completion for record in portion])

    length, ending = framing.sequence_length, [framing.eos] * framing.append_eos
    number, rows = 0, 0
    waiting: List[int] = []  # Of a text that continues.
    for record, encoding in encoded(in_parts(records, lambda t: backend.encode(t).ids), encode):
        if record.prompt is not None:
            pieces = _pair(record, number, encoding, framing, tally)
        else:
            ids = waiting + encoding.ids + ([] if record.continues else ending)
            pieces, waiting = _text(record, number, ids, length)
        yield from pieces
        rows += len(pieces)
        if not record.continues:
            if rows != 1:
                tally.add(Event.CONTINUED_TEXT if rows else Event.NOTHING_TO_LEARN, record.place)
            number, rows = number + 1, 0


def _bare(tokenizer: Any) -> Tokenizer:
    """A copy that adds, pads and cuts nothing, and whose offsets include a token's spaces."""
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


def _text(
    record: Record, number: int, ids: List[int], length: int
) -> Tuple[List[Piece], List[int]]:
    """The complete rows, each of which predicts the next one's start, and the ids left over."""
    starts = range(0, len(ids) - (length if record.continues else 1), length)
    pieces = [
        Piece(ids[at : at + length + 1], min(len(ids) - at, length), 1, number, record.place)
        for at in starts
    ]
    return pieces, ids[len(pieces) * length :] if record.continues else []


def _pair(
    record: Record, number: int, encoding: Encoding, framing: Framing, tally: Tally
) -> List[Piece]:
    ids, boundary, length = encoding.ids, len(record.prompt or ""), framing.sequence_length
    given = encoding.char_to_token(boundary)
    if given is None:  # The completion is empty, or starts with something that no token holds.
        given = next((i for i, (_, end) in enumerate(encoding.offsets) if end > boundary), len(ids))
    span = encoding.token_to_chars(given)
    if span and span[0] < boundary:
        tally.add(Event.SPLIT_TOKEN, record.place)
    if ids and not given:
        # The very first token belongs to the answer, and must be predicted from something.
        ids.insert(0, framing.bos)
    given = max(given, 1)
    if framing.append_eos:
        ids.append(framing.eos)
    if given >= len(ids):
        return []
    # One token of the prompt always stays, to predict the answer's first from.
    dropped = min(max(len(ids) - length, 0), given - 1)
    if dropped:
        tally.add(Event.CUT_PROMPT, record.place)
    if len(ids) - dropped > length:
        tally.add(Event.CUT_ANSWER, record.place)
    ids = ids[dropped : dropped + length]
    return [Piece(ids, len(ids), given - dropped, number, record.place, record.prompt)]
