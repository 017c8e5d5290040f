"""Settings from a preset or a YAML file, and from the flags that override it."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Dict, List, Optional, Set, Tuple, Type, TypeVar, Union

import yaml

from podtune.errors import InputError
from podtune.pasted_yaml import pasting_error

from . import declared, derived
from .declared import EXCLUSIVE, LORA_OPTIONS, EvaluateSettings, GenerateSettings, Settings
from .kinds import SOURCE, convert
from .suggestions import suggest

PathLike = Union[str, "os.PathLike[str]"]
S = TypeVar("S", bound=Settings)
# A file may serve several commands, so it may hold the settings of any.
SETTINGS = {
    setting.name: setting
    for member in vars(declared).values()
    if isinstance(member, type) and issubclass(member, Settings)
    for setting in fields(member)
}
_OF_ONE_MODEL = ("shape", "revision", "base_model")
_SINGLE = {name for name, setting in SETTINGS.items() if not setting.metadata["kind"].many}


def resolve(settings_class: Type[S], config: Optional[PathLike] = None, **keywords: Any) -> S:
    """Return the settings of a preset or YAML file, overridden by keywords."""
    known = [setting.name for setting in fields(settings_class)]
    for name in keywords:
        if name not in known:
            command = settings_class.__name__.replace("Settings", "").lower()
            raise InputError(f"There is no setting {name}. {suggest(name, known, command)}")
    for name, value in keywords.items():
        if value is not None and SETTINGS[name].metadata["kind"] is SOURCE:
            keywords[name] = convert(SETTINGS[name], value)  # Once, since it copies any records.
    saved, inherited = ({}, set()) if config is None else _read_config(os.fspath(config))
    changed = _changed(saved, keywords)
    outdated = derived.outdated(inherited, changed)
    if settings_class is EvaluateSettings and "data" in saved and "data" in changed:
        outdated.add("max_examples")  # A run's sample was of its training data, not of a test.
    saved = {name: value for name, value in saved.items() if name not in outdated}
    if "model" in saved and keywords.get("model") not in (None, saved["model"]):
        saved = {name: value for name, value in saved.items() if name not in _OF_ONE_MODEL}
    for pair in EXCLUSIVE:
        if any(keywords.get(name) is not None for name in pair):
            saved = {name: value for name, value in saved.items() if name not in pair}
    if keywords.get("lora_rank") in (0, "0"):
        saved = {name: value for name, value in saved.items() if name not in LORA_OPTIONS}
    if keywords.get("job", saved.get("job")) == "generate":
        saved.setdefault("batch_size", GenerateSettings.batch_size)
    if settings_class is declared.FinetuneSettings and not _has_lora({**saved, **keywords}):
        saved.pop("quantize", None)  # It is there for the commands that run the result.
    kept = {name: saved[name] for name in known if name in saved and name not in keywords}
    settings = settings_class(**kept, **keywords)
    derived.mark(settings, inherited.intersection(kept))
    return settings


def _has_lora(values: Dict[str, Any]) -> bool:
    return values.get("lora_rank") not in (None, 0, "0")


def _changed(saved: Dict[str, Any], keywords: Dict[str, Any]) -> Set[str]:
    """Return the names of the keywords that do more than repeat the file."""
    return {
        name
        for name, value in keywords.items()
        if saved.get(name) != (None if value is None else convert(SETTINGS[name], value))
    }


def _read_config(config: str) -> Tuple[Dict[str, Any], Set[str]]:
    """Return the values of a preset or YAML file, and the names of those that a run derived."""
    package = Path(__file__).resolve().parents[1]
    presets = package / "presets" if (package / "presets").is_dir() else package.parent / "config"
    named = {path.stem: path for path in sorted(presets.glob("*.yaml"))}
    path = Path(os.path.expanduser(config))
    if config in named and not path.is_file():
        path = named[config]
    try:
        entries, content = _read_yaml(path)
    except OSError as error:
        raise InputError(
            f"Cannot read --config {config}: {error.strerror}. "
            f"Give a YAML file or a preset: {', '.join(named)}."
        ) from None
    values: Dict[str, Any] = {}
    for line, name, text in entries:
        try:
            if name not in SETTINGS:
                raise InputError(f"there is no setting {name}. {suggest(name, SETTINGS)}")
            if name in values:
                raise InputError(f"{name} is set a second time. Keep one.")
            values[name] = None if text is None else convert(SETTINGS[name], text)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    for name in ("data", "eval_data", "shape"):
        if values.get(name) and path.resolve().parent == presets:
            values[name] = os.path.normpath(presets / values[name])
    values = {name: value for name, value in values.items() if value is not None}
    return values, derived.read_comment(content, values)


def _read_yaml(path: Path) -> Tuple[List[Tuple[int, str, Any]], str]:
    """Return each entry's line, key and text, and the whole file as text.

    YAML's own types would misread 5e-5, 0123 and no.
    """
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _invalid(path, error) from None
    if not isinstance(root, yaml.MappingNode):
        advice = f"{path} holds no settings. Write lines such as `batch_size: 4`."
        raise (root and _pasted(path, root.start_mark)) or InputError(advice)
    entries = []
    for key, value in root.value:
        line = key.start_mark.line + 1
        is_list = isinstance(value, yaml.SequenceNode) and _as_name(str(key.value)) not in _SINGLE
        items = value.value if is_list else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise InputError(
                f"{path}, line {line}: a setting takes one value, not a list or a section. "
                "If this is text, put it in quotes."
            )
        text = [item.value for item in items] if is_list else value.value
        entries.append((line, _as_name(key.value), None if value.tag.endswith(":null") else text))
    return entries, root.start_mark.buffer or ""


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
    return _pasted(path, mark) or InputError(
        f"{path}, line {mark.line + 1}: this is not valid YAML ({error.problem}). Write lines such "
        "as `batch_size: 4`, with single quotes around text that holds a brace, colon or backslash."
    )


def _pasted(path: Path, mark: yaml.error.Mark) -> Optional[InputError]:
    return pasting_error(path, (mark.buffer or "").splitlines(), mark)
