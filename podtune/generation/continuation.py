"""Turning a prompt's new tokens into text, as they arrive or all at once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterable, Iterator, List, Sequence

from podtune.generation.sampling import Token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Result:
    """One prompt's continuation, with the fields of `podtune generate --json`."""

    prompt: str
    text: str
    token_ids: List[int]
    logprobs: List[float]
    finish_reason: str


@dataclass(frozen=True)
class Continuation:
    """A result in the making. It can be read once: piece by piece, or whole."""

    prompt: str
    prompt_ids: Sequence[int]
    tokens: Iterator[Token]
    tokenizer: "PreTrainedTokenizerBase"

    def pieces(self) -> Iterator[str]:
        """The text as it comes. A character split over tokens waits until it is whole."""
        return self._pieces(self.tokens)

    def result(self) -> Result:
        tokens = list(self.tokens)
        return Result(
            prompt=self.prompt,
            text="".join(self._pieces(tokens)),
            token_ids=[token.id for token in tokens],
            logprobs=[token.logprob for token in tokens],
            finish_reason=str(tokens[-1].finish_reason),
        )

    def _pieces(self, tokens: Iterable[Token]) -> Iterator[str]:
        # Some tokenizers spell a token differently at the start of a text, so decode with context.
        context = list(self.prompt_ids[-1:])
        pending: List[int] = []
        piece = ""
        for token in tokens:
            if token.finish_reason == "eos":
                continue
            pending.append(token.id)
            piece = self._decode(context + pending)[len(self._decode(context)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                context, pending, piece = pending, [], ""
        if piece:
            yield piece

    def _decode(self, ids: List[int]) -> str:
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
