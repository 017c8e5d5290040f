"""The rules by which training and generation give a text the same ids."""

from itertools import takewhile
from typing import Any, Callable, List, Optional, Sequence, Tuple

#: Rule 1 added no start token, and tokenised a prompt and its completion as one text. It read all
#: of a folder's splits, and YAML and a table's cells as text. A run keeps the rule it began with.
TOKEN_RULE = 2

IdsOf = Callable[[str], List[int]]

_STAND_INS = ("\n", "0")  # Texts that hardly anything merges with.


def added_tokens(tokenizer: Any) -> Tuple[List[int], List[int]]:
    """Return the ids that the tokenizer's default call puts before a text, and after it."""
    probe = tokenizer("a 1", return_special_tokens_mask=True)
    ids, is_added = probe["input_ids"], probe["special_tokens_mask"]
    before, after = (len(list(takewhile(bool, flags))) for flags in (is_added, is_added[::-1]))
    return ids[:before], ids[len(ids) - after :]


def with_start(start: Sequence[int], ids: List[int]) -> List[int]:
    """Put the start tokens before the ids, unless the text has spelt them out."""
    return ids if ids[: len(start)] == list(start) else [*start, *ids]


def ids_after(context: str, text: str, ids_of: IdsOf) -> Optional[List[int]]:
    """Return the ids of `text` after `context`, or None if it changes those of the context."""
    before, both = ids_of(context), ids_of(context + text)
    is_swallowed = len(both) == len(before) and text.strip()
    return both[len(before) :] if both[: len(before)] == before and not is_swallowed else None


def ids_mid_text(text: str, ids_of: IdsOf) -> List[int]:
    """Return the ids of `text` without the space that some tokenizers put at a text's start."""
    options = (ids_after(context, text, ids_of) for context in _STAND_INS if ids_of(context))
    return next(filter(None, options), None) or ids_of(text)
