"""Read and write tokenizers. Transformers is slow to import, so it is imported late."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Optional

from tokenizers import processors

from podtune.data.token_rules import added_tokens
from podtune.errors import InputError, missing_extra
from podtune.model_files.chat_templates import read_templates, write_templates
from podtune.model_files.repository import Repository
from podtune.model_files.utf8_paths import utf8_path

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_SENTENCEPIECE = (
    ("source.spm", "target.spm", "vocab.json"),
    ("spiece.model",),
    ("tokenizer.model",),
)
_VOCABULARIES = (("tokenizer.json",), ("merges.txt", "vocab.json"), *_SENTENCEPIECE)
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def has_tokenizer(repository: Repository) -> bool:
    return any(all(map(repository.has, files)) for files in _VOCABULARIES)


def read_tokenizer(
    repository: Repository, hf_config: Optional[Dict[str, Any]] = None
) -> "PreTrainedTokenizerBase":
    """`hf_config` is for an adapter, which has no config.json of its own."""
    files = next((files for files in _VOCABULARIES if all(map(repository.has, files))), ())
    paths = [path for path in map(repository.find, files) if path]
    if not paths:
        raise repository.lacks(
            "tokenizer",
            "Name the one that the model was trained with: for GPT-J and GPT-Neo, "
            "--tokenizer EleutherAI/gpt-neo-125m.",
        )
    for file in _SETTINGS_FILES:
        repository.find(file)
    hf_config = hf_config or repository.read_json("config.json") or {}
    settings = repository.read_json("tokenizer_config.json") or {}
    templates = read_templates(repository)
    if files in _SENTENCEPIECE and not _has_sentencepiece(with_protobuf=len(files) == 1):
        raise missing_extra(f"The tokenizer of {repository.name}", "sentencepiece")

    from transformers import AutoTokenizer

    try:
        with utf8_path(paths[0].parent) as folder:
            tokenizer = AutoTokenizer.from_pretrained(
                folder,
                config=_minimal_config(hf_config, settings),
                local_files_only=True,
                trust_remote_code=False,
            )
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split())
        raise InputError(
            f"The tokenizer of {repository.name} cannot be loaded ({reason}). "
            "Pass --tokenizer with a folder or Hub name that has a working one."
        ) from error
    tokenizer.chat_template = (
        templates  # Transformers 4 reads only those in the tokenizer's config.
    )
    return tokenizer


def remove_start_token(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Make a decoder's tokenizer add nothing to a text. Return whether it had added a start."""
    had_one = bool(added_tokens(tokenizer)[0])
    if had_one and tokenizer.is_fast:
        tokenizer.backend_tokenizer.post_processor = processors.Sequence([])
    return had_one


def _has_sentencepiece(with_protobuf: bool) -> bool:
    """Transformers needs protobuf to convert a lone model file, though not to run Marian's."""
    names = ("sentencepiece", "google", "google.protobuf") if with_protobuf else ("sentencepiece",)
    return all(map(find_spec, names))


def _minimal_config(hf_config: Dict[str, Any], settings: Dict[str, Any]) -> "PretrainedConfig":
    """Keep only what picks the tokenizer's class: finetuneanon's full config does not parse."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    model_type = str(hf_config.get("model_type"))
    fields = {"tokenizer_class": hf_config.get("tokenizer_class")}
    if model_type not in CONFIG_MAPPING:
        return PretrainedConfig.from_dict(fields)
    if settings.get("tokenizer_class") and "auto_map" not in settings:
        # The type's name then suffices. Llama's own class would import SymPy and much else.
        return PretrainedConfig.from_dict({**fields, "model_type": model_type})
    return CONFIG_MAPPING[model_type].from_dict(fields)


def write_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    """Save a tokenizer in a form that Transformers 4 and 5 both read."""
    try:
        with utf8_path(folder) as alias:
            tokenizer.save_pretrained(alias)
    except Exception as error:  # On a full disk, the tokenizers library raises plain Exception.
        raise OSError(str(error)) from error
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # By default that class also feeds token types, which GPT models add to their embeddings.
        settings["model_input_names"] = tokenizer.model_input_names
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    # Transformers 5 leaves these out, and some classes of version 4 then take their own defaults.
    start, end = added_tokens(tokenizer)
    if start in ([], [tokenizer.bos_token_id]) and end in ([], [tokenizer.eos_token_id]):
        settings.update(add_bos_token=bool(start), add_eos_token=bool(end))
    if tokenizer.chat_template:
        settings["chat_template"] = write_templates(tokenizer.chat_template, folder)
    for key in ("auto_map", "is_local", "local_files_only"):
        settings.pop(key, None)
    path.write_text(json.dumps(settings, indent=2) + "\n")
