"""Name a run's data so that its settings will find the same examples later."""

import hashlib
import os
from typing import Any, Dict, Mapping

from podtune.data.files import hub_split
from podtune.sources import Records, each_of

_FLAGS = ("data", "eval_data")


def copies_of(flags: Mapping[str, Any]) -> Dict[str, bytes]:
    """Return, by name, the files in which a run's folder keeps any records from Python."""
    given = (flags[flag] for flag in _FLAGS)
    return {_file_name(each): each.content for each in given if isinstance(each, Records)}


def lasting_sources(flags: Mapping[str, Any]) -> Dict[str, Any]:
    """Return the flags with those files in place of records, and commits for the Hub's names."""

    def lasting(source: str) -> str:
        if isinstance(source, Records):  # Only a job's first process is sure to have an output.
            return os.path.join(flags["output"], _file_name(source)) if flags["output"] else source
        split = hub_split(source)
        return str(split.pinned()) if split else source

    found = {flag: list(map(lasting, each_of(flags[flag]))) for flag in _FLAGS if flags[flag]}
    return {flag: each if len(each) > 1 else each[0] for flag, each in found.items()}


def _file_name(records: Records) -> str:
    """By content, since the run that this one replaces keeps its own data until the end."""
    return f"{records.keyword}-{hashlib.sha256(records.content).hexdigest()[:8]}.jsonl"
