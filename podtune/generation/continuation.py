"""A prompt's new text, as it arrives or all at once."""

from dataclasses import dataclass
from typing import Iterator, List

from podtune.generation.rules import Token


@dataclass(frozen=True)
class Result:
    """One prompt's continuation, with the fields of `podtune generate --json`."""

    #: The prompt, as it was given.
    prompt: str
    #: What follows the prompt, or an encoder-decoder's output. It ends before any stop string.
    text: str
    #: The new tokens, with the end-of-text token or the one that completed a stop string.
    token_ids: List[int]
    #: The model's own log-probability of each, before any penalty, temperature or filter.
    logprobs: List[float]
    #: "eos", "stop" or "length".
    finish_reason: str


@dataclass(frozen=True)
class Continuation:
    """A result in the making. It can be read once: piece by piece, or whole."""

    prompt: str
    tokens: Iterator[Token]

    def pieces(self) -> Iterator[str]:
        return (token.text for token in self.tokens if token.text)

    def result(self) -> Result:
        tokens = list(self.tokens)
        return Result(
            prompt=self.prompt,
            text="".join(token.text for token in tokens),
            token_ids=[token.id for token in tokens],
            logprobs=[token.logprob for token in tokens],
            finish_reason=str(tokens[-1].finish_reason),
        )
