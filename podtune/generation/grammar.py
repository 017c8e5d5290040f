"""Constrained output: a JSON schema, a regular expression or choices, through llguidance."""

import json
import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Sequence, Tuple

import numpy as np

from podtune.errors import ConstraintError, InputError

# As `json.dumps` writes it. With free white space, a model may never write anything else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
        self, json_schema: Any, regex: Optional[str], choices: Sequence[str], eos_ids: Sequence[int]
    ) -> Optional[Grammar]:
        options = {"--json_schema": json_schema, "--regex": regex, "--choices": choices or None}
        flags = [flag for flag, value in options.items() if value is not None]
        if not flags:
            return None
        if flags[1:]:
            raise InputError(f"Give either {flags[0]} or {flags[1]}, not both.")
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise InputError(
                f'{flags[0]} needs llguidance (Python 3.10 or later): pip install ".[constrained]"'
            ) from None
        try:
            if json_schema is not None:
                schema = _read_schema(json_schema)
                text = LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE)  # type: ignore[arg-type]
            elif regex is not None:
                text = LLMatcher.grammar_from_regex(regex)
            else:
                quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
                text = LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {' | '.join(quoted)}")
            matcher = LLMatcher(self._trie(tuple(eos_ids)), text, log_level=0)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{flags[0]} cannot be used: {_cause(str(error))}") from None
        if matcher.is_error():
            raise InputError(f"{flags[0]} cannot be used: {_cause(matcher.get_error())}")
        return Grammar(matcher)

    def _trie(self, eos_ids: Tuple[int, ...]) -> Any:
        from llguidance.hf import from_tokenizer

        if eos_ids not in self._tries:
            self._tries[eos_ids] = from_tokenizer(self._tokenizer, eos_token=list(eos_ids))
        return self._tries[eos_ids]


def _read_schema(given: Any) -> str:
    if isinstance(given, Mapping):
        return json.dumps(dict(given))
    try:
        return json.dumps(json.loads(Path(os.path.expanduser(given)).read_bytes()))
    except OSError as error:
        raise ValueError(f"{given}: {error.strerror}. Give a file with the schema.") from None
    except ValueError as error:
        raise ValueError(f"{given} is not valid JSON: {error}.") from None


def _cause(message: str) -> str:
    """Leave out the state and the grammar that llguidance appends."""
    return " ".join(message.partition("<state>")[0].split())[:400]
