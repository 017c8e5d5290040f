"""Settings from a preset or a YAML file, and from the flags that override it."""

import difflib
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional, Tuple, Type, TypeVar, Union

import yaml

from podtune.errors import InputError

from . import declared
from .declared import EXCLUSIVE, LORA_OPTIONS, GenerateSettings, Settings
from .kinds import convert

PathLike = Union[str, "os.PathLike[str]"]
S = TypeVar("S", bound=Settings)
# A file may serve several commands, so it may hold the settings of any.
_IN_FILES = {
    setting.name: setting
    for member in vars(declared).values()
    if isinstance(member, type) and issubclass(member, Settings)
    for setting in fields(member)
}
_OF_ONE_MODEL = ("shape", "revision", "base_model")
_LISTS = {name for name, setting in _IN_FILES.items() if setting.metadata["kind"].many}


def resolve(settings_class: Type[S], config: Optional[PathLike] = None, **keywords: Any) -> S:
    """Return the settings of a preset or YAML file, overridden by keywords."""
    known = [setting.name for setting in fields(settings_class)]
    for name in keywords:
        if name not in known:
            raise InputError(f"There is no setting {name}. {suggest(name, known)}")
    saved = {} if config is None else _read_config(os.fspath(config))
    if "model" in saved and keywords.get("model") not in (None, saved["model"]):
        saved = {name: value for name, value in saved.items() if name not in _OF_ONE_MODEL}
    for pair in EXCLUSIVE:
        if any(keywords.get(name) is not None for name in pair):
            saved = {name: value for name, value in saved.items() if name not in pair}
    if keywords.get("lora_rank") in (0, "0"):
        saved = {name: value for name, value in saved.items() if name not in LORA_OPTIONS}
    if keywords.get("job", saved.get("job")) == "generate":
        saved.setdefault("batch_size", GenerateSettings.batch_size)
    return settings_class(**{**{name: saved[name] for name in known if name in saved}, **keywords})


def suggest(name: str, known: Iterable[str]) -> str:
    """Return "Did you mean ...?" for an unknown name, or else a list of the known ones."""
    known = list(known)
    word = name.lstrip("-").lower()
    initials = {"".join(part[0] for part in each.lstrip("-").split("_")): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), known, 1, cutoff=0.65)
    nearest += [each for each in known if len(word) > 2 and word in each]
    nearest += [initials[word]] if word in initials else []
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."


def _read_config(config: str) -> Dict[str, Any]:
    """Read and check a preset or YAML file."""
    package = Path(__file__).resolve().parents[1]
    presets = package / "presets" if (package / "presets").is_dir() else package.parent / "config"
    named = {path.stem: path for path in sorted(presets.glob("*.yaml"))}
    path = Path(os.path.expanduser(config))
    if config in named and not path.is_file():
        path = named[config]
    try:
        entries = _read_yaml(path)
    except OSError as error:
        raise InputError(
            f"Cannot read --config {config}: {error.strerror}. "
            f"Give a YAML file or a preset: {', '.join(named)}."
        ) from None
    values: Dict[str, Any] = {}
    for line, name, text in entries:
        try:
            if name not in _IN_FILES:
                raise InputError(f"there is no setting {name}. {suggest(name, _IN_FILES)}")
            if name in values:
                raise InputError(f"{name} is set a second time. Keep one.")
            values[name] = None if text is None else convert(_IN_FILES[name], text)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    for name in ("data", "eval_data", "shape"):
        if values.get(name) and path.resolve().parent == presets:
            values[name] = os.path.normpath(presets / values[name])
    return {name: value for name, value in values.items() if value is not None}


def _read_yaml(path: Path) -> List[Tuple[int, str, Any]]:
    """Return each entry's line, key and text. YAML's own types would misread 5e-5, 0123, no."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _invalid(path, error) from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. Write lines such as `batch_size: 4`.")
    entries = []
    for key, value in root.value:
        line = key.start_mark.line + 1
        is_list = isinstance(value, yaml.SequenceNode) and _as_name(str(key.value)) in _LISTS
        items = value.value if is_list else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise InputError(
                f"{path}, line {line}: a setting takes one value, not a list or a section. "
                "If this is text, put it in quotes."
            )
        text = [item.value for item in items] if is_list else value.value
        entries.append((line, _as_name(key.value), None if value.tag.endswith(":null") else text))
    return entries


def _as_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _invalid(path: Path, error: Exception) -> InputError:
    if isinstance(error, yaml.reader.ReaderError) and error.encoding != "unicode":
        return InputError(f"{path} is not valid {error.encoding.upper()}. Save it as UTF-8.")
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}")
    # A quote that is never closed shows only at the end of the file.
    is_quote = "quoted" in (error.context or "")
    mark = (is_quote and error.context_mark) or error.problem_mark
    return InputError(
        f"{path}, line {mark.line + 1}: this is not valid YAML ({error.problem}). Write lines such "
        "as `batch_size: 4`, with single quotes around text that holds a brace, colon or backslash."
    )
