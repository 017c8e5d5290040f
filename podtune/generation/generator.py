"""A model on its device, with the slots in which it continues prompts."""

from contextlib import ExitStack
from dataclasses import fields, replace
from typing import List, Optional, Sequence

import numpy as np

from modelling import ModelConfig
from podtune.atomic import digest
from podtune.distributed.cluster import join
from podtune.console import counted, printable, stderr, warn
from podtune.device import Device, device_of
from podtune.errors import InputError, RunError
from podtune.fingerprints import of_model
from podtune.generation.beams import BeamSearch
from podtune.generation.continuation import Continuation
from podtune.generation.defaults import Decoding, GenerationConfig
from podtune.generation.prompts import encode
from podtune.generation.rules import Limits, Rules
from podtune.generation.sampling import Sampler
from podtune.generation.scheduler import Scheduler, Search, lanes_of, slots_for
from podtune.generation.text import Speller
from podtune.model_files.source import ModelSource, open_model
from podtune.planning.choose import Choices, for_generation
from podtune.programs.generation import GenerationProgram
from podtune.settings import DecodingSettings, GenerateSettings

#: The settings that may differ from those that the model was loaded with.
PER_CALL = [*(setting.name for setting in fields(DecodingSettings)), "seed", "batch_size"]
_LAYOUT = ["tp", "dp", "precision", "offload", "quantize"]


def open_source(settings: GenerateSettings) -> ModelSource:
    """The config and tokenizer, which every process reads for itself."""
    names = (settings.model, settings.revision, settings.tokenizer, settings.base_model)
    return join(settings).on_all(lambda: open_model(*names))


class Generator:
    def __init__(
        self,
        settings: GenerateSettings,
        source: ModelSource,
        expected_prompts: Sequence[str] = (),
        places: Sequence[str] = (),
    ) -> None:
        """Loads the weights, unless one of the expected prompts would be refused afterwards.

        `places` says where each of those was read.
        """
        self.settings, self._source = settings, source
        self._cluster = cluster = join(settings)
        device = cluster.on_all(lambda: device_of(settings))
        if cluster.count > 1:
            flags = {f"--{name}": getattr(settings, name) for name in (*_LAYOUT, *PER_CALL)}
            cluster.require_same({**flags, "--device": device.name, **of_model(source)})
        # Hosts may disagree on the fastest precision.
        device = replace(device, precision=cluster.gather(device.precision)[0])
        self._config = config = device.model_config(
            source.hf_config, settings.tp, dp=settings.dp, quantize=settings.quantize
        )
        self.has_encoder = config.encoder is not None
        self._start_id = config.decoder_start_id if self.has_encoder else None
        unknown = np.setdiff1d(np.arange(config.vocab_size), list(source.vocabulary))
        self._limits = Limits(config.max_positions, source.eos_token_ids, unknown)
        self._defaults = self._read_defaults()
        decoding = self._defaults.overridden(settings)
        source.require_embedded_vocabulary(config)
        encode(expected_prompts, source, config, decoding, places)
        self._slots = slots_for(settings.batch_size, decoding.num_beams, settings.dp)
        device = self._with_offload(device, config, decoding)
        weights = cluster.on_all(lambda: source.weights(config))
        if cluster.count > 1:
            sample = cluster.on_all(weights.fingerprint)
            cluster.require_same({"the model's weights": sample})
        with ExitStack() as stack:
            program = GenerationProgram(config, device, slots=self._slots)
            stack.enter_context(program)
            weights.load_into(program)
            self._resources = stack.pop_all()
        self._program: Optional[GenerationProgram] = program

    def _read_defaults(self) -> Decoding:
        stored = GenerationConfig(self._source)
        defaults = self._cluster.on_all(stored.defaults)
        self._cluster.require_same({"the generation config": digest(repr(defaults))})
        for warning in stored.warnings(self.settings, self._start_id):
            warn(warning)
        return defaults

    def _with_offload(self, device: Device, config: ModelConfig, decoding: Decoding) -> Device:
        cluster = self._cluster
        length = decoding.max_new_tokens or decoding.max_length
        settings = replace(self.settings, min_new_tokens=None, max_new_tokens=length)
        job = (settings, config, device, self._slots, cluster.local_count, decoding.num_beams)
        choices = Choices(*cluster.on_first(lambda: for_generation(*job)))
        for note in choices.notes:
            stderr.print(printable(note))
        for warning in choices.warnings:
            warn(warning)
        return cluster.on_all(lambda: device.with_offload(choices.offload, settings.scratch_dir))

    def close(self) -> None:
        self._program = None
        self._resources.close()

    def stream(
        self, texts: Sequence[str], settings: GenerateSettings, first_number: int = 0
    ) -> List[Continuation]:
        """Continuations that are computed as they are read. A later call takes over their slots.

        A prompt's random draws follow from the seed and its number.
        """
        if self._program is None:
            raise RunError("This model is closed. Call podtune.load again.")
        decoding = self._defaults.overridden(settings)
        prompts = self._cluster.on_all(lambda: encode(texts, self._source, self._config, decoding))
        if self._cluster.count > 1:
            flags = {f"--{name}": getattr(settings, name) for name in PER_CALL}
            self._cluster.require_same({**flags, "the prompts": digest(prompts)})
        lanes = lanes_of(self._slots, decoding.num_beams, self.settings.dp)[: settings.batch_size]
        if not lanes:
            raise InputError(
                f"The model was loaded with room for "
                f"{counted(self._slots // self.settings.dp, 'beam')}, not {decoding.num_beams}. "
                f"Pass num_beams={decoding.num_beams} to podtune.load."
            )
        if not first_number:
            _warn_of_idle_flags(settings, decoding)
        speller = Speller(self._source.tokenizer, decoding.stop)

        def make_search(index: int) -> Search:
            start = prompts[index] if self._start_id is None else [self._start_id]
            rules = Rules(start, decoding, self._limits, speller)
            seed = (settings.seed, first_number + index)
            return BeamSearch(rules, seed) if decoding.num_beams > 1 else Sampler(rules, seed)

        scheduler = Scheduler(self._program, lanes, prompts, make_search)
        return [Continuation(text, scheduler.continuation(i)) for i, text in enumerate(texts)]


def _warn_of_idle_flags(settings: DecodingSettings, decoding: Decoding) -> None:
    if settings.temperature == 0 and (settings.top_k > 1 or settings.top_p < 1):
        warn("--top_k and --top_p have no effect without sampling. Set --temperature too.")
    ranks_beams = settings.early_stopping or settings.length_penalty not in (None, 1)
    if ranks_beams and decoding.num_beams == 1:
        warn("--length_penalty and --early_stopping have no effect on one beam. Set --num_beams.")
