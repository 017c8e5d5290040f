"""Open what `--model` names: a config, a tokenizer and, on request, weights."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, FrozenSet, List, NamedTuple, Optional, Tuple

from modelling import ModelConfig, checkpoint_shapes
from modelling.families import family_of
from modelling.families.finetuneanon import is_finetuneanon, official_config
from modelling.quantization import Rounding
from podtune.console import printable, stderr, warn
from podtune.data.chat import ChatTemplate
from podtune.data.columns import Formats
from podtune.data.pieces import TokenSpec
from podtune.data.token_rules import TOKEN_RULE
from podtune.errors import InputError
from podtune.model_files import adapter_options, tiny
from podtune.model_files.adapter import Adapter, own_lora
from podtune.model_files.chat_templates import open_templates
from podtune.model_files.new_rows import NewRows
from podtune.model_files.record import Record, read_record
from podtune.model_files.repository import Repository, open_repository
from podtune.model_files.rounded import open_rounded
from podtune.model_files.special_ids import as_ids, as_value, without_stale_ids
from podtune.model_files.t5_head import with_stored_tie
from podtune.model_files.tensor_files import (
    DEEPSPEED_FILE,
    PIECES_INDEX,
    deepspeed_error,
    has_weights,
    open_tensor_files,
)
from podtune.model_files.tokenizer import has_tokenizer, read_tokenizer, remove_start_token
from podtune.model_files.weights import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

#: Models from before generation_config.json keep these in config.json.
_GENERATION_KEYS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "do_sample", "num_beams"),
    *("early_stopping", "length_penalty", "no_repeat_ngram_size", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "typical_p", "num_beam_groups", "diversity_penalty"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id", "pad_token_id"),
)
_OLD_DEFAULT_MAX_LENGTH = 20  # Old releases of Transformers wrote their default into every config.


class Location(NamedTuple):
    """Where a model's files are, and those of any adapter on top."""

    name: str  # Of the model, which for an adapter is its base.
    repository: Optional[Repository]  # A built-in model has none.
    adapter: Optional[Adapter] = None

    def read_config(self) -> Dict[str, Any]:
        return read_config(self.repository) if self.repository else dict(tiny.CONFIGS[self.name])

    def read_rounding(self) -> Optional[Rounding]:
        """Return how the model's files are quantised, if they are."""
        return read_record(self.repository).rounding if self.repository else None

    def read_generation_config(self) -> Dict[str, Any]:
        own = self.repository.read_json("generation_config.json") if self.repository else None
        if own is not None:
            return own
        given = self.read_config()
        options = {key: given[key] for key in _GENERATION_KEYS if given.get(key) is not None}
        if options.get("max_length") == _OLD_DEFAULT_MAX_LENGTH:
            del options["max_length"]
        return options


def locate(
    model: str, revision: Optional[str] = None, base_model: Optional[str] = None
) -> Location:
    """Find a model or an adapter. For an adapter in a folder, `revision` applies to its base."""
    is_local_adapter = Path(os.path.expanduser(model), adapter_options.FILE).is_file()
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
    """Read a model's config, and translate finetuneanon's to the official GPT-J form."""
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
    if Path(name).name == DEEPSPEED_FILE:
        raise deepspeed_error(name)
    repository = open_repository(flag, name, revision)
    if repository.has(DEEPSPEED_FILE) and not has_weights(repository):
        raise deepspeed_error(name)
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


