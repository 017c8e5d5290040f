"""The model that `podtune.load` returns."""

import os
import threading
from contextlib import closing
from dataclasses import replace
from typing import (
    Any,
    Callable,
    Dict,
    Generator,
    Iterable,
    Iterator,
    List,
    Mapping,
    NoReturn,
    Optional,
    Sequence,
    Tuple,
    Union,
)

from podtune.errors import InputError, RunError
from podtune.generation.engine import Engine
from podtune.generation.gathering import gather_prompts
from podtune.generation.request import OPTION_NAMES, Options, Request, RequestBuilder
from podtune.generation.text import Result, Token, result_of
from podtune.settings import PathLike, suggest

Messages = Sequence[Mapping[str, Any]]
Prompt = Union[str, Messages, Mapping[str, Any]]
_NO_CONSTRAINT = {"json_schema": None, "regex": None, "choices": ()}


class _AsLoaded:
    def __repr__(self) -> str:
        return "<as loaded>"


_AS_LOADED = _AsLoaded()


class Model:
    """A model on its device, as `podtune.load` returns it.

    Use it in a `with` block, or call `close` to free its memory. Threads may share it: their
    prompts are then decoded together.
    """

    def __init__(self, engine: Engine, builder: RequestBuilder, options: Options) -> None:
        self._engine: Optional[Engine] = engine
        self._builder, self._options = builder, options
        self._lock = threading.Lock()  # A tokenizer is not for several threads.

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights. Closing twice does no harm."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine:
                engine.close()

    def generate(
        self,
        prompts: Union[Prompt, PathLike, Iterable[Union[Prompt, PathLike]]],
        *,
        prompt_format: Optional[str] = None,
        max_new_tokens: Optional[int] = None,
        min_new_tokens: Optional[int] = None,
        stop: Union[str, Sequence[str], None] = None,
        temperature: Optional[float] = None,
        top_k: Optional[int] = None,
        top_p: Optional[float] = None,
        repetition_penalty: Optional[float] = None,
        presence_penalty: Optional[float] = None,
        frequency_penalty: Optional[float] = None,
        no_repeat_ngram_size: Optional[int] = None,
        num_beams: Optional[int] = None,
        length_penalty: Optional[float] = None,
        early_stopping: Optional[bool] = None,
        num_return_sequences: Optional[int] = None,
        json_schema: Union[PathLike, Mapping[str, Any], None] = None,
        regex: Optional[str] = None,
        choices: Union[str, Sequence[str], None] = None,
        seed: Union[int, _AsLoaded, None] = _AS_LOADED,
        batch_size: Optional[int] = None,
        chat: Optional[bool] = None,
        system: Optional[str] = None,
        **unknown: NoReturn,
    ) -> List[Result]:
        """Continue each prompt, or for an encoder-decoder answer it.

        A keyword that is left out, or except for `seed` is None, keeps the value given to `load`,
        or else the model's default.

        Args:
            prompts: One text or many, each used exactly as given. Any of the many may instead be a
                chat, as a list of messages, or a list of token ids. Or else records: a list of
                dicts, a DataFrame, a `datasets.Dataset`, or files as `pathlib.Path`s.
            prompt_format: Builds each prompt from a record's columns. The default is the model's
                own, or else the column `prompt`, `text` or `messages`.
            max_new_tokens: End after this many tokens.
            min_new_tokens: Forbid end-of-text until this many have come.
            stop: One string or several. The text ends just before the first to appear.
            temperature: 0 takes the likeliest token, and more samples.
            top_k: Sample from this many likeliest tokens. 0 means all.
            top_p: Sample from the fewest tokens whose probabilities reach this.
            repetition_penalty: Above 1, discourages tokens that have appeared.
            presence_penalty: Subtracted from the logit of each token already written.
            frequency_penalty: Subtracted from it again for each time that it was.
            no_repeat_ngram_size: Never repeat a run of this many tokens. 0 allows any.
            num_beams: The width of a beam search. `load` makes room for its own `batch_size`
                times its own `num_beams`, so a wider search here takes fewer prompts at once.
            length_penalty: Divide a beam's score by its length to this power.
            early_stopping: End a search as soon as `num_beams` beams have ended.
            num_return_sequences: The samples to draw for each prompt.
            json_schema: Write only JSON that this schema, or the one in this file, allows.
            regex: Write only text that matches this as a whole.
            choices: Write one of these texts.
            seed: With a prompt's place in `prompts`, decides its random draws. None draws afresh.
            batch_size: The most prompts to decode together, within the room that `load` made.
            chat: Send each text as a user's turn.
            system: The system message of chats that have none. It implies `chat`.

        Returns:
            A list with one result for each prompt, or for each of its samples, in the same order.

        Raises:
            InputError: A prompt or keyword cannot be used. The model stays usable.
            RunError: The model is closed, or its logits are not finite.
        """
        given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        options = self._options_with("generate", {**given, **unknown})
        with closing(self._continue(prompts, prompt_format, options)) as outputs:
            return [result_of(prompt, tokens) for prompt, tokens in outputs]

    def chat(self, messages: Union[str, Messages], **keywords: Any) -> Result:
        """Answer the user's last message. The model remembers nothing between calls.

        Args:
            messages: A list of `{"role": ..., "content": ...}`, or a text as the user's one turn.
            **keywords: Those of `generate`, which also answers many chats at once.
        """
        return self.generate([messages], **{**self._for_one("chat", keywords), "chat": True})[0]

    def stream(
        self, prompt: Prompt, *, prompt_format: Optional[str] = None, **keywords: Any
    ) -> Generator[str, None, None]:
        """Yield one prompt's continuation, or a chat's answer, in pieces of text as they come.

        The keywords are those of `generate`. Closing the generator stops the work.
        """
        options = self._options_with("stream", self._for_one("stream", keywords))
        outputs = self._continue(_only(prompt), prompt_format, options)

        def pieces() -> Generator[str, None, None]:
            with closing(outputs):
                for _, tokens in outputs:
                    yield from (token.text for token in tokens if token.text)

        return pieces()

    def score(
        self,
        prompt: Prompt,
        continuations: Union[str, Iterable[str]],
        *,
        prompt_format: Optional[str] = None,
        chat: Optional[bool] = None,
        system: Optional[str] = None,
    ) -> List[float]:
        """Return the log-probability of each continuation: the sum over its tokens, with no end.

        The prompt and the keywords are as in `generate`, and a continuation gets the tokens that
        training would give it as the answer.
        """
        options = self._options_with("score", {"chat": chat, "system": system})
        is_one = isinstance(continuations, str) or not isinstance(continuations, Iterable)
        texts: List[Any] = [continuations] if is_one else list(continuations)
        [(given, _)] = gather_prompts(_only(prompt), prompt_format, self._builder.prompt_format)
        outputs = self._run(lambda: self._builder.build_scoring(given, texts, options), options)
        with closing(outputs):
            return [sum(token.logprob for token in list(tokens)[:-1]) for _, tokens in outputs]

    def _options_with(self, method: str, keywords: Mapping[str, Any]) -> Options:
        for name in keywords.keys() - set(OPTION_NAMES):
            raise InputError(f"{method} has no keyword {name}. {suggest(name, OPTION_NAMES)}")
        chosen = {
            name: value
            for name, value in keywords.items()
            if value is not (_AS_LOADED if name == "seed" else None)
        }
        if isinstance(chosen.get("choices"), (list, tuple)) and not chosen["choices"]:
            raise InputError("choices is empty, so nothing could be written.")
        if chosen.keys() & _NO_CONSTRAINT.keys():  # One of these replaces any that `load` got.
            chosen = {**_NO_CONSTRAINT, **chosen}
        return replace(self._options, **chosen)

    @staticmethod
    def _for_one(method: str, keywords: Mapping[str, Any]) -> Dict[str, Any]:
        if keywords.get("num_return_sequences") not in (None, 1):
            raise InputError(f"{method} gives one text. For several samples, call generate.")
        return {**keywords, "num_return_sequences": 1}

    def _continue(
        self, prompts: Any, prompt_format: Optional[str], options: Options
    ) -> Generator[Tuple[Any, Iterator[Token]], None, None]:
        found = gather_prompts(prompts, prompt_format, self._builder.prompt_format)
        texts, places = [text for text, _ in found], [place for _, place in found]
        return self._run(lambda: self._builder.build(texts, options, places=places), options)

    def _run(
        self, build: Callable[[], Sequence[Request]], options: Options
    ) -> Generator[Tuple[Any, Iterator[Token]], None, None]:
        with self._lock:
            if self._engine is None:
                raise RunError("This model is closed. Call podtune.load again.")
            return self._engine.stream(build(), options.batch_size)


def _only(prompt: Any) -> List[Any]:
    if isinstance(prompt, os.PathLike):
        raise InputError(f"{prompt} is a path, and may hold many prompts. Give it to generate.")
    return [prompt]
