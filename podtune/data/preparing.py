"""From a path to a corpus, which is tokenised once and then found in the cache."""

import hashlib
import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, List, Optional, Sequence, Tuple, Union

import tokenizers

from podtune.data.cache import Cache, Manifest
from podtune.data.corpus import Corpus, Piece, map_pieces, write_pieces
from podtune.data.decoders import Framing, decoder_pieces
from podtune.data.encoder_decoders import encoder_decoder_pieces
from podtune.data.files import DataFile, find_files
from podtune.data.formats import Formats
from podtune.data.progress import read_with_progress
from podtune.data.reading import formats_of, no_records, reader_for
from podtune.data.tally import Event, Note, Place, Tally
from podtune.device import scratch_root
from podtune.errors import InputError
from podtune.settings import EvaluateSettings, FinetuneSettings

if TYPE_CHECKING:
    from modelling import ModelConfig
    from podtune.files.source import ModelSource

# Part of every key. Raise it when the same files would give other examples, or are stored anew.
_VERSION = 1
_PROBE = "A probe: na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve  1,234\n"


def prepare(
    settings: Union[FinetuneSettings, EvaluateSettings],
    path: str,
    source: "ModelSource",
    config: "ModelConfig",
    sequence_length: int,
    recorded: Optional[Formats] = None,
) -> Corpus:
    """`recorded` has a model's own formats, which apply to the files that have their columns."""
    found = Tally()
    files = find_files(path, found)
    for flag, text in zip(("--prompt_format", "--completion_format"), formats_of(settings)):
        if text and "\\n" in text:
            found.add(Event.SPELT_NEWLINE, Place(path), flag)
    names, stamps = [file.name for file in files], _stamps(files)
    reader = reader_for(settings, recorded)
    framing = Framing(
        sequence_length,
        source.bos_token_id,
        source.eos_token_id,
        settings.append_eos,
        None if config.encoder is None else config.decoder_start_id,
    )
    token_type = "<u2" if max(*source.vocabulary, framing.decoder_start or 0) < 2**16 else "<i4"
    was_built = False

    def build(folder: Path) -> Manifest:
        nonlocal was_built
        was_built = True
        to_pieces = decoder_pieces if config.encoder is None else encoder_decoder_pieces
        with closing(read_with_progress(reader, files)) as records:
            pieces = to_pieces(records, source.tokenizer, framing, reader.tally)
            if max(source.tokenizer.get_vocab().values()) >= config.vocab_size:
                pieces = _embeddable(pieces, source, config.vocab_size)
            count, digest = write_pieces(pieces, folder, token_type)
        if not count:
            raise no_records(path, reader.tally)
        if _stamps(files) != stamps:
            raise InputError(f"{path} changed while it was read. Try again once it is complete.")
        return {"version": _VERSION, "digest": digest, "notes": _stored(reader.tally, names)}

    def load(folder: Path, manifest: Manifest) -> Corpus:
        tally = Tally({**found.notes, **_restored(manifest["notes"], names).notes})
        arrays = map_pieces(folder, token_type)
        return Corpus(manifest["digest"], sequence_length, tally, names, not was_built, *arrays)

    key = _key(
        [(file.suffix, file.digest()) for file in files],
        [formats_of(settings), recorded or Formats(), settings.text_split, framing],
        config.vocab_size,
        _describe(source.tokenizer),
    )
    cache = Cache(scratch_root(settings.scratch_dir) / "tokens")
    try:
        return cache.get(key, build, load)
    except OSError as error:
        raise InputError(
            f"Cannot keep the tokens of {path} in {cache.folder}: {error.strerror or error}. "
            "Make room there, or give another --scratch_dir."
        ) from None


def _embeddable(pieces: Iterator[Piece], source: "ModelSource", size: int) -> Iterator[Piece]:
    for piece in pieces:
        largest = max(max(piece.ids), max(piece.source, default=0))
        if largest >= size:
            raise InputError(
                f"{piece.place}: {source.tokenizer.decode([largest])!r} is token {largest}, but "
                f"{source.name} embeds only {size}. Remove it, or pass the --tokenizer that the "
                "model was trained with."
            )
        yield piece


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *parts]).encode()).hexdigest()[:32]


def _describe(tokenizer: Any) -> List[Any]:
    """All that decides a text's ids. The probe shows what Transformers adds to the backend."""
    probe = [tokenizer(_PROBE)["input_ids"], tokenizer(text_target=_PROBE)["input_ids"]]
    if tokenizer.is_fast:  # The probe has also cleared any padding and truncation.
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = sorted(tokenizer.get_vocab().items())
    return [tokenizers.__version__, rules, tokenizer.split_special_tokens, probe]


def _stamps(files: Sequence[DataFile]) -> List[Tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in (os.stat(file.name) for file in files)]


def _stored(tally: Tally, names: List[str]) -> Manifest:
    """Files go by their number, since the same content may come back under other names."""
    return {
        event.name: [times, names.index(first.file), first.number, first.unit, detail]
        for event, (times, first, detail) in tally.notes.items()
    }


def _restored(notes: Manifest, names: List[str]) -> Tally:
    return Tally(
        {
            Event[name]: Note(times, Place(names[file], number, unit), detail)
            for name, (times, file, number, unit, detail) in notes.items()
        }
    )
