"""Correct the start and end ids that a config has kept from another model's tokenizer."""

from typing import Any, Dict, List, Tuple

from podtune.console import warn

_Config = Dict[str, Any]
_KINDS = {"bos_token_id": "start", "eos_token_id": "end"}


def without_stale_ids(
    model: str, tokenizer: Any, hf_config: _Config, generation_config: _Config
) -> Tuple[_Config, _Config]:
    """Return the two configs, with the tokenizer's own token for each id that is ordinary text.

    An end id that only the generation config has is its author's choice, and stays.
    """
    configs = (dict(hf_config), dict(generation_config))
    if tokenizer.eos_token_id is None:  # Then the config is all that there is to go by.
        return configs
    for key, kind in _KINDS.items():
        own = getattr(tokenizer, key)
        stale = [token for token in as_ids(hf_config.get(key)) if _is_text(token, tokenizer)]
        for token in stale if kind == "end" or own is None else ():  # Others were never used.
            warn(
                f"The config of {model} gives {token} as the {kind} token, but that is the "
                f"ordinary text {tokenizer.decode([token])!r}, so it is passed over."
            )
        for config in configs:
            for name in (key, f"forced_{key}"):
                listed = as_ids(config.get(name))
                if any(token in stale for token in listed):
                    kept = [token for token in listed if token not in stale]
                    config[name] = as_value(
                        kept or [tokenizer.eos_token_id if own is None else own]
                    )
    return configs


def _is_text(token: int, tokenizer: Any) -> bool:
    is_special = token in [*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder]
    if is_special or not isinstance(token, int) or token not in range(len(tokenizer)):
        return False
    return "\N{REPLACEMENT CHARACTER}" not in tokenizer.decode([token])


def as_ids(value: Any) -> List[int]:
    """Return a config's value, which is one id, a list of them or null, as a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_value(ids: List[int]) -> Any:
    return ids[0] if len(ids) == 1 else ids
