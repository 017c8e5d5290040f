"""Where the files of what `--model` names lie: a model's, and perhaps an adapter's on top."""

from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional

from modelling.families.finetuneanon import is_finetuneanon, official_config
from podtune.errors import InputError
from podtune.files import adapter_options, magma, tiny
from podtune.files.adapter import Adapter
from podtune.files.layouts import PIECES_INDEX, has_weights
from podtune.files.repository import Repository, open_repository

#: Models from before generation_config.json keep these in config.json.
_GENERATION_KEYS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "do_sample", "num_beams"),
    *("early_stopping", "length_penalty", "no_repeat_ngram_size", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "typical_p", "num_beam_groups", "diversity_penalty"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id", "pad_token_id"),
)
_UNCHOSEN_MAX_LENGTH = 20  # Old releases of Transformers wrote their default into every config.


class Location(NamedTuple):
    name: str  # Of the model, which for an adapter is its base.
    repository: Optional[Repository]  # A built-in model has none.
    adapter: Optional[Adapter] = None

    def read_config(self) -> Dict[str, Any]:
        return read_config(self.repository) if self.repository else dict(tiny.CONFIGS[self.name])

    def read_generation_config(self) -> Dict[str, Any]:
        own = self.repository.read_json("generation_config.json") if self.repository else None
        if own is not None:
            return own
        given = self.read_config()
        options = {key: given[key] for key in _GENERATION_KEYS if given.get(key) is not None}
        if options.get("max_length") == _UNCHOSEN_MAX_LENGTH:
            del options["max_length"]
        return options


def locate(
    model: str, revision: Optional[str] = None, base_model: Optional[str] = None
) -> Location:
    """For an adapter in a folder, a `revision` is that of its base."""
    is_local_adapter = Path(model, adapter_options.FILE).expanduser().is_file()
    repository = _open("--model", model, None if is_local_adapter else revision)
    if repository is None or not repository.has(adapter_options.FILE):
        if base_model is not None:
            raise InputError(
                f"--base_model is for adapters, but {model} has no {adapter_options.FILE}."
            )
        return Location(model, repository)
    adapter = Adapter(repository, base_model)
    if not is_local_adapter or revision is None:
        is_recorded = adapter.base == adapter.options.base and not Path(adapter.base).is_dir()
        revision = adapter.options.revision if is_recorded else None
    return Location(adapter.base, _open_base(adapter, revision, base_model is not None), adapter)


def read_config(repository: Repository, file: str = "config.json") -> Dict[str, Any]:
    """A config of finetuneanon's comes back as that of the GPT-J which it describes."""
    hf_config = repository.read_json(file)
    if hf_config is None:
        advice = "Pass a model in the Hugging Face layout."
        if repository.has("model/config.json"):
            advice = f"Did you mean --model {Path(repository.name, 'model')}?"
        elif repository.has(PIECES_INDEX):
            advice = (
                f"If the folder above {PIECES_INDEX} has one, pass that folder. "
                "Otherwise, for GPT-J 6B, copy in the one of EleutherAI/gpt-j-6b."
            )
        raise repository.lacks(file, advice)
    if not is_finetuneanon(hf_config):
        return hf_config
    try:
        return official_config(hf_config)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The {file} of {repository.name} cannot be used: {error}") from None


def _open(flag: str, name: str, revision: Optional[str]) -> Optional[Repository]:
    if tiny.is_built_in(name):
        if revision is not None:
            raise InputError(f"--revision is for models on the Hub, but {name} is built in.")
        return None
    if Path(name).name == magma.FILE:
        raise magma.file_error(name)
    repository = open_repository(flag, name, revision)
    if repository.has(magma.FILE) and not has_weights(repository):
        raise magma.file_error(name)
    return repository


def _open_base(adapter: Adapter, revision: Optional[str], is_given: bool) -> Optional[Repository]:
    try:
        repository = _open("--base_model" if is_given else "its base", adapter.base, revision)
    except InputError as error:
        if is_given:
            raise
        raise InputError(
            f"{adapter.name} is an adapter, and {error} If it has moved, give --base_model."
        ) from error
    if repository and repository.has(adapter_options.FILE) and not repository.has("config.json"):
        raise InputError(
            f"The base of {adapter.name}, {adapter.base}, is an adapter too. Merge that with "
            "podtune convert, and give the result as --base_model."
        )
    return repository
