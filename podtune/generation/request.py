"""Build requests from prompts, decoding options and the model's generation config."""

import math
import secrets
from dataclasses import dataclass, field, fields, replace
from typing import Any, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.atomic import digest
from podtune.console import counted, warn
from podtune.data.records import PAIR_CHARACTERS
from podtune.errors import InputError
from podtune.generation.grammar import Grammars
from podtune.generation.prompts import Encoded, PromptEncoder
from podtune.generation.rules import Decoding, Limits, Rules
from podtune.generation.stored_defaults import GenerationConfig
from podtune.generation.text import Detokenizer
from podtune.job import Job
from podtune.settings import DEFAULT_NEW_TOKENS, DecodingSettings, GenerateSettings
from podtune.settings.kinds import COUNT, SEED, Kind

_MAX_BEAMS, _MAX_SAMPLES = 256, 1024
_BIASES = Kind(Mapping, "a mapping from token ids to numbers", "")


def _declared(name: str) -> Any:
    """Return a field with the default and the checks of the flag of this name."""
    [flag] = (each for each in fields(GenerateSettings) if each.name == name)
    return field(default=flag.default, metadata=flag.metadata)


@dataclass(frozen=True)
class Options(DecodingSettings):
    """The settings that may change from one call to the next, once a model is loaded."""

    seed: Optional[int] = field(default=None, metadata={"kind": SEED})  # None: a fresh one.
    batch_size: int = _declared("batch_size")
    chat: bool = _declared("chat")
    system: Optional[str] = _declared("system")
    num_return_sequences: int = _declared("num_return_sequences")
    json_schema: Optional[object] = _declared("json_schema")
    regex: Optional[str] = _declared("regex")
    choices: Tuple[str, ...] = _declared("choices")
    # Only the server's clients can ask for these two.
    logit_bias: Optional[Mapping[int, float]] = field(default=None, metadata={"kind": _BIASES})
    top_logprobs: int = field(default=0, metadata={"kind": COUNT})

    @classmethod
    def of(cls, settings: DecodingSettings) -> "Options":
        """Take those options that a command has as flags."""
        return cls(
            **{name: value for name, value in vars(settings).items() if name in OPTION_NAMES}
        )

    @property
    def is_chat(self) -> bool:
        return self.chat or self.system is not None


#: The options that are also flags.
OPTION_NAMES = [option.name for option in fields(Options) if "help" in option.metadata] + ["seed"]


class Request(NamedTuple):
    """A prompt that has been checked and tokenised, with all that decides its new tokens."""

    prompt: Any  # A text, or the messages of a chat.
    token_ids: List[int]
    rules: Rules
    seed: Tuple[int, ...]
    #: Start from what the cache keeps of earlier such requests. That may change the rounding.
    reuses_cache: bool = False
    #: Also score the decoder's first tokens, `rules.initial.ids`, from this index on.
    scores_from: Optional[int] = None


