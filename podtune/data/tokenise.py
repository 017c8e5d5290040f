"""Turn records into token ids, mark the supervised ones, and cut them to fit a row."""

import threading
from typing import Iterable, Iterator, List, Tuple

from podtune.data.chat import refuse_for_encoder_decoder
from podtune.data.for_decoder import ForDecoder
from podtune.data.long_texts import clip
from podtune.data.pieces import Item, Piece, Tokeniser, TokenSpec, encode_ahead, mask_after
from podtune.data.records import Record
from podtune.data.tally import Event, Tally
from podtune.errors import InputError

_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


def tokenise(
    records: Iterable[Record], spec: TokenSpec, length: int, append_eos: bool, tally: Tally
) -> Iterator[Piece]:
    """Yield pieces of at most `length` inputs, and count in `tally` what is cut or dropped."""
    kind = ForDecoder if spec.decoder_start is None else _ForEncoderDecoder
    may_overflow = max(spec.tokenizer.get_vocab().values()) >= spec.vocab_size
    last = None
    for piece in kind(spec, length, append_eos, tally).pieces(_of_one_kind(records, tally)):
        if may_overflow and (largest := max([*piece.ids, *piece.source])) >= spec.vocab_size:
            raise InputError(
                f"{piece.place}: {spec.tokenizer.decode([largest])!r} is token {largest}, but "
                f"{spec.model} embeds only {spec.vocab_size}. Remove it, or pass the --tokenizer "
                "that the model was trained with."
            )
        if (
            tally[Event.PREFERENCE]
            and last
            and (last.record, last.ids) == (piece.record, piece.ids)
        ):
            tally.add(Event.SAME_ANSWERS, piece.place)
        yield (last := piece)
    if last and tally[Event.SAME_ANSWERS] == tally[Event.PREFERENCE] > 0:
        raise InputError(
            f'{last.place.file}: "chosen" and "rejected" have the same tokens in every pair, so '
            "there is nothing to prefer. If they differ only late, raise --sequence_length."
        )


def _of_one_kind(records: Iterable[Record], tally: Tally) -> Iterator[Record]:
    first = None
    for record in records:
        first = first or record
        if bool(record.rejected) != bool(first.rejected):
            preference, other = (record, first) if record.rejected else (first, record)
            raise InputError(
                f'{preference.place} has "chosen" and "rejected", but {other.place} is an '
                "ordinary example. A run learns from one kind: train on each in turn."
            )
        if record.rejected:
            tally.add(Event.PREFERENCE, record.place)
        yield record


class _ForEncoderDecoder(Tokeniser):
    def __init__(self, spec: TokenSpec, length: int, append_eos: bool, tally: Tally) -> None:
        super().__init__(spec, length, append_eos, tally)
        self._lock = threading.Lock()  # A tokenizer changes its own state to encode a target.

    def pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        spec, length, closing = self._spec, self._length, len(self._closing)
        assert spec.decoder_start is not None
        adds_eos = spec.tokenizer(text_target="a")["input_ids"][-1:] == [spec.eos]
        encoded = encode_ahead(self._items(records), self._encode)
        for number, (item, (source, whole_targets)) in enumerate(encoded):
            record = item.record
            for side, target in zip(item.sides, whole_targets):
                self._note_unknown(side, source + target)
            targets = [ids[: len(ids) - adds_eos] + self._ending for ids in whole_targets]
            if not all(targets):
                self._tally.add(Event.NOTHING_TO_LEARN, record.place)
                continue
            if len(source) > length or item.lost_prompt:
                self._tally.add(Event.CUT_SOURCE, record.place)
            if len(source) > length:  # Keep the closing tokens, as Transformers does.
                source = source[: length - closing] + source[len(source) - closing :]
            if max(map(len, targets)) > length or any(side.lost_answer for side in item.sides):
                self._tally.add(Event.CUT_ANSWER, record.place)
            origin = number, record.place, record.prompt, source or [spec.bos]
            for target in targets:
                ids = [spec.decoder_start, *target[:length]]
                yield Piece(ids, mask_after(ids), len(ids) - 1, *origin)

    def _ids(self, text: str) -> List[int]:
        with self._lock:
            return super()._ids(text)

    def _item(self, record: Record) -> Item:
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
        return Item(record, texts, len(texts[0]) < len(sides[0]), len(texts[1]) < len(sides[1]))

    def _encode(self, portion: List[Item]) -> Iterable[Tuple[List[int], List[List[int]]]]:
        """Return each item's source, and a target for each of its sides."""
        answers = [side.texts[1] for item in portion for side in item.sides]
        with self._lock:
            sources = self._spec.tokenizer([item.texts[0] for item in portion], **_ONLY_IDS)
            targets = iter(self._spec.tokenizer(text_target=answers, **_ONLY_IDS)["input_ids"])
        return zip(sources["input_ids"], ([next(targets) for _ in item.sides] for item in portion))
