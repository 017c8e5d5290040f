"""From the text of prompts to their tokens, refusing those that a model cannot take."""

import math
from typing import List, Sequence

from modelling import ModelConfig
from podtune.console import counted
from podtune.errors import InputError
from podtune.generation.defaults import Decoding
from podtune.model_files.source import ModelSource


def encode(
    texts: Sequence[str],
    source: ModelSource,
    config: ModelConfig,
    decoding: Decoding,
    places: Sequence[str] = (),
) -> List[List[int]]:
    """An encoder's source gets the tokenizer's special tokens. Other prompts stay as they are."""
    has_encoder, prompts = config.encoder is not None, []
    for number, text in enumerate(texts, 1):
        label = f"Prompt {number:,}" if len(texts) > 1 else "The prompt"
        if places and places[number - 1]:
            label = f"{places[number - 1]}: the prompt"
        if not isinstance(text, str):
            raise InputError(f"{label} must be text, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{label} is not valid text. Convert it to UTF-8.") from None
        ids = source.tokenizer.encode(text, add_special_tokens=has_encoder, verbose=False)
        ids = ids or [source.bos_token_id]
        if max(ids) >= config.vocab_size:
            token = source.tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"{label} holds {token}, which {source.name} cannot read. Remove it.")
        fault = _why_too_long(len(ids), source.name, config, decoding)
        if fault:
            clue = f" It starts {text[:30]!r}." if len(texts) > 1 else ""
            raise InputError(f"{label} has {counted(len(ids), 'token')}, but {fault}{clue}")
        prompts.append(ids)
    return prompts


def _why_too_long(length: int, model: str, config: ModelConfig, decoding: Decoding) -> str:
    if config.encoder is not None:
        if length > config.max_positions:
            return f"{model} reads at most {config.max_positions:,}. Shorten it."
        length = 1  # The decoder starts from a token of its own.
    if length >= config.max_positions:
        return f"{model} holds {config.max_positions:,}, new ones included. Shorten it."
    if decoding.max_new_tokens is None and length >= (decoding.max_length or math.inf):
        return (
            f"the generation config of {model} has a max_length of {decoding.max_length:,}, "
            "which leaves no room for new ones. Pass --max_new_tokens."
        )
    return ""