class RequestBuilder:
    """Builds the requests for one model. It needs no weights, so it can refuse a prompt early.

    Every process of a job makes the same calls, and it checks that they all agree.
    """

    def __init__(self, job: Job, options: Options) -> None:
        """Read the generation config, and warn of what podtune ignores in it, given `options`."""
        source, config = job.source, job.config
        self._source, self._config, self._cluster = source, config, job.cluster
        self._start_id = config.decoder_start_id if config.encoder else None
        self.tokenizer, self._grammars = source.tokenizer, Grammars(source.tokenizer)
        self.prompt_format = source.formats.prompt  # The one that the model was tuned with.
        self._encoder = PromptEncoder(source, config)
        stored = GenerationConfig(source)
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
        cuts: bool = False,
    ) -> List[Request]:
        """Return the requests for each text, list of messages or list of ids, one for each sample.

        It raises if any cannot be used. A prompt's random draws follow from the seed and its
        number, counted from `first_number`. `places` has each one's file and line, for messages.
        If it `cuts`, a prompt that is too long is shortened, with a warning that names its place.
        """
        decoding = self.decoding(options)
        encode = self._encode_to_fit if cuts else self._encode
        encoded = self._cluster.on_all(lambda: encode(prompts, options, places))
        if self._cluster.count > 1:
            flags = {f"--{name}": getattr(options, name) for name in OPTION_NAMES}
            self._cluster.require_same(
                {**flags, "the prompts": digest([each.ids for each in encoded])}
            )
        if not first_number:
            _warn_of_ignored_flags(options, decoding)
        samples = range(_checked_samples(options, decoding))
        kinds = sorted({each.is_chat for each in encoded})
        settled = self._cluster.on_all(lambda: {k: self._settle(options, k) for k in kinds})
        seed = options.seed
        if seed is None:
            seed = self._cluster.on_first(lambda: secrets.randbits(32))
        requests = []
        for number, (prompt, (_, ids, is_chat)) in enumerate(zip(prompts, encoded), first_number):
            assert ids is not None
            start = ids if self._start_id is None else [self._start_id]
            rules = Rules(start, *settled[is_chat], is_reply=is_chat)
            seeds = [(seed, number, sample) if sample else (seed, number) for sample in samples]
            requests += [
                Request(prompt, ids, rules, own, is_chat or len(seeds) > 1) for own in seeds
            ]
        return requests

    def build_scoring(self, prompt: Any, texts: Sequence[Any], options: Options) -> List[Request]:
        """Return a request that scores each text as the prompt's continuation."""
        one_token = Options(max_new_tokens=1, chat=options.chat, system=options.system)
        # A request ends with a new token. It is never written, so it needs no room.
        limits = self._limits._replace(capacity=self.capacity + 1)
        rules = Decoding(max_new_tokens=1), limits, Detokenizer(self.tokenizer, ())

        def requests() -> Iterator[Request]:
            [encoded] = self._encode([prompt], one_token, ())
            assert encoded.ids is not None
            start = encoded.ids if self._start_id is None else [self._start_id]
            for number, text in enumerate(texts, 1):
                label = f"Continuation {number:,}"
                ids = start + self._encoder.continuation(encoded, text, label, self.capacity)
                if len(ids) == len(start):
                    raise InputError(f"{label} has no tokens, so there is nothing to score.")
                if len(ids) > self.capacity:
                    raise InputError(f"{label} is too long: {self._room()}")
                given = ids if self._start_id is None else encoded.ids
                yield Request(prompt, given, Rules(ids, *rules), (0,), True, len(start))

        found = self._cluster.on_all(lambda: list(requests()))
        if self._cluster.count > 1:
            texts = [(each.token_ids, each.rules.initial.ids.tolist()) for each in found]
            self._cluster.require_same({"the texts to score": digest(texts)})
        return found

    def leaves_room(self, messages: Sequence[Any], options: Options) -> bool:
        """Return whether a chat leaves room for a whole answer, or at least half the context."""
        ids = self._encode_one(messages, "The chat", options).ids
        return ids is not None and len(ids) <= self._room_for_prompt(options)

    def _room_for_prompt(self, options: Options) -> int:
        wanted = self.decoding(options).max_new_tokens or DEFAULT_NEW_TOKENS
        return self.capacity - (0 if self._config.encoder else min(wanted, self.capacity // 2))

    def _settle(self, options: Options, is_chat: bool) -> Tuple[Decoding, Limits, Detokenizer]:
        """Return the rest of a request's rules. An answer in a chat ends where its turn does."""
        decoding, limits = self.decoding(options), self._limits
        if is_chat:
            template = self._encoder.template
            decoding = replace(decoding, stop=(*decoding.stop, *template.stops))
            limits = limits._replace(eos_ids=self._source.eos_token_ids)
        starts_text = is_chat or self._start_id is not None
        constraints = options.json_schema, options.regex, options.choices
        decoding = replace(
            decoding,
            grammar=self._grammars.compile(*constraints, limits.eos_ids, starts_text),
            logit_bias=self._checked_biases(options.logit_bias or {}),
            top_logprobs=options.top_logprobs,
        )
        return decoding, limits, Detokenizer(self.tokenizer, decoding.stop)

    def _checked_biases(self, biases: Mapping[int, float]) -> Tuple[Tuple[int, float], ...]:
        for token, bias in biases.items():
            if token not in range(self._config.vocab_size) or not math.isfinite(bias):
                raise InputError(
                    f"logit_bias takes ids from 0 to {self._config.vocab_size - 1} and finite "
                    f"numbers, unlike {token!r}: {bias!r}."
                )
        return tuple(biases.items())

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

    def _encode_to_fit(
        self, prompts: Sequence[Any], options: Options, places: Sequence[str]
    ) -> List[Encoded]:
        decoding, room = self.decoding(options), self._room_for_prompt(options)
        encoded, too_long = [], []
        for prompt, place in zip(prompts, places):
            label = f"{place}: the prompt"
            # A record's size is limited, so it can be tokenised whole.
            text, ids, is_chat = self._encoder.encode(prompt, label, PAIR_CHARACTERS, False, None)
            assert ids is not None
            if len(ids) > room:
                ids = self._encoder.cut(ids, room)
                too_long.append(place)
            if fault := self._why_too_long(len(ids), decoding):
                raise InputError(f"{label} has {counted(len(ids), 'token')}, but {fault}")
            encoded.append(Encoded(text, ids, is_chat))
        if too_long:
            warn(
                f"To be answered within --max_context {self.capacity}, "
                f"{counted(len(too_long), 'prompt')} (first: {too_long[0]}) lost all but the "
                f"{'first' if self._config.encoder else 'last'} {counted(room, 'token')}."
                + " A lower --max_new_tokens may leave more."
                * (room < self.capacity)
            )
        return encoded

    def _encode_one(self, prompt: Any, label: str, options: Options) -> Encoded:
        return self._encoder.encode(prompt, label, self.capacity, options.is_chat, options.system)

    def _why_too_long(self, length: int, decoding: Decoding) -> Optional[str]:
        model = self._source.name
        if self._config.encoder:
            if length > self.capacity:
                return self._room("reads at most {:,}")
            length = 1  # The decoder starts from a token of its own.
        if length >= self.capacity:
            return self._room()
        if decoding.max_new_tokens is None and length >= (decoding.max_length or math.inf):
            return (
                f"the generation config of {model} has a max_length of {decoding.max_length:,}, "
                "which leaves no room for new ones. Pass --max_new_tokens."
            )
        return None

    def _room(self, limit: str = "holds {:,}, new ones included") -> str:
        most, advice = self._config.max_positions, "Shorten it"
        if self.capacity < most:
            advice += f", or raise --max_context, which can be up to {most:,}"
        return f"{self._source.name} {limit.format(self.capacity)}. {advice}."


def _checked_samples(options: Options, decoding: Decoding) -> int:
    count = options.num_return_sequences
    if count > _MAX_SAMPLES:
        raise InputError(f"--num_return_sequences must be at most {_MAX_SAMPLES:,}, not {count:,}.")
    if count > 1 and decoding.num_beams > 1 and not decoding.temperature:
        raise InputError(
            "--num_return_sequences gives samples, not the runners-up of a beam search. "
            "Set --temperature too."
        )
    return count


def _warn_of_ignored_flags(options: Options, decoding: Decoding) -> None:
    if options.temperature == 0 and options.num_return_sequences > 1 == decoding.num_beams:
        warn("Without sampling, the texts of --num_return_sequences are equal. Set --temperature.")
    if options.temperature == 0 and (options.top_k > 1 or options.top_p < 1):
        warn("--top_k and --top_p have no effect without sampling. Set --temperature too.")
    ranks_beams = options.early_stopping or options.length_penalty not in (None, 1)
    if ranks_beams and decoding.num_beams == 1:
        warn("--length_penalty and --early_stopping have no effect on one beam. Set --num_beams.")