@dataclass(frozen=True)
class ModelSource:
    name: str
    hf_config: Dict[str, Any]
    generation_config: Dict[str, Any]
    tokenizer: "PreTrainedTokenizerBase"
    location: Location
    formats: Formats
    token_rule: int = TOKEN_RULE  # By which data becomes tokens.
    base_rounding: Optional[Rounding] = None  # As in `Record`.
    #: The config that the base's files fit, if an adapter or new tokens have changed the tables.
    stored_config: Optional[Dict[str, Any]] = None
    new_rows: NewRows = field(default_factory=NewRows)

    @property
    def eos_token_ids(self) -> List[int]:
        """Every token that ends a text, the tokenizer's own first."""
        declared = self.generation_config.get("eos_token_id", self.hf_config.get("eos_token_id"))
        ids = [self.tokenizer.eos_token_id, *as_ids(declared)]
        return [token for token in dict.fromkeys(ids) if token in self.vocabulary]

    @property
    def eos_token_id(self) -> int:
        """The token that training puts at the end of an example."""
        # One that has no row is refused with the first example that needs it.
        ids = self.eos_token_ids or as_ids(self.tokenizer.eos_token_id)
        if not ids:
            raise InputError(
                f"{self.name} has no end-of-text token. Set eos_token_id in its config.json."
            )
        return ids[0]

    @property
    def bos_token_id(self) -> int:
        """The token that a text with no prompt starts from."""
        # Rule 1 took even an id that is ordinary text.
        config = self.location.read_config() if self.token_rule == 1 else self.hf_config
        for token in (self.tokenizer.bos_token_id, config.get("bos_token_id")):
            if token is not None and token in self.vocabulary:
                return token
        return self.eos_token_id

    @cached_property
    def vocabulary(self) -> FrozenSet[int]:
        """The ids that the tokenizer can decode, less any added ones that the embedding lacks."""
        ids, rows = frozenset(self.tokenizer.get_vocab().values()), self.hf_config.get("vocab_size")
        if not isinstance(rows, int):
            return ids
        return ids - {token for token in self.tokenizer.added_tokens_decoder if token >= rows}

    @cached_property
    def stored_rounding(self) -> Optional[Rounding]:
        """How the files of the model, or of an adapter's base, are quantised."""
        return self.location.read_rounding()

    @property
    def implied_rounding(self) -> Optional[Rounding]:
        """That of the files, unless an adapter must be merged into the values of their codes."""
        stored = self.stored_rounding
        if not (stored and self.location.adapter):
            return stored
        beside = self._with_adapter_beside(ModelConfig.from_hf(self.hf_config).rounded(stored))
        return stored if beside else None

    @property
    def reference(self) -> Tuple[str, Optional[str]]:
        """A name and revision that find the model again. For an adapter, those of its base."""
        name, repository, _ = self.location
        return repository.reference() if repository else (name, None)

    def token_spec(self, config: ModelConfig) -> TokenSpec:
        start = None if config.encoder is None else config.decoder_start_id
        ids = (self.bos_token_id, self.eos_token_id, start)
        return TokenSpec(self.name, self.tokenizer, config.vocab_size, *ids, self.token_rule)

    def under_rule(self, token_rule: int) -> "ModelSource":
        """Return the source for a run that began under this rule. Its tokenizer may change."""
        if token_rule == 1 and not _has_encoder(self.hf_config):
            remove_start_token(self.tokenizer)
        return replace(self, token_rule=token_rule)

    def take_chat_template(self, name: Optional[str]) -> None:
        """Give the tokenizer the template that `--chat_template` names, if it names one."""
        if name is not None:
            self.tokenizer.chat_template = open_templates(name)

    def begin_chats(self) -> ChatTemplate:
        """Return the chat template. From now on, an export has it and stops at its end of turn."""
        template = ChatTemplate(self.tokenizer, self.name)
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = template.text
            note = "so chats get a plain default. --chat_template gives another."
            stderr.print(printable(f"{self.name} has no chat template, {note}"))
        self.generation_config["eos_token_id"] = as_value([*self.eos_token_ids, *template.end_ids])
        return template

    def weights(self, config: ModelConfig) -> Weights:
        """Download the weights if need be, check them, and add any adapter.

        That is merged, except in blocks for which the config has layers.
        """
        adapter = self.location.adapter
        if adapter is None:
            return self.with_new_rows(self.base_weights(config), config)
        merger, weights = adapter.merger(config), self.base_weights(config)
        adapter.require_own_base(weights.fingerprint)
        if config.lora:
            return weights.changed(merger.merge_tables).beside(merger.factor)
        return self.with_new_rows(self.as_tuned_on(weights).changed(merger.merge), config)

    def with_new_rows(self, weights: Weights, config: ModelConfig) -> Weights:
        new = self.new_rows
        return weights.changed(partial(new.initialise, config)) if new.fresh else weights

    def as_tuned_on(self, base: Weights) -> Weights:
        """Return the base's weights with the values that they had beside the adapter."""
        return (
            base if self.base_rounding == self.stored_rounding else base.on_grid(self.base_rounding)
        )

    def rounded_as_before(self, config: ModelConfig) -> ModelConfig:
        """Return the config with the rule of an adapter's base, or with the codes of the files."""
        tuned_on = self.base_rounding if self.location.adapter else None
        for earlier in (tuned_on, self.stored_rounding):
            if earlier and earlier.bits == config.weight_bits:
                return replace(config.rounded(earlier), reads_codes=earlier == self.stored_rounding)
        return config

    def quantized(self, config: ModelConfig) -> ModelConfig:
        """Return the config with which to run the model, if the one given has quantised weights.

        An adapter that was trained on those very weights stays beside them.
        """
        kept = self.rounded_as_before(config)
        if beside := self._with_adapter_beside(kept):
            assert beside.lora  # The tables are not rounded, so its part in them is merged.
            return replace(
                beside, lora=replace(beside.lora, targets=beside.lora.linears, tokens=())
            )
        if kept.reads_codes and not self.location.adapter:
            return kept
        self.warn_of_rounding(config.weight_bits)
        return config

    def _with_adapter_beside(self, config: ModelConfig) -> Optional[ModelConfig]:
        """Add the adapter's layers, if there is one and it was trained on weights rounded so."""
        adapter, tuned_on = self.location.adapter, self.base_rounding or self.stored_rounding
        if adapter and tuned_on and config.rounding == tuned_on:
            return own_lora(adapter, config, dropout=0.0)
        return None

    def warn_of_rounding(self, bits: int) -> None:
        if bits and self.base_rounding:
            own = f"int{self.base_rounding.bits}"
            warn(
                f"{self.name} was tuned beside {own} weights. Rounding their sum "
                f"to int{bits} gives another model than the run validated. For that one, leave "
                f"--quantize out, or run the adapter with --quantize {own}."
            )
        elif bits and self.stored_rounding:
            warn(
                f"{self.location.name} holds int{self.stored_rounding.bits} weights, and rounding "
                "them again loses more. Start from the model that it was converted from."
            )

    def base_weights(self, config: ModelConfig) -> Weights:
        """Download the weights if need be and check them, ignoring any adapter."""
        self.require_embedded_vocabulary(config)
        name, repository, _ = self.location
        stored = ModelConfig.from_hf(self.stored_config) if self.stored_config else config
        if repository is None:
            weights = Weights(name, [tiny.initial_tensors(checkpoint_shapes(stored))], stored)
        elif self.stored_rounding:
            weights = open_rounded(repository, stored, self.stored_rounding)
        else:
            weights = Weights(name, open_tensor_files(repository), stored)
        return weights.reshaped(config) if self.stored_config else weights

    def require_embedded_vocabulary(self, config: ModelConfig) -> None:
        """Raise if the tokenizer is another model's. Only tokens added to it may lack a row."""
        if max(self.vocabulary) >= config.vocab_size:
            needed = max(self.tokenizer.get_vocab().values()) + 1
            raise InputError(
                f"The tokenizer has {needed} tokens, but {self.location.name} embeds only "
                f"{config.vocab_size}. Pass the --tokenizer that the model was trained with."
            )


