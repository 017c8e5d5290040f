"""Decode a file's bytes to text, whatever the encoding and the line ends."""

import codecs
import io
import re
from contextlib import contextmanager
from typing import IO, Iterator, Optional

from podtune.data.code_pages import guess_code_page
from podtune.data.files import RECORD_CHARACTERS, DataFile, too_large
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

_BYTE_ORDER_MARK = "\ufeff"
_END_MARK = "\x1a"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It starts with the mark of UTF-16.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BLOCK = 2**16
_SAMPLED_BYTES = 2**18
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file whose encoding is known. Every line end reads as a newline."""

    def __init__(self, file: DataFile, tally: Tally, encoding: Optional[str] = None) -> None:
        self.name = file.name
        self._file = file
        self._encoding = _marked_encoding(file) or encoding or _unmarked_encoding(file, tally)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self._file.open() as stream:
                yield io.TextIOWrapper(stream, self._encoding)
        except UnicodeError:
            raise self._damage() from None

    def lines(self) -> Iterator[str]:
        """Each with its newline."""
        with self.open() as stream:
            number = 0
            while line := stream.readline(RECORD_CHARACTERS + 1):
                number += 1
                if len(line) > RECORD_CHARACTERS:
                    raise too_large(Place(self.name, number), "Break it into several lines.")
                # Files that were joined end to end keep their marks, and on Windows gain another.
                if line != _END_MARK:
                    yield line.lstrip(_BYTE_ORDER_MARK)

    def _damage(self) -> InputError:
        is_wide = self._encoding.startswith(("utf-16", "utf-32"))
        errors, mark = ("replace", "\ufffd") if is_wide else ("surrogateescape", _UNDECODED.pattern)
        newlines = 0
        with self._file.open() as stream:
            text = io.TextIOWrapper(stream, self._encoding, errors)
            while block := text.read(_BLOCK):
                before, *after = re.split(mark, block, maxsplit=1)
                newlines += before.count("\n")
                if after:
                    break
        encoding = self._encoding.replace("-sig", "").upper()
        return InputError(
            f"{Place(self.name, newlines + 1)}: the text is not valid {encoding}, as the rest of "
            "the file is. Mend that line, and save the file as UTF-8."
        )


def _marked_encoding(file: DataFile) -> Optional[str]:
    """What a byte-order mark tells, or the zero bytes of a wide encoding."""
    with file.open() as stream:
        start = stream.read(_BLOCK)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" not in start or _is_narrow(start):
        return None
    # The wrong width or order turns spaces and line ends into other characters.
    scores = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(start)
        except UnicodeError:
            continue
        if "\0" not in text:
            scores[encoding] = len(re.findall("[\t\n\r -~]", text))
    if not any(scores.values()):
        raise InputError(
            f"{file.name} holds zero bytes, so it is not text. "
            "Give plain text, JSON Lines, JSON, CSV, TSV or Parquet."
        )
    return max(scores, key=scores.__getitem__)


def _is_narrow(start: bytes) -> bool:
    """Whether this is UTF-8 with some stray zeros, as fixed-width exports leave."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeError:
        return False
    return len(re.findall(rb"[\0-\x08\x0e-\x1f]", start)) < len(start) / 5


def _unmarked_encoding(file: DataFile, tally: Tally) -> str:
    sample = _beyond_ascii(file)
    text = sample.decode("utf-8", "surrogateescape")
    undecoded = len(_UNDECODED.findall(text))
    decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
    lines = text.rstrip().replace("\r", "\n").split("\n")
    valid_lines = sum(not line.isascii() and not _UNDECODED.search(line) for line in lines)
    # Hardly any text in a code page is valid UTF-8, so this is UTF-8, if damaged or mixed.
    if decoded >= undecoded or valid_lines > len(lines) / 10:
        return "utf-8"
    encoding = guess_code_page(sample)
    if encoding is None:
        raise InputError(f"{file.name} is in no encoding that podtune knows. Save it as UTF-8.")
    words = re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample[:_BLOCK].decode(encoding, "replace"))
    shown = ", ".join(list(dict.fromkeys(words))[:3])
    tally.add(Event.GUESSED_ENCODING, Place(file.name), f"{encoding}, which gives {shown}")
    return encoding


def _beyond_ascii(file: DataFile) -> bytes:
    """The first lines that tell encodings apart."""
    sample = bytearray()
    with file.open() as stream:
        while len(sample) < _SAMPLED_BYTES and (block := stream.read(_BLOCK)):
            block += stream.readline(_BLOCK)
            if not block.isascii():
                lines = block.splitlines(keepends=True)
                sample += b"".join(line for line in lines if not line.isascii())
    return bytes(sample)
