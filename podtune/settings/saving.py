"""A run's settings as YAML that `--config` reads back."""

import glob
import math
import os
from dataclasses import asdict

import yaml

from podtune.sources import HUB_SPLIT, each_of

from .declared import FinetuneSettings


def as_yaml(settings: FinetuneSettings) -> str:
    """Paths become absolute. `resume` and `overwrite` are left out, so the file harms no run."""
    values = {name: value for name, value in asdict(settings).items() if value not in (None, ())}
    del values["overwrite"], values["resume"], values["dry_run"]
    for name in values.keys() & {"output", "scratch_dir", "word_vectors"}:
        values[name] = os.path.abspath(values[name])
    for name in values.keys() & {"data", "eval_data"}:
        paths = list(map(_absolute_pattern, each_of(values[name])))
        values[name] = paths if len(paths) > 1 else paths[0]
    for name in values.keys() & {"model", "tokenizer", "base_model"}:
        if os.path.isdir(values[name]):
            values[name] = os.path.abspath(values[name])
    if os.path.exists(values.get("chat_template", "")):  # Or else it is a name on the Hub.
        values["chat_template"] = os.path.abspath(values["chat_template"])
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=math.inf)


def _absolute_pattern(path: str) -> str:
    """Make a glob absolute, escaping any brackets in the working directory's name."""
    if HUB_SPLIT.fullmatch(path) and not os.path.lexists(path):
        return path
    if os.path.exists(path) or glob.escape(path) == path:
        return os.path.abspath(path)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))
