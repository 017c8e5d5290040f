"""Read and write `podtune.json`: a model's formats, token rule and rounding, and any base."""

import json
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional

from modelling.quantization import GROUP, ROUNDING_RULE, Rounding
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
    #: How the base was rounded while the adapter, perhaps merged since, was trained.
    base_rounding: Optional[Rounding] = None
    rounding: Optional[Rounding] = None  # Of the folder's own weights, if it holds them as codes.


_KINDS = {
    "prompt_format": str,
    "completion_format": str,
    "skip_rows": list,
    "base_fingerprint": str,
    "base_config": dict,
    "token_rule": int,
    "base_rounding": dict,
    "rounding": dict,
}
_ROUNDINGS = (Rounding(8, 1), *(Rounding(4, rule + 1) for rule in range(ROUNDING_RULE)))


def write_record(folder: Path, record: Record) -> None:
    values = (*record.formats, *record[1:-2], *(each and _spelt(each) for each in record[-2:]))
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
    prompt, completion, skip_rows, fingerprint, config, rule, *spellings = values
    roundings = [next((r for r in _ROUNDINGS if _spelt(r) == each), None) for each in spellings]
    if roundings.count(None) != spellings.count(None):
        raise InputError(
            f"The {FILE} of {repository.name} has a rounding that this podtune does not "
            "know. Upgrade podtune."
        )
    formats = Formats(prompt, completion, tuple(skip_rows or ()))
    return Record(formats, fingerprint, config, rule or 1, *roundings)


def _spelt(rounding: Rounding) -> Dict[str, int]:
    return {"bits": rounding.bits, "group": GROUP, "rule": rounding.rule}
