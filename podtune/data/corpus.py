"""Tokenise a data set once, store it in the cache, and map its examples into memory."""

import hashlib
from array import array
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Generator, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tokenizers

from podtune.atomic import digest
from podtune.data.cache import Cache, Manifest
from podtune.data.columns import NO_FORMATS, Formats
from podtune.data.files import DataFile, find_files
from podtune.data.pieces import Piece, TokenSpec
from podtune.data.records import DataOptions, Reader, Record, no_records, reader_for
from podtune.data.sampling import Sample
from podtune.data.splits import TRAINING
from podtune.data.tally import Event, Note, Place, Tally
from podtune.data.tokenise import tokenise
from podtune.errors import InputError
from podtune.progress import Progress
from podtune.sources import Source

UNSUPERVISED = -1

# Part of every key. Raise it when the same files would give other examples, or are stored anew.
_VERSION = 3
# An entry has the files `tokens` and `mask`, with a value and a bit for each token, and these,
# with a value for each example. Only the files in use are paged in.
_COLUMNS = {
    "start": "<i8",  # In the file of tokens, where the source comes before the ids.
    "source": "<i4",
    "ids": "<i4",
    "length": "<i4",
    "supervised": "<i4",
    "record": "<i4",
    "group": "<u8",
}
_NO_LABEL = np.array(UNSUPERVISED, "<i4").tobytes()
_PIECES_AT_ONCE = 512
_SECONDS_BETWEEN_LINES = 15.0
_PROBE = "A probe: na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve  1,234\n"


class Example(NamedTuple):
    """Tokens that fit one row. The first three arrays have the same length."""

    tokens: np.ndarray
    labels: np.ndarray  # The token that follows each, or UNSUPERVISED if none does.
    mask: np.ndarray  # True where the label counts towards the loss.
    source: Optional[np.ndarray] = None  # What an encoder reads.


