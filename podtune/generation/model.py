"""The model that `podtune.load` returns."""

import threading
from contextlib import closing
from dataclasses import replace
from typing import Any, Iterable, List, Mapping, NoReturn, Optional, Sequence, Union

from podtune.errors import InputError, RunError
from podtune.generation.engine import Engine
from podtune.generation.request import OPTION_NAMES, Options, RequestBuilder
from podtune.generation.text import Result, result_of
from podtune.settings import suggest

Messages = Sequence[Mapping[str, Any]]


class Model:
    """A model on its device, as `podtune.load` returns it.

    Use it in a `with` block, or call `close` to free its memory. Threads may share it: their calls
    take turns.
    """

    def __init__(self, engine: Engine, builder: RequestBuilder, options: Options) -> None:
        self._engine: Optional[Engine] = engine
        self._builder, self._options = builder, options
        self._lock = threading.Lock()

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
        prompts: Union[str, Iterable[Union[str, Messages]]],
        *,
        max_new_tokens: Optional[int] = None,
        min_new_tokens: Optional[int] = None,
        stop: Union[str, Sequence[str], None] = None,
        temperature: Optional[float] = None,
        top_k: Optional[int] = None,
        top_p: Optional[float] = None,
        repetition_penalty: Optional[float] = None,
        no_repeat_ngram_size: Optional[int] = None,
        num_beams: Optional[int] = None,
        length_penalty: Optional[float] = None,
        early_stopping: Optional[bool] = None,
        seed: Optional[int] = None,
        batch_size: Optional[int] = None,
        chat: Optional[bool] = None,
        system: Optional[str] = None,
        **unknown: NoReturn,
    ) -> List[Result]:
        """Continue each prompt, or for an encoder-decoder answer it.

        A keyword that is None keeps the value given to `load`, or else the model's default.

        Args:
            prompts: One text or many, each used exactly as given. Any of the many may instead be a
                chat, as a list of messages.
            max_new_tokens: End after this many tokens.
            min_new_tokens: Forbid end-of-text until this many have come.
            stop: One string or several. The text ends just before the first to appear.
            temperature: 0 takes the likeliest token, and more samples.
            top_k: Sample from this many likeliest tokens. 0 means all.
            top_p: Sample from the fewest tokens whose probabilities reach this.
            repetition_penalty: Above 1, discourages tokens that have appeared.
            no_repeat_ngram_size: Never repeat a run of this many tokens. 0 allows any.
            num_beams: The width of a beam search. `load` makes room for its own `batch_size`
                times its own `num_beams`, so a wider search here takes fewer prompts at once.
            length_penalty: Divide a beam's score by its length to this power.
            early_stopping: End a search as soon as `num_beams` beams have ended.
            seed: With a prompt's place in `prompts`, decides its random draws.
            batch_size: The most prompts to decode together, within the room that `load` made.
            chat: Send each text as a user's turn.
            system: The system message of chats that have none. It implies `chat`.

        Returns:
            A list with one result for each prompt, in the same order.

        Raises:
            InputError: A prompt or keyword cannot be used. The model stays usable.
            RunError: The model is closed, or its logits are not finite.
        """
        given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        for name in unknown:
            raise InputError(f"generate has no keyword {name}. {suggest(name, OPTION_NAMES)}")
        chosen = {name: value for name, value in given.items() if value is not None}
        options = replace(self._options, **chosen)
        is_one = isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable)
        texts: List[Any] = [prompts] if is_one else list(prompts)
        with self._lock:
            if self._engine is None:
                raise RunError("This model is closed. Call podtune.load again.")
            requests = self._builder.build(texts, options)
            with closing(self._engine.stream(requests, options.batch_size)) as outputs:
                return [result_of(prompt, tokens) for prompt, tokens in outputs]

    def chat(self, messages: Union[str, Messages], **keywords: Any) -> Result:
        """Answer the user's last message. The model remembers nothing between calls.

        Args:
            messages: A list of `{"role": ..., "content": ...}`, or a text as the user's one turn.
            **keywords: Those of `generate`, which also answers many chats at once.
        """
        return self.generate([messages], **{**keywords, "chat": True})[0]
