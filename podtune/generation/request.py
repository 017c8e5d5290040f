"""Build requests from prompts, decoding options and the model's generation config."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.atomic import digest
from podtune.console import counted, warn
from podtune.errors import InputError
from podtune.generation.prompts import Encoded, PromptEncoder
from podtune.generation.rules import Decoding, Limits, Rules
from podtune.generation.text import Detokenizer
from podtune.job import Job
from podtune.model_files.source import ModelSource
from podtune.settings import DEFAULT_NEW_TOKENS, DecodingSettings, GenerateSettings

_MAX_BEAMS = 256

#: The generation config's keys that give defaults, each with the flag that validates it.
_FLAGS = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "max_length": "max_new_tokens",
    "min_length": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "num_beams": "num_beams",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
}
#: Keys that Transformers follows and we do not, each with the value that has no effect.
_UNFOLLOWED = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": [],
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
_SAMPLING_FLAGS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # Transformers' defaults.
_UNFOLLOWED_FILTERS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": 1, "typical_p": 1}


def _declared(name: str) -> Any:
    """Return a field with the default and the checks of the flag of this name."""
    [flag] = (each for each in fields(GenerateSettings) if each.name == name)
    return field(default=flag.default, metadata=flag.metadata)


@dataclass(frozen=True)
class Options(DecodingSettings):
    """The settings that may change from one call to the next, once a model is loaded."""

    seed: int = _declared("seed")
    batch_size: int = _declared("batch_size")
    chat: bool = _declared("chat")
    system: Optional[str] = _declared("system")

    @property
    def is_chat(self) -> bool:
        return self.chat or self.system is not None


OPTION_NAMES = [option.name for option in fields(Options)]


class Request(NamedTuple):
    """A prompt that has been checked and tokenised, with all that decides its new tokens."""

    prompt: Any  # A text, or the messages of a chat.
    token_ids: List[int]
    rules: Rules
    seed: Tuple[int, ...]
    #: Start from what the cache keeps of earlier such requests. That may change the rounding.
    reuses_cache: bool = False


class RequestBuilder:
    """Builds the requests for one model. It needs no weights, so it can refuse a prompt early.

    Every process of a job makes the same calls, and it checks that they all agree.
    """

    def __init__(self, job: Job, options: Options) -> None:
        """Read the generation config, and warn of what podtune ignores in it, given `options`."""
        source, config = job.source, job.config
        self._source, self._config, self._cluster = source, config, job.cluster
        self._start_id = config.decoder_start_id if config.encoder else None
        self._encoder = PromptEncoder(source, config)
        stored = _GenerationConfig(source)
        self._defaults = job.cluster.on_all(stored.defaults)
        job.cluster.require_same({"the generation config": digest(repr(self._defaults))})
        stored.warn_of_unfollowed(options, self._start_id)
        source.require_embedded_vocabulary(config)
        self.capacity = job.max_context  # The tokens that each slot of the cache must hold.
        undecodable = np.setdiff1d(np.arange(config.vocab_size), list(source.vocabulary))
        self._limits = Limits(self.capacity, source.eos_token_ids, undecodable)

    def decoding(self, options: DecodingSettings) -> Decoding:
        """Return the model's defaults, overridden by the options that are not None."""
        given = {flag.name: getattr(options, flag.name) for flag in fields(DecodingSettings)}
        decoding = replace(self._defaults, **{k: v for k, v in given.items() if v is not None})
        if decoding.num_beams > _MAX_BEAMS:
            raise InputError(f"--num_beams must be at most {_MAX_BEAMS}, not {decoding.num_beams}.")
        if options.min_new_tokens and decoding.max_new_tokens:  # A flag outranks the model.
            most = max(decoding.max_new_tokens, options.min_new_tokens)
            return replace(decoding, max_new_tokens=most)
        return decoding

    def build(
        self,
        prompts: Sequence[Any],
        options: Options,
        first_number: int = 0,
        places: Sequence[str] = (),
    ) -> List[Request]:
        """Return a request for each text or list of messages, or raise if any cannot be used.

        A prompt's random draws follow from the seed and its number, counted from `first_number`.
        `places` has the file and line of each, for error messages.
        """
        decoding = self.decoding(options)
        encoded = self._cluster.on_all(lambda: self._encode(prompts, options, places))
        if self._cluster.count > 1:
            flags = {f"--{name}": getattr(options, name) for name in OPTION_NAMES}
            self._cluster.require_same(
                {**flags, "the prompts": digest([each.ids for each in encoded])}
            )
        if not first_number:
            _warn_of_ignored_flags(options, decoding)
        settled = {
            is_chat: self._endings(decoding, is_chat) for is_chat in {e.is_chat for e in encoded}
        }
        requests = []
        for number, (prompt, (_, ids, is_chat)) in enumerate(zip(prompts, encoded), first_number):
            assert ids is not None
            start = ids if self._start_id is None else [self._start_id]
            rules = Rules(start, *settled[is_chat], is_reply=is_chat)
            requests.append(Request(prompt, ids, rules, (options.seed, number), is_chat))
        return requests

    def leaves_room(self, messages: Sequence[Any], options: Options) -> bool:
        """Return whether a chat leaves room for a whole answer, or at least half the context."""
        wanted = self.decoding(options).max_new_tokens or DEFAULT_NEW_TOKENS
        ids = self._encode_one(messages, "The chat", options).ids
        return ids is not None and len(ids) + min(wanted, self.capacity // 2) <= self.capacity

    def _endings(self, decoding: Decoding, is_chat: bool) -> Tuple[Decoding, Limits, Detokenizer]:
        """Return what ends a text. An answer in a chat also ends where its turn does."""
        limits = self._limits
        if is_chat:
            template = self._encoder.template
            decoding = replace(decoding, stop=(*decoding.stop, *template.stops))
            limits = limits._replace(eos_ids=self._source.eos_token_ids)
        return decoding, limits, Detokenizer(self._source.tokenizer, decoding.stop)

    def _encode(
        self, prompts: Sequence[Any], options: Options, places: Sequence[str]
    ) -> List[Encoded]:
        decoding, encoded = self.decoding(options), []
        for index, prompt in enumerate(prompts):
            label = f"Prompt {index + 1:,}" if len(prompts) > 1 else "The prompt"
            if places and places[index]:
                label = f"{places[index]}: the prompt"
            text, ids, _ = found = self._encode_one(prompt, label, options)
            if fault := self._why_too_long(len(ids) if ids else self.capacity + 1, decoding):
                size = (
                    counted(len(ids), "token")
                    if ids
                    else f"too many tokens ({len(text):,} characters)"
                )
                clue = f" It starts {text[:30]!r}." if len(prompts) > 1 else ""
                raise InputError(f"{label} has {size}, but {fault}{clue}")
            encoded.append(found)
        return encoded

    def _encode_one(self, prompt: Any, label: str, options: Options) -> Encoded:
        return self._encoder.encode(prompt, label, self.capacity, options.is_chat, options.system)

    def _why_too_long(self, length: int, decoding: Decoding) -> Optional[str]:
        model, most, advice = self._source.name, self._config.max_positions, "Shorten it."
        if self.capacity < most:
            advice = f"Shorten it, or raise --max_context, which can be up to {most:,}."
        if self._config.encoder:
            if length > self.capacity:
                return f"{model} reads at most {self.capacity:,}. {advice}"
            length = 1  # The decoder starts from a token of its own.
        if length >= self.capacity:
            return f"{model} holds {self.capacity:,}, new ones included. {advice}"
        if decoding.max_new_tokens is None and length >= (decoding.max_length or math.inf):
            return (
                f"the generation config of {model} has a max_length of {decoding.max_length:,}, "
                "which leaves no room for new ones. Pass --max_new_tokens."
            )
        return None


def _warn_of_ignored_flags(options: DecodingSettings, decoding: Decoding) -> None:
    if options.temperature == 0 and (options.top_k > 1 or options.top_p < 1):
        warn("--top_k and --top_p have no effect without sampling. Set --temperature too.")
    ranks_beams = options.early_stopping or options.length_penalty not in (None, 1)
    if ranks_beams and decoding.num_beams == 1:
        warn("--length_penalty and --early_stopping have no effect on one beam. Set --num_beams.")


class _GenerationConfig:
    """The defaults that a model's authors stored for Transformers' `generate`."""

    def __init__(self, source: ModelSource) -> None:
        self._stored = {key: v for key, v in source.generation_config.items() if v is not None}
        self._source, self._title = source, f"The generation config of {source.name}"

    def defaults(self) -> Decoding:
        values: Dict[str, Any] = {key: self._flag(key) for key in _FLAGS if key in self._stored}
        runs = self._stored.get("bad_words_ids", [])
        bad = [self._ids("bad_words_ids", r) for r in (runs if isinstance(runs, list) else [runs])]
        endings = [(token,) for token in self._source.eos_token_ids]  # These are never banned.
        bad = [run for run in bad if run and run not in endings]
        return Decoding(
            **values,
            renormalize_logits=self._stored.get("renormalize_logits") is True,
            forced_first=self._ids("forced_bos_token_id"),
            forced_last=self._ids("forced_eos_token_id"),
            forbidden=(*bad, *zip(self._ids("suppress_tokens"))),
        )

    def warn_of_unfollowed(self, options: DecodingSettings, start_id: Optional[int]) -> None:
        stored = self._stored
        neutral: Mapping[str, Any] = _UNFOLLOWED
        if options.temperature:
            neutral = {**neutral, **_UNFOLLOWED_FILTERS}
        if start_id is not None:
            neutral = {**neutral, "decoder_start_token_id": start_id}
        unfollowed = [key for key, value in neutral.items() if stored.get(key, value) != value]
        if unfollowed:
            warn(
                f"{self._title} sets {', '.join(unfollowed)}, which podtune does not follow. "
                "Transformers may give other text."
            )
        if stored.get("do_sample") and not options.temperature:
            flags = [f"--{key} {stored.get(key, value)}" for key, value in _SAMPLING_FLAGS.items()]
            warn(
                f"{self._title} asks for sampling, but only flags turn that on. "
                f"To sample as it says, pass {' '.join(flags)}."
            )

    def _flag(self, key: str) -> Any:
        value = self._stored[key]
        if (key, value) == ("early_stopping", "never"):
            return value
        try:
            return getattr(DecodingSettings(**{_FLAGS[key]: value}), _FLAGS[key])
        except InputError as error:
            raise self._error(key, str(error).partition(" ")[2]) from None

    def _ids(self, key: str, value: Any = None) -> Tuple[int, ...]:
        value = self._stored.get(key, []) if value is None else value
        ids = tuple(value) if isinstance(value, list) else (value,)
        for token in ids:
            if not isinstance(token, int) or token not in self._source.vocabulary:
                raise self._error(key, f"must hold ids of the model's tokenizer, not {token!r}.")
        return ids

    def _error(self, key: str, fault: str) -> InputError:
        return InputError(f"{self._title} cannot be used: {key} {fault}")
