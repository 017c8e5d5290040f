"""Tokenised examples in memory-mapped files, and how they are written."""

import hashlib
from array import array
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Dict, Iterable, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.data.tally import Place, Tally
from podtune.errors import InputError

UNSUPERVISED = -1
# A file for each, with a value for each example, so that only those in use are paged in.
_COLUMNS = {
    "start": "<i8",  # In the file of tokens, where the source comes before the ids.
    "source": "<i4",
    "ids": "<i4",
    "length": "<i4",
    "given": "<i4",
    "record": "<i4",
    "group": "<u8",
}
_NO_LABEL = np.array(UNSUPERVISED, "<i4").tobytes()
_PIECES_AT_ONCE = 512


class Example(NamedTuple):
    """Tokens that fit one row, and for each the token to predict there or `UNSUPERVISED`."""

    tokens: np.ndarray
    labels: np.ndarray
    source: Optional[np.ndarray] = None  # What an encoder reads.


class Piece(NamedTuple):
    """An example as it is stored. Its labels follow from its ids."""

    ids: Sequence[int]
    length: int  # All the ids are fed, or all but the last, which is then only a label.
    given: int  # The ids at the start that are not predicted: at least one.
    record: int
    place: Place
    prompt: Optional[str] = None
    source: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Corpus:
    """A sequence of examples that each fit a row."""

    digest: str  # Of the examples' content and order.
    sequence_length: int
    tally: Tally
    files: Sequence[str]
    from_cache: bool
    _tokens: np.ndarray
    _columns: Dict[str, np.ndarray]
    _chosen: Optional[np.ndarray] = None

    def __len__(self) -> int:
        return len(self._columns["start"] if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> Example:
        index = index if self._chosen is None else self._chosen[index]
        start, source, count, length, given = (
            int(self._columns[name][index])
            for name in ("start", "source", "ids", "length", "given")
        )
        stored = self._tokens[start : start + source + count].astype(np.int32)
        ids = stored[source:]
        labels = np.full(length, UNSUPERVISED, np.int32)
        labels[given - 1 : count - 1] = ids[given:]
        return Example(ids[:length], labels, stored[:source] if source else None)

    @property
    def lengths(self) -> np.ndarray:
        """The places that each example takes in a row."""
        return np.maximum(self._column("length"), self._column("source"))

    @cached_property
    def record_numbers(self) -> np.ndarray:
        """For each example, which of the records that were read it comes from."""
        return self._column("record")

    @cached_property
    def records(self) -> int:
        return 1 + int(np.count_nonzero(np.diff(self.record_numbers)))

    @cached_property
    def tokens(self) -> int:
        return self._total("length") + self._total("source")

    @cached_property
    def supervised_tokens(self) -> int:
        return self._total("ids") - self._total("given")

    def hold_out(self, fraction: float, seed: int) -> Tuple["Corpus", "Corpus"]:
        """For training and for validation. Equal prompts, or equal rows of text, stay together."""
        # Multiplying by an odd number reorders the groups and merges none.
        factor = _hash(str(seed).encode()) | 1
        keys = self._column("group") * np.uint64(factor)
        groups, sizes = np.unique(keys, return_counts=True)
        if len(groups) < 2:
            raise InputError(
                "--eval_fraction needs examples with two different prompts or more, since equal "
                "ones stay together. Give --eval_data instead."
            )
        last = np.abs(np.cumsum(sizes[:-1]) - fraction * len(self)).argmin()
        is_held = keys <= groups[last]
        return self._part(~is_held, self.tally), self._part(is_held, Tally())

    def _part(self, is_chosen: np.ndarray, tally: Tally) -> "Corpus":
        chosen = np.flatnonzero(is_chosen) if self._chosen is None else self._chosen[is_chosen]
        digest = hashlib.sha256(self.digest.encode() + np.packbits(is_chosen).tobytes())
        return replace(
            self, digest=digest.hexdigest(), tally=tally, _chosen=chosen.astype(np.int32)
        )

    def _column(self, name: str) -> np.ndarray:
        column = self._columns[name]
        return column if self._chosen is None else column[self._chosen]

    def _total(self, name: str) -> int:
        return int(self._column(name).sum(dtype=np.int64))


def write_pieces(pieces: Iterable[Piece], folder: Path, token_type: str) -> Tuple[int, str]:
    """Returns their number and their digest. Checkpoints hold that, so it must not change."""
    digest = hashlib.sha256()
    count = start = 0
    pieces = iter(pieces)
    while some := list(islice(pieces, _PIECES_AT_ONCE)):
        tokens = array("i")
        for piece in some:
            tokens.extend(piece.source)
            tokens.extend(piece.ids)
        stored, entries, at = np.asarray(tokens, "<i4"), [], 0
        content = stored.tobytes()
        for piece in some:
            source, ids = len(piece.source), len(piece.ids)
            whole = content[4 * at : 4 * (at + source + ids)]
            digest.update(_spelt_out(piece, whole))
            group = _hash(whole if piece.prompt is None else piece.prompt.encode())
            entries.append(
                (start + at, source, ids, piece.length, piece.given, piece.record, group)
            )
            at += source + ids
        table = np.array(entries, list(_COLUMNS.items()))
        arrays = {"tokens": stored.astype(token_type), **{name: table[name] for name in _COLUMNS}}
        for name, values in arrays.items():
            with (folder / name).open("ab") as file:
                file.write(values.tobytes())
        count, start = count + len(some), start + at
    return count, digest.hexdigest()


def map_pieces(folder: Path, token_type: str) -> Tuple[np.ndarray, Dict[str, np.ndarray]]:
    def mapped(name: str, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(folder / name, dtype, "r"))

    return mapped("tokens", token_type), {n: mapped(n, dtype) for n, dtype in _COLUMNS.items()}


def _spelt_out(piece: Piece, stored: bytes) -> bytes:
    """Its length, tokens and labels, and any source after its own length, as 32-bit numbers."""
    source, ids = stored[: 4 * len(piece.source)], stored[4 * len(piece.source) :]
    labels = _NO_LABEL * (piece.given - 1) + ids[4 * piece.given :]
    return b"".join(
        (
            piece.length.to_bytes(4, "little"),
            ids[: 4 * piece.length],
            labels if piece.length < len(piece.ids) else labels + _NO_LABEL,
            source and len(piece.source).to_bytes(4, "little") + source,
        )
    )


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
