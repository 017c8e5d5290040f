"""Constrained output: a JSON schema, a regular expression or choices, through llguidance."""

import functools
import json
import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Sequence, Tuple

import numpy as np

from podtune.data.token_rules import ids_mid_text
from podtune.errors import ConstraintError, InputError, missing_extra

# As `json.dumps` writes it. With free white space, a model may never write anything else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: In characters. Compiling cannot be interrupted, and far larger ones take minutes.
_LONGEST_REGEX, _LONGEST_CHOICES, _LONGEST_SCHEMA = 2_000, 50_000, 50_000
#: llguidance reads tokens' bytes from the decoder, and does not know T5's.
_SPACES_AS_LLAMA_HAS_THEM = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ],
}


class Grammar:
    """Where a text stands in its grammar. It is immutable, so that beams can share it."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self, count: int) -> np.ndarray:
        """Return a mask of the tokens, among the first `count`, that may come next as a whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error())
            raise ConstraintError(f"The constraint cannot be met: {cause}")
        return np.unpackbits(bits, count=count, bitorder="little").view(bool)

    def after(self, token: int) -> "Grammar":
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)  # If that fails, `allowed` says why.
        return Grammar(matcher)


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tries: Dict[Tuple[int, ...], Any] = {}  # By the end tokens. Each takes seconds.

    def compile(
        self,
        json_schema: Any,
        regex: Optional[str],
        choices: Sequence[str],
        eos_ids: Sequence[int],
        starts_text: bool = False,
    ) -> Optional[Grammar]:
        """With `starts_text`, the output is decoded as a text of its own, such as a reply."""
        options = {"--json_schema": json_schema, "--regex": regex, "--choices": choices or None}
        flags = [flag for flag, value in options.items() if value is not None]
        if not flags:
            return None
        if flags[1:]:
            raise InputError(f"Give either {flags[0]} or {flags[1]}, not both.")
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise missing_extra(flags[0], "constrained") from None
        try:
            body, trie = _in_lark(json_schema, regex, choices), self._trie(tuple(eos_ids))
            matcher = LLMatcher(trie, f"start: text\ntext: {body}", log_level=0)
            if starts_text and self._drops_first_space() and not matcher.is_error():
                # Models write that space, and it must not take the place of one that is wanted.
                is_wanted = matcher.validate_tokens(trie.tokenize_bytes(b" "))
                space = '" "' if is_wanted else '" "?'
                matcher = LLMatcher(trie, f"start: {space} text\ntext: {body}", log_level=0)
            matcher.compute_bitmask()  # The first is slow, and shows what only running shows.
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{flags[0]} cannot be used: {_cause(str(error))}") from None
        return Grammar(matcher)

    def _drops_first_space(self) -> bool:
        ids_of = functools.partial(self._tokenizer.encode, add_special_tokens=False)
        return not self._tokenizer.decode(ids_mid_text(" a", ids_of)).startswith(" ")

    def _trie(self, eos_ids: Tuple[int, ...]) -> Any:
        from llguidance import LLTokenizer

        if eos_ids not in self._tries:
            if not self._tokenizer.is_fast:
                raise ValueError("it needs a tokenizer that has a tokenizer.json.")
            described = json.loads(self._tokenizer.backend_tokenizer.to_str())
            described.update(padding=None, truncation=None)
            if (described["decoder"] or {}).get("type") == "Metaspace":
                described["decoder"] = _SPACES_AS_LLAMA_HAS_THEM
            self._tries[eos_ids] = LLTokenizer(json.dumps(described), eos_token=list(eos_ids))
        return self._tries[eos_ids]


def _in_lark(json_schema: Any, regex: Optional[str], choices: Sequence[str]) -> str:
    from llguidance import regex_to_lark

    if regex is not None:
        return f"/{regex_to_lark(_at_most(regex, _LONGEST_REGEX), 'dw')}/"
    if json_schema is None:
        _at_most("".join(choices), _LONGEST_CHOICES)
        return "CHOICE\nCHOICE: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in choices)
    schema = _read_schema(json_schema)
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object.")
    _at_most(json.dumps(schema), _LONGEST_SCHEMA)
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _at_most(text: str, limit: int) -> str:
    if len(text) > limit:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {limit:,}.")
    return text


def _read_schema(given: Any) -> Any:
    if isinstance(given, Mapping):
        return dict(given)
    try:
        is_inline = given.lstrip().startswith("{")
        return json.loads(given if is_inline else Path(os.path.expanduser(given)).read_bytes())
    except OSError as error:
        raise ValueError(f"{given}: {error.strerror}. Give a file with the schema.") from None
    except ValueError as error:
        raise ValueError(f"{given[:80]} is not valid JSON: {error}.") from None


def _cause(message: str) -> str:
    """Leave out the state and the grammar that llguidance appends."""
    if message.startswith("NoExtension"):
        return "no token can come next."
    return " ".join(message.partition("<state>")[0].split())[:400]
