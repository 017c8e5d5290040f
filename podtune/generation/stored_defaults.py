"""Read a model's generation config."""

from typing import Any, Dict, Mapping, Optional, Tuple

from podtune.console import warn
from podtune.errors import InputError
from podtune.generation.rules import Decoding
from podtune.model_files.source import ModelSource
from podtune.settings import DecodingSettings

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


class GenerationConfig:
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
