"""Find the tokens that a run adds to a model: those of `--add_tokens`, and a larger tokenizer's."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any, Collection, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from tokenizers import AddedToken

from modelling import ModelConfig
from podtune.data.chat import ChatTemplate
from podtune.errors import InputError
from podtune.model_files.new_rows import NewRows, with_vocab_size
from podtune.model_files.source import ModelSource, own_tokenizer
from podtune.model_files.tokenizer import has_tokenizer
from podtune.model_files.weights import list_some

#: Models are published with no row for these, which no example needs.
_IDLE_ROLES = ("pad_token", "mask_token", "image_token")
_MOST_NAMED = 8
_MARKER = re.compile(r"<\|[^<>|\s]+\|>|<(?:start|end)_of_turn>|\[/?INST\]")
_TURNS = [{"role": role, "content": ""} for role in ("user", "assistant", "user")]


def with_new_tokens(
    source: ModelSource,
    config: ModelConfig,
    texts: Sequence[str],
    *,
    seed: int,
    other_tokenizer: bool,
    from_scratch: bool,
) -> Tuple[ModelSource, ModelConfig]:
    """Add `texts` to the source's tokenizer, and give each token that needs one a row.

    `other_tokenizer` says that it is not the one that came with the model.
    """
    tokenizer, rows = source.tokenizer, config.vocab_size
    earlier = _extended_by(source) if other_tokenizer else None
    fresh = _ids(tokenizer) - _ids(earlier) if earlier else set()
    if not from_scratch and max(source.vocabulary - fresh) >= rows:
        source.require_embedded_vocabulary(config)
    idle = {tokenizer.convert_tokens_to_ids(text) for text in _idle_tokens(tokenizer)}
    fresh |= {token for token in _ids(tokenizer) - idle if token >= rows}

    found = {text: _existing_id(tokenizer, text) for text in texts}
    known = {token for token in found.values() if token is not None}
    missing = [text for text, token in found.items() if token is None]
    spellings = [_encode(earlier or tokenizer, text) for text in missing]
    added = dict(zip(_add(source, missing), spellings))
    fresh |= {*added, *(token for token in known if token >= rows)}
    if not fresh and not known:
        return source, config

    size = max(rows, max(_ids(tokenizer)) + 1) if fresh else rows
    fresh |= set(range(rows, size))
    adapter = source.location.adapter
    if adapter and not has_tokenizer(adapter.repository):  # So it may know these tokens already.
        learnt = set(filter(adapter.tables.has_row, fresh))
        fresh, known = fresh - learnt, known | learnt
    pieces = {t: _pieces(earlier or tokenizer, added.get(t), tokenizer, t, fresh) for t in fresh}
    new = NewRows(pieces, tuple(sorted(known - fresh)), seed)
    return grown(replace(source, new_rows=new), config, size)


def grown(source: ModelSource, config: ModelConfig, rows: int) -> Tuple[ModelSource, ModelConfig]:
    """Return the source and the config, with at least so many rows in each table."""
    if rows <= config.vocab_size:
        return source, config
    stored, hf_config = source.stored_config or source.hf_config, source.hf_config
    source = replace(source, hf_config=with_vocab_size(hf_config, rows), stored_config=stored)
    return source, replace(config, vocab_size=rows)


def list_tokens(tokenizer: Any, ids: Iterable[int]) -> str:
    return list_some([repr(_decode(tokenizer, token)) for token in ids])


def as_flags(texts: Sequence[str]) -> str:
    """Return the flags that name these tokens, or if they are many, that train every row."""
    if len(texts) > _MOST_NAMED:
        return "them all to --add_tokens, or add embed_tokens,lm_head to --lora_targets."
    # One alone would be split at its commas.
    twice = len(texts) == 1 and "," in texts[0]
    return " ".join(f"--add_tokens {shlex.quote(text)}" for text in list(texts) * (1 + twice))


def missing_markers(source: ModelSource) -> List[str]:
    """Return the chat template's usual markers of a turn that are not tokens."""
    known = source.tokenizer.get_vocab()
    return [text for text in dict.fromkeys(_MARKER.findall(_turns(source))) if text not in known]


def _turns(source: ModelSource) -> str:
    """Return what the chat template writes around the messages, if there is a usable one."""
    with suppress(InputError):
        if source.tokenizer.chat_template:
            return ChatTemplate(source.tokenizer, source.name).prompt(_TURNS, source.name)
    return ""


def _extended_by(source: ModelSource) -> Any:
    """Return the model's own tokenizer, if the source's has all its ordinary tokens in place."""
    try:
        own = own_tokenizer(source.location, source.hf_config)
    except InputError:
        return None
    given, added = source.tokenizer.get_vocab(), own.added_tokens_decoder
    is_kept = all(given.get(text) == n or n in added for text, n in own.get_vocab().items())
    return own if is_kept else None


def _idle_tokens(tokenizer: Any) -> Set[str]:
    roles = {str(text) for role in _IDLE_ROLES if (text := tokenizer.special_tokens_map.get(role))}
    return roles - {tokenizer.bos_token, tokenizer.eos_token}


def _existing_id(tokenizer: Any, text: str) -> Optional[int]:
    """Return the token that is this text already. Adding it again would split other words."""
    added: Dict[str, int] = tokenizer.get_added_vocab()
    if text in added:
        return added[text]
    whole, listed = _encode(tokenizer, text), tokenizer.convert_tokens_to_ids(text)
    for token in (*(whole if len(whole) == 1 else ()), listed):
        if token is not None and _decode(tokenizer, token) == text:
            return token
    return None


def _add(source: ModelSource, texts: List[str]) -> List[int]:
    """Add tokens. A chat's markers are special, so decoding can drop them. Others are text."""
    tokenizer, markers = source.tokenizer, _turns(source) if texts else ""
    ids, before = [], _ids(tokenizer)
    for text in texts:
        is_marker = text in markers and not text.isspace() and not text.strip().isalnum()
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=is_marker)], is_marker)
        ids.append(token := tokenizer.get_added_vocab()[text])
        if token in before or _decode(tokenizer, token).strip() != text.strip():
            raise InputError(
                f"--add_tokens: the tokenizer of {source.name} cannot take {text!r}, which it "
                f"would write as {_decode(tokenizer, token)!r}. Spell it in another way, such as "
                "in ASCII."
            )
    return ids


def _pieces(
    old: Any, spelling: Optional[List[int]], tokenizer: Any, token: int, fresh: Collection[int]
) -> List[int]:
    """Return known tokens that spell a fresh one: as the old tokenizer did, or else by letter."""

    def usable(ids: Iterable[int]) -> List[int]:
        known = [piece for piece in ids if piece not in fresh and piece != old.unk_token_id]
        # SentencePiece puts a space first, whose row would say nothing of this token.
        return [piece for piece in known if text.isspace() or _decode(old, piece).strip()]

    text = _decode(tokenizer, token)
    by_letter = (piece for letter in text for piece in _encode(old, letter))
    return usable(spelling or _encode(old, text)) or usable(by_letter)


def _ids(tokenizer: Any) -> Set[int]:
    return set(tokenizer.get_vocab().values())


def _encode(tokenizer: Any, text: str) -> List[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _decode(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
