"""Tell prompts that a program gives as they are from those that it gives as records or files."""

import os
from typing import Any, Iterable, List, Mapping, Optional

from podtune.data.records import Prompt, read_prompts
from podtune.errors import InputError
from podtune.settings.kinds import convert
from podtune.settings.resolving import SETTINGS
from podtune.sources import is_columns, is_table


def gather_prompts(
    given: Any, prompt_format: Optional[str], recorded: Optional[str]
) -> List[Prompt]:
    """A string is always a prompt, so a file has to come as a `Path`."""
    if prompt_format is not None:
        convert(SETTINGS["prompt_format"], prompt_format)
    if is_table(given) or is_columns(given):
        return read_prompts(convert(SETTINGS["prompts"], given), prompt_format, recorded)
    is_one = isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable)
    items = [given] if is_one else list(given)
    are_paths = [isinstance(item, os.PathLike) for item in items]
    if any(are_paths) and not all(are_paths):
        raise InputError("Some prompts are paths and some are not. Give one kind.")
    if any(are_paths) or any(map(_is_record, items[:1])):
        return read_prompts(convert(SETTINGS["prompts"], items), prompt_format, recorded)
    if prompt_format is not None and items:
        raise InputError("prompt_format builds prompts from records. Texts go in as they are.")
    return [Prompt(item) for item in items]


def _is_record(item: Any) -> bool:
    """A lone message is not one, but a chat that lacks its list."""
    return isinstance(item, Mapping) and item.keys() != {"role", "content"}
