"""Turning new tokens into text that is safe to show at once: whole characters, short of a stop."""

from typing import TYPE_CHECKING, NamedTuple, Sequence, Tuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tail(NamedTuple):
    """The end of a text, which later tokens may still change. It is a value, so beams share it."""

    #: Some tokenizers spell a token differently at the start of a text, so these are decoded first.
    context: Tuple[int, ...]
    #: Tokens that end inside a character, and how many of their characters have been dealt with.
    pending: Tuple[int, ...] = ()
    taken: int = 0
    #: Text that a stop string begins with.
    withheld: str = ""
    stopped: bool = False


class Speller:
    """The text depends on where stop strings fall in it, and never on where tokens divide it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        added = tokenizer.added_tokens_decoder.items() if stops else ()
        # Special tokens spell nothing, so they are known by their ids.
        self._stop_ids = {number for number, t in added if t.special and t.content in stops}

    def add(self, tail: Tail, token: int) -> Tuple[str, Tail]:
        """The text that a token settles, and the tail after it."""
        if token in self._stop_ids:
            return self.flush(tail)[0], tail._replace(stopped=True)
        pending = (*tail.pending, token)
        spelt = self._spell(tail.context, pending)
        whole = spelt.rstrip(_INCOMPLETE)
        text, stopped = self._cut(tail.withheld + whole[tail.taken :])
        settled = len(text) if stopped else self._first_doubtful(text)
        if spelt and spelt == whole:
            return text[:settled], Tail(pending, (), 0, text[settled:], stopped)
        taken = max(tail.taken, len(whole))
        return text[:settled], Tail(tail.context, pending, taken, text[settled:], stopped)

    def flush(self, tail: Tail) -> Tuple[str, bool]:
        """What is left to show when no token follows, and whether a stop string cut it."""
        return self._cut(tail.withheld + self._spell(tail.context, tail.pending)[tail.taken :])

    def _cut(self, text: str) -> Tuple[str, bool]:
        """Up to the stop string that is complete first; of several, the longest."""
        found = [(text.find(stop), len(stop)) for stop in self._stops]
        ends = [(start + length, start) for start, length in found if start >= 0]
        return (text[: min(ends)[1]], True) if ends else (text, False)

    def _first_doubtful(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _spell(self, context: Sequence[int], ids: Sequence[int]) -> str:
        return self._decode([*context, *ids])[len(self._decode(context)) :]

    def _decode(self, ids: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **options))
