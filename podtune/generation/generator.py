"""A model on its device, with the slots in which it continues prompts."""

from contextlib import ExitStack
from dataclasses import fields
from typing import List, Optional, Sequence

import numpy as np

from podtune.atomic import digest
from podtune.console import counted, warn
from podtune.errors import InputError, RunError
from podtune.generation.beams import BeamSearch
from podtune.generation.continuation import Continuation
from podtune.generation.defaults import Decoding, GenerationConfig
from podtune.generation.prompts import encode
from podtune.generation.rules import Limits, Rules
from podtune.generation.sampling import Sampler
from podtune.generation.scheduler import Scheduler, Search, lanes_of, slots_for
from podtune.generation.text import Speller
from podtune.job import Job, typical_length
from podtune.programs.generation import GenerationProgram
from podtune.settings import DecodingSettings, GenerateSettings

#: The settings that may differ from those that the model was loaded with.
PER_CALL = [*(setting.name for setting in fields(DecodingSettings)), "seed", "batch_size"]


class Generator:
    def __init__(
        self,
        settings: GenerateSettings,
        job: Job,
        expected_prompts: Sequence[str] = (),
        places: Sequence[str] = (),
    ) -> None:
        """Loads the weights, unless one of the expected prompts would be refused afterwards.

        `places` says where each of those was read.
        """
        self.settings, self._source, self._cluster = settings, job.source, job.cluster
        self._config = config = job.config
        source = job.source
        self.has_encoder = config.encoder is not None
        self._start_id = config.decoder_start_id if self.has_encoder else None
        unknown = np.setdiff1d(np.arange(config.vocab_size), list(source.vocabulary))
        self._limits = Limits(config.max_positions, source.eos_token_ids, unknown)
        self._defaults = self._read_defaults()
        decoding = self._defaults.overridden(settings)
        source.require_embedded_vocabulary(config)
        encode(expected_prompts, source, config, decoding, places)
        self._slots = slots_for(settings.batch_size, decoding.num_beams, settings.dp)
        job = job.fit(
            "generate",
            batch_size=self._slots // decoding.num_beams,
            num_beams=decoding.num_beams,
            sequence_length=typical_length(config, decoding.max_new_tokens or decoding.max_length),
        )
        job.announce()
        self._resources = ExitStack()
        self._program: Optional[GenerationProgram] = self._resources.enter_context(
            job.load(lambda: GenerationProgram(config, job.device, slots=self._slots))
        )

    def _read_defaults(self) -> Decoding:
        stored = GenerationConfig(self._source)
        defaults = self._cluster.on_all(stored.defaults)
        self._cluster.require_same({"the generation config": digest(repr(defaults))})
        for warning in stored.warnings(self.settings, self._start_id):
            warn(warning)
        return defaults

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
