"""Decode a file's bytes to text, whatever the encoding and the line ends."""

import codecs
import io
import re
import warnings
from contextlib import contextmanager, suppress
from typing import IO, Iterator, Optional

from podtune.data.files import RECORD_CHARACTERS, DataFile, too_large
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # First, since it starts with the mark of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BLOCK = 2**16
_SAMPLED_BYTES = 2**18
_INVALID = "\udc80"  # No valid text holds this, so it can stand for bytes that do not decode.
codecs.register_error("podtune.mark", lambda error: (_INVALID, error.end))


class TextFile:
    """A file read as text. Every line end reads as a newline."""

    def __init__(self, file: DataFile, tally: Tally, encoding: Optional[str] = None) -> None:
        """`encoding` applies unless the file is Unicode. Any guess is noted in `tally`."""
        self.name, self.unit = file.name, file.unit
        self._file = file
        self._encoding = _choose_encoding(file, encoding and codecs.lookup(encoding).name, tally)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self._file.open() as stream:
                yield io.TextIOWrapper(stream, self._encoding)
        except UnicodeError:
            raise self._decoding_error() from None

    def lines(self) -> Iterator[str]:
        """Yield each line with its newline."""
        with self.open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(RECORD_CHARACTERS + 1), "")):
                if len(line) > RECORD_CHARACTERS:
                    raise too_large(Place(self.name, number + 1), "Break it into several lines.")
                # Joined files keep their byte-order marks, and Windows ends them with Ctrl-Z.
                if line != "\x1a":
                    yield line.lstrip("\ufeff")

    def _decoding_error(self) -> InputError:
        number, found = 1, ""
        with self._file.open() as stream:
            text = io.TextIOWrapper(stream, self._encoding, "podtune.mark")
            while not found and (block := text.read(_BLOCK)):
                before, found, _ = block.partition(_INVALID)
                number += before.count("\n")
        name = self._encoding.replace("-sig", "").upper()
        hint = "" if name.startswith("UTF") else " Or give the right --encoding."
        return InputError(
            f"{Place(self.name, number)}: the text is not valid {name}, as the rest of the file "
            f"is. Mend that line, and save the file as UTF-8.{hint}"
        )


def _choose_encoding(file: DataFile, given: Optional[str], tally: Tally) -> str:
    with file.open() as stream:
        start = stream.read(_BLOCK)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if given in _WIDE_ENCODINGS:
        return given
    # Fixed-width exports leave a few zero bytes in UTF-8.
    has_few_controls = len(re.findall(rb"[\0-\x08\x0e-\x1f]", start)) < len(start) / 5
    if b"\0" in start and not (has_few_controls and _decode(start, "utf-8")):
        return _wide_encoding(file.name, start)
    sample = _non_ascii_lines(file)
    if given and given not in _BYTE_ORDER_MARKS.values():  # Those need the mark that it lacks.
        # Text in a code page is hardly ever valid UTF-8, so a folder may hold both kinds.
        is_whole = len(sample) < _SAMPLED_BYTES
        return "utf-8" if _decode(sample, "utf-8", is_whole) else given
    return "utf-8" if _is_mostly_utf8(sample) else _guess_code_page(file.name, sample, tally)


def _decode(content: bytes, encoding: str, is_whole: bool = False) -> str:
    """Return the text, or nothing if it is invalid. Unless whole, it may end in mid-character."""
    with suppress(UnicodeError):
        return codecs.getincrementaldecoder(encoding)().decode(content, is_whole)
    return ""


def _wide_encoding(name: str, start: bytes) -> str:
    """Tell UTF-16 from UTF-32, and the byte order: the wrong ones garble spaces and line ends."""
    texts = {encoding: _decode(start, encoding) for encoding in _WIDE_ENCODINGS}
    scores = {
        e: len(re.findall("[\t\n\r -~]", text)) for e, text in texts.items() if "\0" not in text
    }
    if not any(scores.values()):
        raise InputError(
            f"{name} holds zero bytes, so it is not text. "
            "Give plain text, JSON Lines, JSON, CSV, TSV, Parquet or a spreadsheet."
        )
    return max(scores, key=scores.__getitem__)


def _non_ascii_lines(file: DataFile) -> bytes:
    """Collect the first lines that can tell encodings apart, however late they come."""
    sample = bytearray()
    with file.open() as stream:
        while len(sample) < _SAMPLED_BYTES and (block := stream.read(_BLOCK)):
            block += stream.readline(_BLOCK)
            if not block.isascii():
                lines = block.splitlines(keepends=True)
                sample += b"".join(line for line in lines if not line.isascii())
    return bytes(sample)


def _is_mostly_utf8(sample: bytes) -> bool:
    """Damaged or mixed UTF-8 counts too, so that it is refused by its line and not garbled."""
    text = sample.decode("utf-8", "surrogateescape")
    invalid = len(text) - len(sample.decode("utf-8", "ignore"))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    lines = sample.rstrip().replace(b"\r", b"\n").split(b"\n")
    valid_lines = sum(not _decode(line, "utf-8", True).isascii() for line in lines)
    return valid >= invalid or valid_lines > len(lines) / 10


def _guess_code_page(name: str, sample: bytes, tally: Tally) -> str:
    import chardet

    with warnings.catch_warnings():  # This asks for supersets, by the one name that 5.2 knows too.
        warnings.simplefilter("ignore", DeprecationWarning)
        guess = chardet.detect(sample, should_rename_legacy=True)["encoding"]
    try:
        encoding = codecs.lookup(guess or "").name
    except LookupError:
        raise InputError(
            f"{name} is in no encoding that podtune knows. Save it as UTF-8, or give --encoding."
        ) from None
    words = re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample[:_BLOCK].decode(encoding, "replace"))
    shown = ", ".join(list(dict.fromkeys(words))[:3])
    tally.add(Event.GUESSED_ENCODING, Place(name), f"{encoding}, which gives {shown}")
    return encoding
