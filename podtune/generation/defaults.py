"""A model's generation config, and the decoding that results once flags have overridden it."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional, Tuple, Union

from podtune.errors import InputError
from podtune.settings import DecodingSettings

if TYPE_CHECKING:
    from podtune.model_files.source import ModelSource

MOST_BEAMS = 256

#: Keys that give a flag its default, each with the flag that takes the same values.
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
#: Keys that change Transformers' output and not ours, each with the value that changes nothing.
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
_SAMPLING_FLAGS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # with Transformers' defaults
_UNFOLLOWED_FILTERS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": 1, "typical_p": 1}


@dataclass(frozen=True)
class Decoding:
    """Every choice that decides a prompt's new tokens, under Transformers' names."""

    max_new_tokens: Optional[int] = None
    min_new_tokens: Optional[int] = None
    #: These count the decoder's prompt too, and yield to the two above.
    max_length: Optional[int] = None
    min_length: int = 0
    stop: Tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: Union[bool, str] = False  # A generation config may also say "never".
    renormalize_logits: bool = False
    forced_first: Tuple[int, ...] = ()
    forced_last: Tuple[int, ...] = ()
    #: Runs of tokens that are never completed.
    forbidden: Tuple[Tuple[int, ...], ...] = ()

    def overridden(self, settings: DecodingSettings) -> "Decoding":
        given = {flag.name: getattr(settings, flag.name) for flag in fields(DecodingSettings)}
        decoding = replace(self, **{name: v for name, v in given.items() if v is not None})
        if decoding.num_beams > MOST_BEAMS:
            raise InputError(f"--num_beams must be at most {MOST_BEAMS}, not {decoding.num_beams}.")
        if settings.min_new_tokens and decoding.max_new_tokens:  # A flag outranks the model.
            most = max(decoding.max_new_tokens, settings.min_new_tokens)
            return replace(decoding, max_new_tokens=most)
        return decoding


class GenerationConfig:
    """What a model's authors chose for Transformers' `generate`."""

    def __init__(self, source: "ModelSource") -> None:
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

    def warnings(self, settings: DecodingSettings, decoder_start_id: Optional[int]) -> List[str]:
        """What the model asks for that will not happen."""
        stored = self._stored
        neutral: Mapping[str, Any] = _UNFOLLOWED
        if settings.temperature:
            neutral = {**neutral, **_UNFOLLOWED_FILTERS}
        if decoder_start_id is not None:
            neutral = {**neutral, "decoder_start_token_id": decoder_start_id}
        unfollowed = [key for key, value in neutral.items() if stored.get(key, value) != value]
        warnings = []
        if unfollowed:
            warnings.append(
                f"{self._title} sets {', '.join(unfollowed)}, which podtune does not follow. "
                "Transformers may give other text."
            )
        if stored.get("do_sample") and not settings.temperature:
            flags = [f"--{key} {stored.get(key, value)}" for key, value in _SAMPLING_FLAGS.items()]
            warnings.append(
                f"{self._title} asks for sampling, but only flags turn that on. "
                f"To sample as it says, pass {' '.join(flags)}."
            )
        return warnings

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
