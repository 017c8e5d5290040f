"""Read and write chat templates, in the places where Transformers 4 and 5 look for them."""

from pathlib import Path
from typing import Any, Dict, Optional, Union

from podtune.errors import InputError
from podtune.model_files.repository import Repository, open_repository

Templates = Union[str, Dict[str, str]]  # One, or several by name.

_FILE, _FOLDER = "chat_template.jinja", "additional_chat_templates"
_USUAL_NAMES = ("tool_use", "rag")


def read_templates(repository: Repository) -> Optional[Templates]:
    """Read the templates from their own files, or else from where older models have them."""
    default = repository.find(_FILE)
    # The Hub's files can only be asked for by name. In a folder, any others lie beside these.
    usual = [repository.find(f"{_FOLDER}/{name}.jinja") for name in _USUAL_NAMES]
    beside = default.with_name(_FOLDER).glob("*.jinja") if default else ()
    named = {path.stem: _read(path) for path in sorted({*filter(None, usual), *beside})}
    if default or named:
        return _simplest({**({"default": _read(default)} if default else {}), **named})
    for file in ("tokenizer_config.json", "chat_template.json"):
        if stored := (repository.read_json(file) or {}).get("chat_template"):
            return _parse(stored, f"The {file} of {repository.name}")
    return None


def open_templates(name: str) -> Templates:
    """Read what `--chat_template` names: a Jinja file, or a model."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        content = open_repository("--chat_template", str(path.parent)).read_json(path.name) or {}
        return _parse(content.get("chat_template"), name)
    if path.suffix.lower() == ".jinja" or path.is_file():
        return _parse(_read(path), name)
    repository = open_repository("--chat_template", name)
    templates = read_templates(repository)
    if templates is None:
        raise repository.lacks("chat template", "Name an instruction-tuned model, or a Jinja file.")
    return templates


def write_templates(templates: Templates, folder: Path) -> Any:
    """Write the files of Transformers 5, and return the value for version 4's tokenizer config."""
    named = templates if isinstance(templates, dict) else {"default": templates}
    for name, text in named.items():
        path = folder / (_FILE if name == "default" else f"{_FOLDER}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    listed = [{"name": name, "template": text} for name, text in named.items()]
    return listed if isinstance(templates, dict) else templates


def _parse(stored: Any, origin: str) -> Templates:
    if isinstance(stored, list) and all(isinstance(each, dict) for each in stored):
        stored = {each.get("name"): each.get("template") for each in stored}
    named = stored if isinstance(stored, dict) else {"default": stored}
    for name, text in named.items():
        is_file_name = isinstance(name, str) and name == Path(name).name
        if not (is_file_name and isinstance(text, str) and text.strip()):
            raise InputError(f"{origin} holds no usable chat template.")
    return _simplest(named)


def _simplest(named: Dict[str, str]) -> Templates:
    return named["default"] if list(named) == ["default"] else named


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"The chat template {path} cannot be read: {reason}.") from error
