"""Read and write tokenizers. Transformers is slow to import, so it is imported late."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Optional

from podtune.errors import InputError
from podtune.model_files.repository import Repository

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_VOCABULARIES = (
    ("tokenizer.json",),
    ("merges.txt", "vocab.json"),
    ("source.spm", "target.spm", "vocab.json"),  # These two kinds need sentencepiece.
    ("spiece.model",),
)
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

    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            paths[0].parent,
            config=_minimal_config(hf_config),
            local_files_only=True,
            trust_remote_code=False,
        )
    except Exception as error:  # The tokenizers library raises plain Exception.
        if isinstance(error, ImportError) and "sentencepiece" in str(error).lower():
            raise InputError(
                f"The tokenizer of {repository.name} needs a package: pip install sentencepiece"
            ) from error
        reason = " ".join(str(error).split())
        raise InputError(
            f"The tokenizer of {repository.name} cannot be loaded ({reason}). "
            "Pass --tokenizer with a folder or Hub name that has a working one."
        ) from error


def _minimal_config(hf_config: Dict[str, Any]) -> "PretrainedConfig":
    """Keep only what picks the tokenizer's class: finetuneanon's full config does not parse."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    model_type = str(hf_config.get("model_type"))
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PretrainedConfig  # noqa: SIM401
    return config_class.from_dict({"tokenizer_class": hf_config.get("tokenizer_class")})


def write_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    """Save a tokenizer in a form that Transformers 4 and 5 both read."""
    try:
        tokenizer.save_pretrained(folder)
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
    for key in ("auto_map", "is_local", "local_files_only"):
        settings.pop(key, None)
    path.write_text(json.dumps(settings, indent=2) + "\n")
