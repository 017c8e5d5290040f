"""A request's output: its tokens, their text as it is streamed, and the final `Result`."""

from collections import deque
from dataclasses import dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    Deque,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from podtune.errors import RunError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 16


class Token(NamedTuple):
    id: int
    logprob: float  # The model's own, before any penalty, temperature or filter.
    text: str  # What can be shown now that this token has come.
    finish_reason: Optional[str]  # "eos", "stop" or "length" on the last token of a continuation.
    #: On request, the likeliest ids at this place, each with its log-probability.
    alternatives: Tuple[Tuple[int, float], ...] = ()


@dataclass(eq=False)
class Continuation:
    """A submitted request's output so far, and the handle by which it is cancelled."""

    tokens: Deque[Token] = field(default_factory=deque)  # A reader may pop those it has seen.
    is_done: bool = False  # It has finished, failed or been cancelled.
    error: Optional[RunError] = None
    prompt_tokens: List[Token] = field(default_factory=list)  # Those that were to be scored.
    reused: int = 0  # The prompt's tokens that the cache already held.

    def end(self, error: Optional[RunError] = None) -> None:
        if not self.is_done:
            self.error, self.is_done = error, True


@dataclass(frozen=True)
class Result:
    """One prompt's continuation, with the fields of `podtune generate --json`."""

    #: The prompt, as it was given: a text, or the messages of a chat.
    prompt: Any
    #: What follows the prompt, or an encoder-decoder's output. It ends before any stop string.
    text: str
    #: The new tokens, with the end-of-text token or the one that completed a stop string.
    token_ids: List[int]
    #: The model's own log-probability of each, before any penalty, temperature or filter.
    logprobs: List[float]
    #: "eos", "stop" or "length".
    finish_reason: str


def result_of(prompt: Any, tokens: Iterable[Token]) -> Result:
    ids, logprobs, texts, reasons, _ = zip(*tokens)
    return Result(prompt, "".join(texts), list(ids), list(logprobs), reasons[-1])


class Tail(NamedTuple):
    """The detokenizer's state: the end of a text, which later tokens may still change."""

    #: Some tokenizers decode a token differently at the start of a text, so these go before it.
    context: Tuple[int, ...]
    #: Tokens that end inside a character, and how many of their characters have been handled.
    pending: Tuple[int, ...] = ()
    taken: int = 0
    #: Text that may be the start of a stop string.
    withheld: str = ""
    stopped: bool = False


class Detokenizer:
    """Decodes a token at a time, holding back partial characters and possible stop strings."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        added = tokenizer.added_tokens_decoder.items() if stops else ()
        # Special tokens decode to nothing, so they are matched by id.
        self._stop_ids = {number for number, t in added if t.special and t.content in stops}

    def tail_of(self, prompt: Sequence[int]) -> Tail:
        """Return the state after a prompt, with its last whole character as the context."""
        ends = (tuple(prompt[-count:]) for count in range(1, _LONGEST_CONTEXT + 1))
        whole = (end for end in ends if self._decode(end)[:1] not in ("", _INCOMPLETE))
        return Tail(next(whole, tuple(prompt[-1:])))

    def add(self, tail: Tail, token: int) -> Tuple[str, Tail]:
        """Return the text that can be shown after this token, and the new tail."""
        if token in self._stop_ids:
            return self.flush(tail)[0], tail._replace(stopped=True)
        pending = (*tail.pending, token)
        decoded = self._decode_after(tail.context, pending)
        whole = decoded.rstrip(_INCOMPLETE)
        text, stopped = self._cut(tail.withheld + whole[tail.taken :])
        shown = len(text) if stopped else self._start_of_partial_stop(text)
        if decoded and decoded == whole:
            return text[:shown], Tail(pending, (), 0, text[shown:], stopped)
        taken = max(tail.taken, len(whole))
        return text[:shown], Tail(tail.context, pending, taken, text[shown:], stopped)

    def flush(self, tail: Tail) -> Tuple[str, bool]:
        """Return the text that was held back, and whether a stop string cut it."""
        return self._cut(
            tail.withheld + self._decode_after(tail.context, tail.pending)[tail.taken :]
        )

    def _cut(self, text: str) -> Tuple[str, bool]:
        """Cut before the stop string that ends first, or the longest of several that tie."""
        found = [(text.find(stop), len(stop)) for stop in self._stops]
        ends = [(start + length, start) for start, length in found if start >= 0]
        return (text[: min(ends)[1]], True) if ends else (text, False)

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        return self._decode([*context, *ids])[len(self._decode(context)) :]

    def _decode(self, ids: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **options))