@dataclass(frozen=True, eq=False)
class Corpus:
    """A sequence of examples that each fit a row."""

    digest: str  # Of the examples' content and order.
    sequence_length: int
    tally: Tally
    files: Sequence[str]
    from_cache: bool
    _arrays: Dict[str, np.ndarray]
    is_paired: bool = False  # Each record is a chosen example, and then a rejected one.
    _chosen: Optional[np.ndarray] = None  # The stored examples that belong to it, if not all.

    def __len__(self) -> int:
        return len(self._arrays["start"] if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> Example:
        index = index if self._chosen is None else self._chosen[index]
        start, source, count, length = (
            int(self._arrays[name][index]) for name in ("start", "source", "ids", "length")
        )
        end = start + source + count
        tokens = np.append(self._arrays["tokens"][start:end], UNSUPERVISED).astype(np.int32)
        bits = np.unpackbits(self._arrays["mask"][start // 8 : end // 8 + 1])
        mask = np.append(bits[start % 8 :][: source + count], 0).astype(bool)
        inputs, targets = slice(source, source + length), slice(source + 1, source + length + 1)
        encoded = tokens[:source] if source else None
        return Example(tokens[inputs], tokens[targets], mask[targets], encoded)

    @property
    def lengths(self) -> np.ndarray:
        """The room that each example takes in a row."""
        return np.maximum(self._column("length"), self._column("source"))

    @cached_property
    def record_numbers(self) -> np.ndarray:
        """For each example, the number of the record that it comes from."""
        return self._column("record")

    @cached_property
    def records(self) -> int:
        return 1 + int(np.count_nonzero(np.diff(self.record_numbers)))

    @cached_property
    def tokens(self) -> int:
        return self._total("length") + self._total("source")

    @cached_property
    def supervised_tokens(self) -> int:
        return self._total("supervised")

    def hold_out(self, fraction: float, seed: int) -> Tuple["Corpus", "Corpus"]:
        """Split into training and validation data. Equal prompts or rows of text stay together."""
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
        return self._subset(~is_held, self.tally), self._subset(is_held, Tally())

    def without_rejected(self) -> "Corpus":
        return replace(self._subset(np.arange(len(self)) % 2 == 0, self.tally), is_paired=False)

    def _subset(self, is_chosen: np.ndarray, tally: Tally) -> "Corpus":
        chosen = np.flatnonzero(is_chosen) if self._chosen is None else self._chosen[is_chosen]
        total = hashlib.sha256(self.digest.encode() + np.packbits(is_chosen).tobytes())
        return replace(self, digest=total.hexdigest(), tally=tally, _chosen=chosen.astype(np.int32))

    def _column(self, name: str) -> np.ndarray:
        return self._arrays[name] if self._chosen is None else self._arrays[name][self._chosen]

    def _total(self, name: str) -> int:
        return int(self._column(name).sum(dtype=np.int64))


def prepare(
    path: Source,
    options: DataOptions,
    spec: TokenSpec,
    sequence_length: int,
    scratch: Path,
    recorded: Formats = NO_FORMATS,
    splits: Sequence[str] = TRAINING,
    sample: Optional[Sample] = None,
) -> Corpus:
    """Return the examples of a file, folder or glob, from the cache in `scratch` if it has them.

    `recorded` has a model's own formats, which apply to the files that have their columns.
    """
    found = Tally()
    files = find_files(path, found, splits, spec.rule)
    for flag, text in zip(("--prompt_format", "--completion_format"), options.formats):
        if text and "\\n" in text:
            found.add(Event.SPELT_NEWLINE, Place(str(path)), flag)
    names, stamps = [file.name for file in files], [file.stamp for file in files]
    reader = reader_for(options, recorded, spec.rule)
    token_type = "<u2" if spec.vocab_size <= 2**16 else "<i4"
    from_cache = True

    def build(folder: Path) -> Manifest:
        nonlocal from_cache
        from_cache = False
        with closing(_read_with_progress(reader, files)) as records:
            taken = sample.take(records, reader.tally) if sample else records
            pieces = tokenise(taken, spec, sequence_length, options.append_eos, reader.tally)
            checksum = write_pieces(pieces, folder, token_type)
        if checksum is None:
            raise no_records(path, reader.tally)
        if [file.stamp for file in files] != stamps:
            raise InputError(f"{path} changed while it was read. Try again once it is complete.")
        # Files go by their number, since the same content may come back under other names.
        notes = [
            [event.name, times, detail, names.index(first.file), *first[1:]]
            for event, (times, first, detail) in reader.tally.notes.items()
        ]
        return {"version": _VERSION, "digest": checksum, "notes": notes}

    def load(folder: Path, manifest: Manifest) -> Corpus:
        for event, times, detail, file, *within in manifest["notes"]:
            found.notes[Event[event]] = Note(times, Place(names[file], *within), detail)
        types = {"tokens": token_type, "mask": "u1", **_COLUMNS}
        arrays = {name: np.asarray(np.memmap(folder / name, types[name], "r")) for name in types}
        is_paired = bool(found[Event.PREFERENCE])
        return Corpus(
            manifest["digest"], sequence_length, found, names, from_cache, arrays, is_paired
        )

    contents = [sample, *((file.suffix, file.unit, file.digest()) for file in files)]
    key = digest([_VERSION, contents, options, recorded, sequence_length, _describe(spec)])
    cache = Cache(scratch / "tokens")
    try:
        return cache.get(key[:32], build, load)
    except OSError as error:
        raise InputError(
            f"Cannot keep the tokens of {path} in {cache.folder}: {error.strerror or error}. "
            "Make room there, or give another --scratch_dir."
        ) from None


def write_pieces(pieces: Iterator[Piece], folder: Path, token_type: str) -> Optional[str]:
    """Store the pieces, and return their digest, or None if there are none.

    Checkpoints hold the digest, so it must not change. It covers each example's length, tokens
    and masked labels, and any source after its own length, all as 32-bit numbers.
    """
    total, written = hashlib.sha256(), 0
    while some := list(islice(pieces, _PIECES_AT_ONCE)):
        flat, flags = array("i"), bytearray()
        for piece in some:
            flat.extend(piece.source)
            flat.extend(piece.ids)
            flags += bytes(len(piece.source)) + piece.mask
        padding = bytes(-len(flat) % 8)  # So that the next mask starts at a whole byte.
        flat.extend(padding)
        tokens, mask = np.asarray(flat, "<i4"), np.frombuffer(flags + padding, bool)
        content, labels = tokens.tobytes(), np.where(mask, tokens, UNSUPERVISED).astype("<i4")
        entries, end = [], 0
        for ids, supervised, length, record, _, prompt, source in some:
            start, middle, end = end, end + len(source), end + len(source) + len(ids)
            total.update(length.to_bytes(4, "little") + content[4 * middle : 4 * (middle + length)])
            total.update(labels[middle + 1 : end].tobytes() + _NO_LABEL * (length == len(ids)))
            if source:
                total.update(len(source).to_bytes(4, "little") + content[4 * start : 4 * middle])
            group = _hash(content[4 * start : 4 * end] if prompt is None else prompt.encode())
            sizes = (len(source), len(ids), length, supervised.count(1))
            entries.append((written + start, *sizes, record, group))
        table = np.array(entries, list(_COLUMNS.items()))
        arrays = {"tokens": tokens.astype(token_type), "mask": np.packbits(mask)}
        for name, values in {**arrays, **{name: table[name] for name in _COLUMNS}}.items():
            with (folder / name).open("ab") as file:
                file.write(values.tobytes())
        written += len(tokens)
    return total.hexdigest() if written else None


def _read_with_progress(reader: Reader, files: Sequence[DataFile]) -> Generator[Record, None, None]:
    size, done, silence = sum(file.size for file in files), 0, _SECONDS_BETWEEN_LINES
    with Progress("Tokenising", size, longest_silence=silence, as_percent=True) as progress:
        for file in files:
            for record in reader.read(file):
                yield record
                progress.update(done + file.position)
            done += file.size


def _describe(spec: TokenSpec) -> List[Any]:
    """List all that decides a text's ids. The probe shows what Transformers adds to the backend."""
    _, tokenizer, *ids = spec
    probe = [tokenizer(_PROBE)["input_ids"], tokenizer(text_target=_PROBE)["input_ids"]]
    # The probe has also cleared any padding and truncation.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    chats = [tokenizer.chat_template, tokenizer.special_tokens_map]
    return [tokenizers.__version__, rules, tokenizer.split_special_tokens, probe, chats, ids]


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
