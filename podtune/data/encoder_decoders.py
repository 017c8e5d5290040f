"""From records to an encoder-decoder's tokens: the prompt is the source."""

from itertools import takewhile
from typing import Any, Iterable, Iterator, List, Tuple

from podtune.data.chunks import encoded
from podtune.data.corpus import Piece
from podtune.data.decoders import Framing
from podtune.data.reading import Record
from podtune.data.tally import Event, Tally
from podtune.errors import InputError

_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


def encoder_decoder_pieces(
    records: Iterable[Record], tokenizer: Any, framing: Framing, tally: Tally
) -> Iterator[Piece]:
    def encode(portion: List[Record]) -> List[Tuple[List[int], List[int]]]:
        sources = tokenizer([record.prompt for record in portion], **_ONLY_IDS)
        targets = tokenizer(text_target=[record.completion for record in portion], **_ONLY_IDS)
        return list(zip(sources["input_ids"], targets["input_ids"]))

    assert framing.decoder_start is not None
    length = framing.sequence_length
    is_added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    closing = len(list(takewhile(bool, reversed(is_added))))
    adds_eos = tokenizer(text_target="a")["input_ids"][-1:] == [framing.eos]
    for number, (record, (source, target)) in enumerate(encoded(map(_pair, records), encode)):
        target = target[: len(target) - adds_eos] + [framing.eos] * framing.append_eos
        if not target:
            tally.add(Event.NOTHING_TO_LEARN, record.place)
            continue
        if len(source) > length:  # As Transformers truncates, it keeps its closing tokens.
            tally.add(Event.CUT_SOURCE, record.place)
            source = source[: length - closing] + source[len(source) - closing :]
        if len(target) > length:
            tally.add(Event.CUT_ANSWER, record.place)
        ids = [framing.decoder_start, *target[:length]]
        source = source or [framing.bos]
        yield Piece(ids, len(ids) - 1, 1, number, record.place, record.prompt, source)


def _pair(record: Record) -> Record:
    if record.prompt is None:
        raise InputError(
            f"{record.place}: an encoder-decoder needs a source and a target, not one text. Give "
            'records with "prompt" and "completion", or --prompt_format and --completion_format.'
        )
    return record
