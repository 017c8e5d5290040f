"""The settings of `generate` and `serve`."""

import math
from dataclasses import dataclass
from typing import Optional, Tuple, Union

from podtune.errors import InputError
from podtune.settings.kinds import (
    AMOUNT,
    BOOLEAN,
    CHOICES,
    COUNT,
    DRAFT_TOKENS,
    ENCODING,
    FORMAT,
    HOST,
    KEY,
    NAME,
    NUMBER,
    PORT,
    POSITIVE,
    SCHEMA,
    SIZE,
    SOURCE,
    STOPS,
    TEXT,
    UP_TO_ONE,
    one_of,
)

from . import flags
from .base import Settings
from .model import Caching, ModelSettings, Quantizing, Templated

DEFAULT_NEW_TOKENS = 128
KEY_VARIABLE = "PODTUNE_API_KEY"


@dataclass(frozen=True)
class DecodingSettings(Settings):
    """How each new token is chosen. None leaves a choice to the model's generation config."""

    max_new_tokens: Optional[int] = flags.decoding(
        None, SIZE, f"Stop after this many tokens. Default: the model's, or {DEFAULT_NEW_TOKENS}."
    )
    min_new_tokens: Optional[int] = flags.decoding(
        None, COUNT, "Forbid end-of-text before this many tokens. Default: the model's, or 0."
    )
    stop: Tuple[str, ...] = flags.decoding((), STOPS, "End just before this text. May be repeated.")
    temperature: float = flags.decoding(0.0, AMOUNT, "0 takes the likeliest token; more samples.")
    top_k: int = flags.decoding(0, COUNT, "Sample from this many likeliest tokens; 0 means all.")
    top_p: float = flags.decoding(1.0, UP_TO_ONE, "Sample from the likeliest that sum to this.")
    repetition_penalty: Optional[float] = flags.decoding(
        None, POSITIVE, "Above 1, discourages repeated tokens. Default: the model's, or 1."
    )
    presence_penalty: float = flags.decoding(
        0.0, NUMBER, "Lowers the logit of a token already written."
    )
    frequency_penalty: float = flags.decoding(0.0, NUMBER, "Lowers it again for each time.")
    no_repeat_ngram_size: Optional[int] = flags.decoding(
        None, COUNT, "Never repeat this many tokens in a row. Default: the model's, or 0 for off."
    )
    num_beams: Optional[int] = flags.decoding(
        None, SIZE, "Search with this many beams. Default: the model's, or 1."
    )
    length_penalty: Optional[float] = flags.decoding(
        None,
        NUMBER,
        "Higher favours longer beams. Default: the model's, or 1.",
    )
    early_stopping: Optional[bool] = flags.decoding(
        None, BOOLEAN, "End a search once --num_beams beams have ended. Default: the model's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            raise InputError(
                f"--min_new_tokens {self.min_new_tokens} is more than --max_new_tokens "
                f"{self.max_new_tokens}. Lower the one or raise the other."
            )


@dataclass(frozen=True)
class Constraining(Settings):
    """The form that a new text must have."""

    json_schema: Optional[object] = flags.form(
        None, SCHEMA, "Write only JSON that this schema allows."
    )
    regex: Optional[str] = flags.form(None, TEXT, "Write only text that matches this as a whole.")
    choices: Tuple[str, ...] = flags.form(
        (), CHOICES, "Write one of these. To keep commas and spaces, repeat the flag."
    )


@dataclass(frozen=True)
class Drafting(Settings):
    """Who guesses the next tokens, so that the model can check several in one step."""

    draft: Optional[str] = flags.draft(None, one_of("ngram"), "Guess that the text repeats itself.")
    draft_model: Optional[str] = flags.draft(
        None, NAME, "Let a small model with the same tokens guess."
    )
    draft_tokens: Optional[int] = flags.draft(
        None, DRAFT_TOKENS, "The most tokens in a guess. Default: 7, or 3 from a model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_tokens and not (self.draft or self.draft_model):
            raise InputError("--draft_tokens does nothing without --draft or --draft_model.")


@dataclass(frozen=True)
class GenerateSettings(
    ModelSettings, DecodingSettings, Constraining, Drafting, Caching, Quantizing, Templated
):
    """The settings of `podtune generate`."""

    prompt: Optional[str] = flags.prompts(None, TEXT, "One prompt. Default: standard input.")
    prompts: Union[str, Tuple[str, ...], None] = flags.prompts(
        None, SOURCE, "Any data, and may be repeated. Plain text has one a line."
    )
    encoding: Optional[str] = flags.prompts(
        None, ENCODING, "For files that are not Unicode, as in cp1252. Default: guessed."
    )
    prompt_format: Optional[str] = flags.prompts(
        None, FORMAT, "Builds each prompt from the columns of --prompts. Default: the model's."
    )
    chat: bool = flags.chat(
        False, BOOLEAN, "Send each prompt as a user's turn. Typed ones form a chat."
    )
    system: Optional[str] = flags.chat(
        None, TEXT, "The system message of chats that have none. Implies --chat."
    )
    num_return_sequences: int = flags.decoding(1, SIZE, "Samples for each prompt.")
    batch_size: int = flags.prompts(8, SIZE, "Prompts decoded together.")
    json: bool = flags.prompts(False, BOOLEAN, "Print one line of JSON for each prompt.")


@dataclass(frozen=True)
class ServeSettings(ModelSettings, Drafting, Caching, Quantizing, Templated):
    """The settings of `podtune serve`."""

    host: str = flags.server("127.0.0.1", HOST, "Where to listen. 0.0.0.0 is open to the network.")
    port: int = flags.server(8000, PORT, "The port to listen on; 0 takes a free one.")
    api_key: Optional[str] = flags.server(
        None, KEY, f"The key that clients must send. Default: ${KEY_VARIABLE}, or none."
    )
    batch_size: int = flags.server(8, SIZE, "Sequences decoded together.")
    max_queue: int = flags.server(256, COUNT, "Sequences that may wait. Further requests get 429.")
