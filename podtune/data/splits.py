"""Tell a data set's splits by the names of its files, much as the Hugging Face Hub does."""

import glob
import os
import re
import shlex
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

from podtune.console import counted
from podtune.errors import InputError

# The splits that each use takes, the preferred one first.
TRAINING = ("train",)
VALIDATING = ("validation", "test")
TESTING = ("test", "validation")

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing",
}
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


def split_named(name: str) -> Optional[str]:
    """Return the one split that a name such as `mnli_dev` or `trainData` mentions."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    found = [
        split
        for split, words in _WORDS.items()
        if re.search(rf"(?<![^\W\d_])({words})(set|data)?(?![^\W\d_])", name)
    ]
    return found[0] if len(found) == 1 else None


def choose_split(
    folder: str, paths: Sequence[str], texts: Sequence[str], wanted: Sequence[str]
) -> Tuple[Sequence[str], str]:
    """Return the files of the `wanted` split and a line that says so, or all if there are none.

    `texts` are the paths of plain text, whose names may well mention a train or a test by chance.
    """
    named = {path: split_of(Path(path).relative_to(folder)) for path in paths}
    splits: Dict[str, List[str]] = {}
    for path, split in named.items():
        splits.setdefault(split, []).append(path)
    unnamed = splits.pop("", [])
    is_by_chance = sum(not named[path] for path in texts) > len(paths) - len(unnamed)
    if "train" not in splits or len(splits) < 2 or is_by_chance:
        return paths, ""
    chosen = next((split for split in wanted if split in splits), None)
    if chosen is None:
        raise InputError(
            f"{folder} has the splits {', '.join(splits)}, but none for {' or '.join(wanted)}. "
            "Name the files to read."
        )
    others = [split for split in splits if split != chosen]
    if unnamed:
        others.append(f"{counted(len(unnamed), 'file')} of no split, such as {unnamed[0]}")
    everything = shlex.quote(os.path.join(glob.escape(folder), "**", ""))
    return splits[chosen], (
        f"Reading only the {chosen} split of {folder} ({counted(len(splits[chosen]), 'file')}), "
        f"not {' or '.join(others)}. To read them all, give {everything}."
    )


def split_of(path: Path) -> str:
    """Return the split that a path names, outermost first. A shard's may have any name."""
    for name in path.parts:
        if split := split_named(name):
            return split
    shard = _SHARD.match(path.name)
    if not shard:
        return ""
    return path.parent.name if shard[1] == "data" else shard[1]
