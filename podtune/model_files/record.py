"""Read and write `podtune.json`: a tuned model's data formats, and an adapter's base."""

import json
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional

from podtune.data.columns import Formats
from podtune.errors import InputError
from podtune.model_files.repository import Repository

FILE = "podtune.json"
FORMAT_VERSION = 1


class Record(NamedTuple):
    formats: Formats = Formats()
    base_fingerprint: Optional[str] = None  # These two describe an adapter's base model.
    base_config: Optional[Dict[str, Any]] = None


_KINDS = {
    "prompt_format": str,
    "completion_format": str,
    "skip_rows": list,
    "base_fingerprint": str,
    "base_config": dict,
}


def write_record(folder: Path, record: Record) -> None:
    """Write the file, unless there is nothing to record."""
    values = (*record.formats, record.base_fingerprint, record.base_config)
    content = {key: value for key, value in zip(_KINDS, values) if value not in (None, ())}
    if content:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
        (folder / FILE).write_text(text + "\n")


def read_record(repository: Repository) -> Record:
    content = repository.read_json(FILE)
    if content is None:
        return Record()
    version = content.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"The {FILE} of {repository.name} has format version {version}, but this podtune "
            f"reads version {FORMAT_VERSION}. Upgrade podtune, or remove that file."
        )
    values = [content.get(key) for key in _KINDS]
    for (key, kind), value in zip(_KINDS.items(), values):
        items = value if isinstance(value, list) else []
        if not isinstance(value, (kind, type(None))) or not all(isinstance(i, str) for i in items):
            raise InputError(
                f"The {FILE} of {repository.name} has a {key} of the wrong kind. "
                "Mend that, or remove the file."
            )
    prompt, completion, skip_rows, *base = values
    return Record(Formats(prompt, completion, tuple(skip_rows or ())), *base)
