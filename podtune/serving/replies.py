"""Write a call's tokens as OpenAI's replies: whole, or in the chunks of a stream."""

import codecs
import time
import uuid
from collections import defaultdict
from typing import Any, DefaultDict, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from podtune.generation.text import Token
from podtune.serving.bodies import Body, ChatBody, CompletionBody
from podtune.serving.scheduler import Call
from podtune.serving.spelling import Speller

Json = Dict[str, Any]
Tokens = Iterable[Tuple[int, Token]]  # Each with the index of its choice.

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Reply:
    """What the two kinds of reply share."""

    _ID_PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, body: Body, call: Call, model: str, speller: Speller) -> None:
        self._body, self._call, self._speller = body, call, speller
        identifier = f"{self._ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._begun: Set[int] = set()
        self._new_tokens = 0

    def whole(self, tokens: Tokens) -> Json:
        choices = self._choices(tokens)
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def chunks(self, tokens: Tokens, is_last: bool) -> List[Json]:
        """Return a chunk for each choice that has new tokens, and at the end one for the usage."""
        head: Json = {**self._head, "object": self._CHUNK}
        counts = self._body.stream_options.include_usage
        if counts:
            head["usage"] = None
        chunks = [{**head, "choices": [choice]} for choice in self._choices(tokens)]
        if counts and is_last:
            chunks.append({**head, "choices": [], "usage": self._usage()})
        return chunks

    def _choices(self, tokens: Tokens) -> List[Json]:
        grouped: DefaultDict[int, List[Token]] = defaultdict(list)
        for index, token in tokens:
            grouped[index].append(token)
        choices = []
        for index, own in sorted(grouped.items()):
            reason = "stop" if own[-1].finish_reason == "eos" else own[-1].finish_reason
            choices.append({"index": index, "finish_reason": reason, **self._content(index, own)})
            self._begun.add(index)
        return choices

    def _content(self, index: int, tokens: List[Token]) -> Json:
        raise NotImplementedError

    def _text(self, tokens: List[Token]) -> str:
        """Return the text of some new tokens, and count them."""
        self._new_tokens += len(tokens)
        return "".join(token.text for token in tokens)

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        call, n = self._call, self._body.n
        prompt_tokens = sum(len(request.token_ids) for request in call.requests.result()[::n])
        cached_tokens = sum(continuation.reused for continuation in call.continuations[::n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class ChatReply(Reply):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def _content(self, index: int, tokens: List[Token]) -> Json:
        role = {} if index in self._begun else {"role": "assistant"}
        message = {**role, "content": self._text(tokens)}
        logprobs = {"content": list(map(self._scored, tokens))} if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _scored(self, token: Token) -> Json:
        alternatives = [self._entry(*pair) for pair in token.alternatives]
        return {**self._entry(token.id, token.logprob), "top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float) -> Json:
        name, data = self._speller.name_of(token), self._speller.bytes_of(token)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(data)}


class _Offsets:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self) -> None:
        self.length, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, pieces: Iterable[bytes]) -> List[int]:
        """Return the character at which each piece starts."""
        starts = []
        for piece in pieces:
            starts.append(self.length)
            self.length += len(self._decoder.decode(piece))
        return starts


class CompletionReply(Reply):
    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def __init__(self, body: Body, call: Call, model: str, speller: Speller) -> None:
        super().__init__(body, call, model, speller)
        self._offsets: DefaultDict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, index: int, tokens: List[Token]) -> Json:
        content: Json = {"text": "", "logprobs": None}
        if not self._body.max_tokens:  # The engine makes at least one.
            tokens, content["finish_reason"] = [], "length"
        echoes = self._body.echo and index not in self._begun
        if echoes:
            prompt = self._body.prompt[index // self._body.n]
            content["text"] = prompt if isinstance(prompt, str) else self._speller.decode(prompt)
        if self._body.logprobs is not None:
            content["logprobs"] = self._logprobs(index, tokens, content["text"] if echoes else None)
        content["text"] += self._text(tokens)
        return content

    def _logprobs(self, index: int, tokens: Sequence[Token], echo: Optional[str]) -> Json:
        """Return OpenAI's parallel lists. The first token of an echo has no probability."""
        offsets, spell = self._offsets[index], self._speller.bytes_of
        prompt = [] if echo is None else self._call.requests.result()[index].token_ids
        starts = offsets.add(map(spell, prompt))
        if echo is not None:  # A tokenizer may begin it with a token or a space of its own.
            starts = [max(0, start + len(echo) - offsets.length) for start in starts]
            offsets.length = len(echo)
        starts += offsets.add(spell(token.id) for token in tokens)
        scored = [*(self._call.continuations[index].prompt_tokens if prompt else ()), *tokens]
        unscored = [None] * bool(prompt)
        return {
            "tokens": [self._speller.name_of(i) for i in (*prompt, *(t.id for t in tokens))],
            "token_logprobs": [*unscored, *(_finite(token.logprob) for token in scored)],
            "top_logprobs": [*unscored, *map(self._likeliest, scored)],
            "text_offset": starts,
        }

    def _likeliest(self, token: Token) -> Dict[str, float]:
        """Map the token and its alternatives to their scores. Names that clash become ids."""
        found: Dict[str, float] = {}
        others = (pair for pair in token.alternatives if pair[0] != token.id)
        for number, logprob in ((token.id, token.logprob), *others):
            name = self._speller.name_of(number)
            found[f"token_id:{number}" if name in found else name] = _finite(logprob)
        return dict(sorted(found.items(), key=lambda entry: -entry[1]))


def _finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
