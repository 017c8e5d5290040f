"""Read and write `podtune.json`: a model's data formats and token rule, and an adapter's base."""

import json
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional

from modelling.quantization import GROUP, ROUNDING_RULE
from podtune.data.columns import Formats
from podtune.data.token_rules import TOKEN_RULE
from podtune.errors import InputError
from podtune.model_files.repository import Repository

FILE = "podtune.json"
FORMAT_VERSION = 1
# Under token rule 1, a run with no formats wrote no record, and left only one of these.
_SIGNS_OF_A_RUN = (".podtune-export", "checkpoint.json")


class Record(NamedTuple):
    formats: Formats = Formats()
    base_fingerprint: Optional[str] = None  # These two describe an adapter's base model.
    base_config: Optional[Dict[str, Any]] = None
    #: That of the podtune which wrote the folder. Under 1, the tokenizer's start token was unused.
    token_rule: int = TOKEN_RULE
    #: The bits to which the base was rounded while the adapter, perhaps merged since, was trained.
    base_bits: Optional[int] = None


_KINDS = {
    "prompt_format": str,
    "completion_format": str,
    "skip_rows": list,
    "base_fingerprint": str,
    "base_config": dict,
    "token_rule": int,
    "base_rounding": dict,
}


def write_record(folder: Path, record: Record) -> None:
    values = (
        *record.formats,
        *record[1:-1],
        _rounding(record.base_bits) if record.base_bits else None,
    )
    content = {key: value for key, value in zip(_KINDS, values) if value not in (None, ())}
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    (folder / FILE).write_text(text + "\n")


def read_record(repository: Repository) -> Record:
    content = repository.read_json(FILE)
    if content is None:
        return Record(token_rule=1 if any(map(repository.has, _SIGNS_OF_A_RUN)) else TOKEN_RULE)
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
    prompt, completion, skip_rows, fingerprint, config, rule, rounding = values
    if rounding not in (None, _rounding(4), _rounding(8)):
        raise InputError(
            f"The {FILE} of {repository.name} has a base_rounding that this podtune does not "
            "know. Upgrade podtune."
        )
    formats = Formats(prompt, completion, tuple(skip_rows or ()))
    return Record(formats, fingerprint, config, rule or 1, rounding and rounding["bits"])


def _rounding(bits: int) -> Dict[str, int]:
    return {"bits": bits, "group": GROUP, "rule": ROUNDING_RULE}
