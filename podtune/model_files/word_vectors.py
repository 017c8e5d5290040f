"""Read text files of word vectors, as GloVe, word2vec, fastText and fairseq write them."""

import hashlib
import re
from collections import defaultdict
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import torch

from podtune.console import counted, warn
from podtune.data.encoding import TextFile
from podtune.data.files import DataFile
from podtune.data.tally import Tally
from podtune.errors import InputError
from podtune.model_files.source import ModelSource

_HEADER = re.compile(r"([0-9]{1,18})[ \t]+([0-9]{1,18})")
_EXAMPLE = "Each line must be a word and then its numbers, as in `the 0.42 -0.25`."


class WordVectors(NamedTuple):
    ids: torch.Tensor
    rows: torch.Tensor  # One for each of the ids.
    words: int  # How many the file has.

    def written_into(self, table: torch.Tensor) -> torch.Tensor:
        return table.float().index_copy(0, self.ids, self.rows)

    def digest(self) -> str:
        ids, rows = self.ids.numpy().astype("<i8"), self.rows.numpy().astype("<f4")
        return hashlib.sha256(ids.tobytes() + rows.tobytes()).hexdigest()


def check_word_vectors(path: str, width: int, encoding: Optional[str] = None) -> None:
    """Check the file as far as its first vector."""
    next(_vectors(_open_text(path, encoding, Tally()), width))


def read_word_vectors(
    path: str,
    width: int,
    source: ModelSource,
    padding_id: Optional[int] = None,
    encoding: Optional[str] = None,
) -> WordVectors:
    """Give each token the vector of its best spelling. Only those vectors stay in memory."""
    wanted = _spellings(source, padding_id)
    best: Dict[int, Tuple[int, np.ndarray]] = {}
    words, tally = 0, Tally()
    for word, vector in _vectors(_open_text(path, encoding, tally), width):
        words += 1
        for token, rank in wanted.pop(word, []):  # A word's first line counts.
            if token not in best or rank < best[token][0]:
                best[token] = (rank, vector)
    for warning in tally.warnings():
        warn(warning)
    if not best:
        raise InputError(
            f"No token of the tokenizer is among the {counted(words, 'word')} of {path}. "
            "Give vectors for the tokenizer's own language."
        )
    ids = sorted(best)
    rows = np.stack([best[token][1] for token in ids])
    return WordVectors(torch.tensor(ids), torch.from_numpy(rows), words)


def _spellings(source: ModelSource, padding_id: Optional[int]) -> Dict[str, List[Tuple[int, int]]]:
    """Map each word to the tokens that it could stand for, with its rank among their spellings."""
    tokenizer, special = source.tokenizer, set(source.tokenizer.all_special_ids)
    wanted = defaultdict(list)
    for piece, token in tokenizer.get_vocab().items():
        text = tokenizer.convert_tokens_to_string([piece]).strip()
        # In byte-level BPE, the piece "é" is a byte that is part of some other character.
        is_byte = "\N{REPLACEMENT CHARACTER}" in text or not text or not text.isprintable()
        if token in source.vocabulary and token != padding_id and not (is_byte and len(piece) == 1):
            choices = [piece] if token in special or is_byte else [piece, text, text.lower()]
            for rank, word in enumerate(choices):
                wanted[word].append((token, rank))
    return wanted


def _vectors(text: TextFile, width: int) -> Iterator[Tuple[str, np.ndarray]]:
    path, promised, found = text.name, None, 0
    for number, line in enumerate(text.lines(), 1):
        if not (line := line.strip(" \t\n")):
            continue
        place = f"{path}, line {number}"
        header = _HEADER.fullmatch(line) if promised is None and not found else None
        if header:
            promised = int(header[1])
            if int(header[2]) != width:
                raise _wrong_width(place, int(header[2]), width)
        else:
            yield _parse(place, line, width, is_first=promised is None and not found)
            found += 1
    if not found:
        raise InputError(f"{path} holds no word vectors. {_EXAMPLE}")
    if promised not in (None, found):
        warn(f"The header of {path} promises {counted(promised, 'word')}, but it has {found:,}.")


def _open_text(path: str, encoding: Optional[str], tally: Tally) -> TextFile:
    file = DataFile(path)
    with file.open() as stream:
        start = stream.read(2**12)
    is_wide = start.count(0) > len(start) // 4  # as UTF-16 is
    if not is_wide and re.search(rb"[\0-\x08]", start):
        raise InputError(
            f"{path} is a binary file. Give vectors as text, such as fastText's .vec, or unpack it."
        )
    return TextFile(file, tally, encoding)


def _parse(place: str, line: str, width: int, is_first: bool) -> Tuple[str, np.ndarray]:
    # Other kinds of space, such as no-break ones, occur within words.
    fields = [field for field in line.replace("\t", " ").split(" ") if field]
    words, numbers = fields[: max(1, len(fields) - width)], fields[1:][-width:]
    # GloVe has a few words with spaces in them, such as ". . .".
    if len(numbers) < width or (len(words) > 1 and _is_number(words[-1])):
        count = len(fields) - 1
        if is_first and count and all(map(_is_number, fields[1:])):
            raise _wrong_width(place, count, width)
        raise InputError(
            f"{place}: {fields[0][:40]} is followed by {counted(count, 'value')}, not {width:,}. "
            f"{_EXAMPLE}"
        )
    try:
        with np.errstate(over="ignore"):
            vector = np.array(numbers, np.float32)
        if np.isfinite(vector).all():
            return " ".join(words), vector
    except ValueError:
        pass
    index, text = next((n, text) for n, text in enumerate(numbers, 1) if not _is_number(text))
    raise InputError(
        f"{place}: value {index} of {width:,} is {text[:40]}, which is not a finite number. "
        f"{_EXAMPLE}"
    )


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) <= float(np.finfo(np.float32).max)
    except ValueError:
        return False


def _wrong_width(place: str, found: int, width: int) -> InputError:
    return InputError(
        f"{place}: the vectors have {counted(found, 'number')}, but the model's embeddings have "
        f"{width:,}. Give vectors of that size, or a model of that width."
    )
