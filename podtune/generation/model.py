"""A loaded model that continues prompts: the object behind `podtune.load`."""

from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, Iterable, List, Optional, Sequence, Union

import numpy as np

from podtune.console import warn
from podtune.device import choose_device
from podtune.errors import InputError, RunError
from podtune.files.source import open_model
from podtune.generation.continuation import Continuation, Result
from podtune.generation.sampling import Limits, Sampler
from podtune.generation.scheduler import Scheduler
from podtune.programs.generation import GenerationProgram
from podtune.settings import DecodingSettings, GenerateSettings, resolve, suggest

_PER_CALL = [*(setting.name for setting in fields(DecodingSettings)), "seed", "batch_size"]


class Model:
    """A model on its device. Use it in a `with` block, or call `close` to free its memory."""

    def __init__(self, settings: GenerateSettings, expected_prompts: Sequence[str] = ()) -> None:
        """Loads the weights, unless one of the expected prompts would be refused afterwards."""
        self._settings = settings
        device = choose_device(settings.device, settings.precision)
        self._source = open_model(settings.model, settings.revision, settings.tokenizer)
        config = device.model_config(self._source.hf_config, settings.tp)
        self._limits = Limits(
            config.max_positions,
            self._source.eos_token_ids,
            np.array(sorted(self._source.vocabulary)),
        )
        self._encode(expected_prompts)
        weights = self._source.weights(config)
        with ExitStack() as stack:
            program = GenerationProgram(config, device, slots=settings.batch_size)
            stack.enter_context(program)
            weights.load_into(program)
            self._resources = stack.pop_all()
        self._program: Optional[GenerationProgram] = program

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._program = None
        self._resources.close()

    def generate(self, prompts: Union[str, Iterable[str]], **decoding: Any) -> List[Result]:
        """Continues each prompt, and returns the results in the same order.

        Keywords are the decoding flags, `seed` and `batch_size`. They override those of `load`,
        whose batch size is the most that is ever decoded together.
        """
        for name in decoding:
            if name not in _PER_CALL:
                raise InputError(f"generate has no keyword {name}. {suggest(name, _PER_CALL)}")
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        continuations = self.stream(texts, replace(self._settings, **decoding))
        return [continuation.result() for continuation in continuations]

    def stream(self, texts: Sequence[str], settings: GenerateSettings) -> List[Continuation]:
        """Continuations that are computed as they are read. A later call takes over their slots."""
        if self._program is None:
            raise RunError("This model is closed. Call podtune.load again.")
        if settings.temperature == 0 and (settings.top_k > 1 or settings.top_p < 1):
            warn("--top_k and --top_p have no effect on greedy decoding. Set --temperature too.")
        prompts = self._encode(texts)
        scheduler = Scheduler(
            self._program,
            min(settings.batch_size, self._settings.batch_size),
            prompts,
            lambda index: Sampler(prompts[index], settings, self._limits, (settings.seed, index)),
        )
        return [
            Continuation(
                text, prompts[index], scheduler.continuation(index), self._source.tokenizer
            )
            for index, text in enumerate(texts)
        ]

    def _encode(self, texts: Sequence[str]) -> List[List[int]]:
        prompts = []
        for number, text in enumerate(texts, 1):
            label = f"Prompt {number}" if len(texts) > 1 else "The prompt"
            if not isinstance(text, str):
                raise InputError(f"{label} must be text, not {type(text).__name__}.")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InputError(f"{label} is not valid text. Convert it to UTF-8.") from None
            ids = self._source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if len(ids) >= self._limits.max_positions:
                raise InputError(
                    f"{label} has {len(ids)} tokens, but {self._source.name} holds "
                    f"{self._limits.max_positions}, new ones included. Shorten it."
                )
            prompts.append(ids or [self._source.bos_token_id])
        return prompts


def load(model: Optional[str] = None, config: Optional[str] = None, **keywords: Any) -> Model:
    """Loads a Hub model, a folder or `tiny`. Keywords are the flags of `podtune generate`."""
    for name in ("prompt", "prompts", "json"):
        if name in keywords:
            raise InputError(f"load takes no {name}. Pass prompts to the model's generate method.")
    if model is not None:
        keywords["model"] = model
    return Model(resolve(GenerateSettings, config, **keywords))
