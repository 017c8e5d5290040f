"""Find the files that a path names, and read their bytes."""

import glob
import gzip
import hashlib
import io
import os
import re
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator, List, Optional, Set, cast

from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

RUN_MARK = ".podtune-run"  # Marks a folder as a run's, whose files are never data.
# A larger record is refused before it can fill the memory. Plain text that is streamed is exempt.
RECORD_CHARACTERS = 32_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md")
_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", *TEXT_SUFFIXES)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_GZIP = b"\x1f\x8b"
_EXPORT = "Save it as CSV, JSON Lines, Parquet or plain text."
_UNPACK = "Unpack it, or compress it with gzip."
_UNSUPPORTED = {
    rb"PK\x03\x04": f"a zip archive or an Office file. Unpack an archive. {_EXPORT}",
    rb"\xd0\xcf\x11\xe0": f"an Office file. {_EXPORT}",
    rb"%PDF-": f"a PDF. {_EXPORT}",
    rb"\{\\rtf": f"rich text. {_EXPORT}",
    rb"ARROW1|\xff\xff\xff\xff": f"an Arrow file. {_EXPORT}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    rb"BZh\d1AY": f"compressed with bzip2. {_UNPACK}",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive. Unpack it, and give the folder.",
    rb"version https://git-lfs": "only a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


class DataFile:
    """A file that can be read several times over. A pipe's `content` is held in memory."""

    def __init__(self, name: str, content: Optional[bytes] = None) -> None:
        self.name = name
        self._content = content
        self._stored: Optional[IO[bytes]] = None

    @property
    def suffix(self) -> str:
        name = Path(self.name.lower())
        return Path(name.stem).suffix if name.suffix == ".gz" else name.suffix

    @property
    def size(self) -> int:
        return os.path.getsize(self.name) if self._content is None else len(self._content)

    @property
    def position(self) -> int:
        """How many of the file's bytes the latest reader has consumed."""
        return self.size if self._stored is None or self._stored.closed else self._stored.tell()

    @contextmanager
    def open(self, unpack: bool = True) -> Iterator[IO[bytes]]:
        try:
            content = self._content
            with open(self.name, "rb") if content is None else io.BytesIO(content) as stored:
                self._stored = stored
                is_packed = unpack and stored.read(2) == _GZIP
                stored.seek(0)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_packed else stored
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(
                f"{self.name} is a damaged gzip file: {error}. Copy it again."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def is_parquet(self) -> bool:
        """Raise if the file is of a known kind that is neither Parquet nor text."""
        with self.open() as stream:
            start = stream.read(512)
        for signature, what in _UNSUPPORTED.items():
            if re.match(signature, start):
                raise InputError(f"{self.name} is {what}")
        return start.startswith(b"PAR1\x15") or (self.suffix == ".parquet" and bool(start))

    def digest(self) -> str:
        total = hashlib.sha256()
        with self.open(unpack=False) as stream:
            while block := stream.read(2**16):
                total.update(block)
        return total.hexdigest()


def find_files(path: str, tally: Optional[Tally] = None) -> List[DataFile]:
    """Return the file, or the data files of a folder or a glob, sorted by path."""
    tally = tally or Tally()
    matches = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)
    if not matches:
        problem = "No file matches" if glob.has_magic(path) else "There is no file or folder"
        raise InputError(f"{problem} {path}. Check the path.")
    if "**" in path and matches != [path]:  # It has matched what the folders hold, too.
        matches = [match for match in matches if not os.path.isdir(match)] or matches
    matches = [match for match in matches if not _is_in_run(match)] or matches
    names: Set[str] = set()
    for match in matches:
        names.update(_walk(match, tally) if os.path.isdir(match) else [match])
    if not names:
        raise InputError(
            f"{path} holds no data file. Their names end in {', '.join(_SUFFIXES)}, with or "
            f"without .gz. For other names, give a pattern such as '{os.path.join(path, '*')}'."
        )
    for name in names:
        if not os.path.isfile(name):
            what = "a pipe or a device" if os.path.exists(name) else "a broken link"
            raise InputError(f"{name} is {what}. Give a file, which can be read more than once.")
    return [DataFile(name) for name in sorted(names)]


def _walk(folder: str, tally: Tally) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        is_run = RUN_MARK in names and parent != folder
        is_new = real not in seen and not is_run  # Links may form a loop.
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not _is_hidden(name))
        for name in sorted(name for name in names if is_new and not _is_hidden(name)):
            path = os.path.join(parent, name)
            if DataFile(path).suffix in _SUFFIXES and not _NOT_DATA.match(name):
                yield path
            else:
                tally.add(Event.OTHER_FILE, Place(path))


def _is_in_run(path: str) -> bool:
    return any(os.path.exists(folder / RUN_MARK) for folder in (Path(path), *Path(path).parents))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def too_large(place: object, advice: str) -> InputError:
    return InputError(
        f"{place}: a record has more than {RECORD_CHARACTERS:,} characters, which is the limit. "
        + advice
    )
