"""Reading a user's data file."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

from podtune.errors import InputError

_SHAPE = 'Write one object a line: {"text": "..."} or {"prompt": "...", "completion": "..."}.'
_FIELDS = ("text", "prompt", "completion")
_CHAT_FIELDS = ("messages", "conversations")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = {".csv": "CSV", ".tsv": "TSV"}
_SIGNATURES = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


class Record(NamedTuple):
    """Text to learn, and the prompt that it answers if it is not plain `text`."""

    prompt: Optional[str]
    completion: str


def read_records(path: str) -> List[Record]:
    """The records of a JSON Lines file, each with `text`, or with `prompt` and `completion`."""
    lines = _read_lines(path)
    if not lines:
        raise InputError(f"{path} is empty. {_SHAPE}")
    if _suffix(path) not in _JSON_SUFFIXES and not _looks_like_json(lines[0][1]):
        raise _unsupported(path, _TABLE_SUFFIXES.get(_suffix(path), "plain text"))
    records = []
    for place, entry in _objects(path, lines):
        present = [name for name in _FIELDS if entry.get(name) is not None]
        if present == ["text"]:
            records.append(Record(None, _text(place, entry, "text")))
        elif present == ["prompt", "completion"]:
            records.append(Record(*(_text(place, entry, name) for name in present)))
        else:
            raise _wrong_fields(place, entry, 'either "text", or "prompt" and "completion"')
    return records


def read_prompts(path: str) -> List[str]:
    """The `prompt` or `text` of each record of JSON Lines, or each line of plain text."""
    lines = _read_lines(path)
    if not lines:
        raise InputError(f"{path} is empty. Write one prompt a line.")
    suffix = _suffix(path)
    if suffix in _TABLE_SUFFIXES:
        raise _unsupported(path, _TABLE_SUFFIXES[suffix])
    if suffix == ".txt" or not (suffix in _JSON_SUFFIXES or _looks_like_json(lines[0][1])):
        return [line for _, line in lines]
    prompts = []
    for place, entry in _objects(path, lines):
        name = "text" if entry.get("prompt") is None else "prompt"
        if entry.get(name) is None:
            raise _wrong_fields(place, entry, '"prompt" or "text"')
        prompts.append(_text(place, entry, name))
    return prompts


def _suffix(path: str) -> str:
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix == ".gz" else name.suffix


def _looks_like_json(line: str) -> bool:
    return "".join(line.split()).lstrip("[").startswith('{"') or line.strip() in ("{", "[")


def _unsupported(path: str, what: str) -> InputError:
    return InputError(f"{path} is {what}, which podtune cannot read. Use JSON Lines. {_SHAPE}")


def _read_bytes(path: str) -> bytes:
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Give one file.")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        advice = "Give one file, not a pattern." if "*" in path else "Check the path."
        raise InputError(f"Cannot read {path}: {error.strerror}. {advice}") from None
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}. Copy it again.") from None
    for signature, what in _SIGNATURES.items():
        if content.startswith(signature):
            raise _unsupported(path, what)
    return content


def _read_lines(path: str) -> List[Tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    content = _read_bytes(path)
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        number = len(_split_lines(before + "?"))
        raise InputError(
            f"{path}, line {number}: the text is not valid {error.encoding.upper()}. "
            "Save the file as UTF-8."
        ) from None
    # Files that were joined end to end keep their byte-order marks.
    lines = (line.lstrip("\ufeff") for line in _split_lines(text))
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def _split_lines(text: str) -> List[str]:
    # Unlike str.splitlines, this leaves U+2028 and its kin inside their strings.
    return [line.rstrip("\n") for line in io.StringIO(text, newline=None)]


def _objects(path: str, lines: List[Tuple[int, str]]) -> Iterator[Tuple[str, Dict[str, Any]]]:
    """Each line's object, and the words that say where it is."""
    first = lines[0][1].strip()
    if first.startswith("["):
        raise _unsupported(path, "a JSON array")
    if first == "{":
        raise _unsupported(path, "indented JSON")
    decoder = json.JSONDecoder(object_pairs_hook=_tidy_keys, strict=False)
    for number, line in lines:
        place = f"{path}, line {number}"
        try:
            entry = decoder.decode(line)
        except json.JSONDecodeError as error:
            near = line[max(error.pos - 15, 0) : error.pos + 15]
            raise InputError(
                f"{place}: not valid JSON near `{near}` ({error.msg}: column {error.colno}). "
                + _SHAPE
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {error}. {_SHAPE}") from None
        if not isinstance(entry, dict):
            raise InputError(f"{place}: {_excerpt(entry)} is not a JSON object. {_SHAPE}")
        yield place, entry


def _tidy_keys(pairs: List[Tuple[str, Any]]) -> Dict[str, Any]:
    entry: Dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in entry and name in _FIELDS:
            raise ValueError(f'"{name}" appears twice')
        entry[name] = value
    return entry


def _wrong_fields(place: str, entry: Dict[str, Any], wanted: str) -> InputError:
    for name in _CHAT_FIELDS:
        if name in entry:
            return InputError(
                f'{place}: chat records ("{name}") are not supported. Write them as {wanted}.'
            )
    found = [f'"{name}"{" (null)" if value is None else ""}' for name, value in entry.items()]
    return InputError(
        f"{place}: a record needs {wanted}, but this has {', '.join(found[:12]) or 'no fields'}."
    )


def _text(place: str, entry: Dict[str, Any], name: str) -> str:
    value = entry[name]
    if not isinstance(value, str):
        chat = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
        raise InputError(
            f'{place}: "{name}" must be a string in quotes, not {_excerpt(value)}.'
            + (" Chat messages are not supported." if chat else "")
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f'{place}: "{name}" holds {value[error.start]!a}, which is half of a character. '
            "Remove it or restore the other half."
        ) from None
    return value


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}..."