def open_model(
    model: str,
    revision: Optional[str] = None,
    tokenizer: Optional[str] = None,
    base_model: Optional[str] = None,
) -> ModelSource:
    """Read the config and tokenizer of a model or an adapter, but no weights."""
    location = locate(model, revision, base_model)
    _, repository, adapter = location
    stored = with_stored_tie(location.read_config(), repository)
    hf_config = adapter.over(stored) if adapter else stored
    own = adapter.repository if adapter else repository
    record = read_record(own) if own else Record()
    opened = _open_tokenizer(tokenizer) if tokenizer else own_tokenizer(location, hf_config)
    if record.token_rule == 1 and not _has_encoder(hf_config) and remove_start_token(opened):
        stderr.print(printable(f"{model} was tuned without a start token, so it gets none."))
    configs = without_stale_ids(model, opened, hf_config, location.read_generation_config())
    source = ModelSource(
        model, *configs, opened, location, record.formats, base_rounding=record.base_rounding
    )
    return source if hf_config == stored else replace(source, stored_config=stored)


def _has_encoder(hf_config: Dict[str, Any]) -> bool:
    try:
        return family_of(hf_config).has_encoder
    except ValueError:  # It is refused later, with the reason.
        return False


def own_tokenizer(location: Location, hf_config: Dict[str, Any]) -> "PreTrainedTokenizerBase":
    name, repository, adapter = location
    if adapter and has_tokenizer(adapter.repository):
        return read_tokenizer(adapter.repository, hf_config)
    return read_tokenizer(repository) if repository else tiny.tokenizer(name)


def _open_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    if tiny.is_built_in(name):
        return tiny.tokenizer(name)
    return read_tokenizer(open_repository("--tokenizer", name))
