"""From records to tokens: which are supervised, and how each record is made to fit a row."""

from dataclasses import dataclass, field
from typing import Any, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from podtune.data.batches import UNSUPERVISED, Example
from podtune.data.records import Record
from podtune.errors import InputError

_RECORDS_AT_ONCE = 1000  # A tokenizer's output is many times larger than the ids that we keep.


@dataclass
class Corpus:
    """Examples that each fit a row, and counts of the records that needed care."""

    examples: List[Example] = field(default_factory=list)
    continued_texts: int = 0
    cut_prompts: int = 0
    cut_answers: int = 0
    split_tokens: int = 0  # One token holds both the prompt's end and the completion's start.
    nothing_to_learn: int = 0

    @property
    def tokens(self) -> int:
        return sum(len(example.tokens) for example in self.examples)

    @property
    def supervised_tokens(self) -> int:
        return sum(int((example.labels != UNSUPERVISED).sum()) for example in self.examples)


def tokenise(
    records: Sequence[Record], tokenizer: Any, *, sequence_length: int, bos: int, eos: Optional[int]
) -> Corpus:
    """Turn records into examples, each ending with the token `eos` unless that is None."""
    corpus = Corpus()
    for record, ids, spans in _encode(records, tokenizer):
        boundary = len(record.prompt or "")
        first = next((i for i, (_, end) in enumerate(spans) if end > boundary), len(ids))
        corpus.split_tokens += first < len(ids) and spans[first][0] < boundary
        if record.prompt is not None and ids and first == 0:
            # The very first token belongs to the answer, and must be predicted from something.
            ids = [bos, *ids]
        first = max(first, 1)
        tokens = np.array(ids if eos is None else [*ids, eos], np.int32)
        if first >= len(tokens):
            corpus.nothing_to_learn += 1
        elif record.prompt is None:
            _add_text(corpus, tokens, sequence_length)
        else:
            _add_pair(corpus, tokens, first, sequence_length)
    return corpus


def _encode(
    records: Sequence[Record], tokenizer: Any
) -> Iterator[Tuple[Record, List[int], List[Tuple[int, int]]]]:
    """Each record with its token ids and the characters that each token spans."""
    if not tokenizer.is_fast:
        raise InputError(
            f"{type(tokenizer).__name__} cannot tell which characters a token holds. "
            "Give a --tokenizer that has a tokenizer.json."
        )
    for start in range(0, len(records), _RECORDS_AT_ONCE):
        some = records[start : start + _RECORDS_AT_ONCE]
        encoded = tokenizer(
            [(record.prompt or "") + record.completion for record in some],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        yield from zip(some, encoded["input_ids"], encoded["offset_mapping"])


def _labelled(tokens: np.ndarray, first_supervised: int) -> Example:
    labels = np.full_like(tokens, UNSUPERVISED)
    labels[first_supervised - 1 : -1] = tokens[first_supervised:]
    return Example(tokens, labels)


def _add_text(corpus: Corpus, tokens: np.ndarray, length: int) -> None:
    # Labelling before cutting lets the end of each piece predict the start of the next.
    labels = _labelled(tokens, 1).labels
    starts = range(0, len(tokens) - 1, length)
    corpus.examples += [
        Example(tokens[at : at + length], labels[at : at + length]) for at in starts
    ]
    corpus.continued_texts += len(starts) > 1


def _add_pair(corpus: Corpus, tokens: np.ndarray, first_supervised: int, length: int) -> None:
    # One token of the prompt always stays, to predict the answer's first from.
    dropped = min(max(len(tokens) - length, 0), first_supervised - 1)
    corpus.cut_prompts += dropped > 0
    corpus.cut_answers += len(tokens) - dropped > length
    corpus.examples.append(_labelled(tokens[dropped:][:length], first_supervised - dropped))
