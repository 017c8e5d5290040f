"""A loaded model that continues prompts: the object behind `podtune.load`."""

from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, Iterable, List, Optional, Sequence, Union

import numpy as np

from modelling import ModelConfig
from podtune.checkpoints.manifest import digest
from podtune.cluster import join
from podtune.console import stderr, warn
from podtune.device import Device, choose_device
from podtune.errors import InputError, RunError
from podtune.files.source import open_model
from podtune.fingerprints import of_model, of_weights
from podtune.generation.continuation import Continuation, Result
from podtune.generation.sampling import Limits, Sampler
from podtune.generation.scheduler import Scheduler
from podtune.launch import needs_launch
from podtune.planning.choices import Choices, for_generation
from podtune.programs.generation import GenerationProgram
from podtune.settings import DecodingSettings, GenerateSettings, resolve, suggest

_PER_CALL = [*(setting.name for setting in fields(DecodingSettings)), "seed", "batch_size"]
_LAYOUT = ["tp", "dp", "precision", "offload"]


class Model:
    """A model on its device. Use it in a `with` block, or call `close` to free its memory."""

    def __init__(self, settings: GenerateSettings, expected_prompts: Sequence[str] = ()) -> None:
        """Loads the weights, unless one of the expected prompts would be refused afterwards."""
        self._settings = settings
        self._cluster = cluster = join(settings)
        device = cluster.on_all(lambda: choose_device(settings.device, settings.precision))
        self._source = source = cluster.on_all(
            lambda: open_model(settings.model, settings.revision, settings.tokenizer)
        )
        if cluster.count > 1:
            flags = {f"--{name}": getattr(settings, name) for name in (*_LAYOUT, *_PER_CALL)}
            cluster.require_same({**flags, "--device": device.name, **of_model(source)})
        # Hosts may disagree on the fastest precision.
        device = replace(device, precision=cluster.gather(device.precision)[0])
        config = device.model_config(source.hf_config, settings.tp, dp=settings.dp)
        self._limits = Limits(
            config.max_positions,
            self._source.eos_token_ids,
            np.array(sorted(self._source.vocabulary)),
        )
        self._encode(expected_prompts)
        device = self._with_offload(device, config)
        weights = cluster.on_all(lambda: source.weights(config))
        if cluster.count > 1:
            sample = cluster.on_all(lambda: of_weights(weights, config))
            cluster.require_same({"the model's weights": sample})
        with ExitStack() as stack:
            program = GenerationProgram(config, device, slots=settings.batch_size)
            stack.enter_context(program)
            weights.load_into(program)
            self._resources = stack.pop_all()
        self._program: Optional[GenerationProgram] = program

    def _with_offload(self, device: Device, config: ModelConfig) -> Device:
        settings, cluster = self._settings, self._cluster
        slots, local = settings.batch_size, cluster.local_count
        choices = Choices(
            *cluster.on_first(lambda: for_generation(settings, config, device, slots, local))
        )
        for note in choices.notes:
            stderr.print(note)
        for warning in choices.warnings:
            warn(warning)
        return cluster.on_all(
            lambda: choose_device(
                device.name, device.precision, choices.offload, settings.scratch_dir
            )
        )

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
        prompts = self._cluster.on_all(lambda: self._encode(texts))
        if self._cluster.count > 1:
            flags = {f"--{name}": getattr(settings, name) for name in _PER_CALL}
            self._cluster.require_same({**flags, "the prompts": digest(prompts)})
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
    settings = resolve(GenerateSettings, config, **keywords)
    if settings.instances is not None and needs_launch(settings):
        raise InputError(
            "load cannot start processes, since the model lives in this one. Leave instances out "
            f"and run the script with `torchrun --nproc-per-node {settings.instances}`, or use "
            f"`podtune generate --instances {settings.instances}`."
        )
    return Model(settings)
