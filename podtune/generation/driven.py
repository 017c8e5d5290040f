"""An `Engine` in this process, whose weights and cache lie in worker processes.

Requests, threads, sampling and Ctrl-C stay here, and work as they do with one process. The workers
only run the steps that they are sent, so they have no state on which they could disagree.
"""

import weakref
from dataclasses import replace
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple, cast

import numpy as np

from podtune.console import stderr
from podtune.distributed.crew import Crew
from podtune.generation.drafts import Drafter, NgramDrafter, Wish
from podtune.generation.engine import Engine, Room, load_programs
from podtune.generation.request import Options, RequestBuilder
from podtune.job import Job
from podtune.programs.generation import GenerationProgram, Row
from podtune.settings import GenerateSettings

_Moves = Sequence[Sequence[Tuple[int, int]]]
_SIZES = ("copies", "capacity", "slots_per_copy", "pages_per_copy")


def load_in_workers(
    settings: GenerateSettings, job: Job, builder: RequestBuilder, options: Options
) -> Engine:
    """Like `Engine.load`. This process's `job` supplies only the model's config and tokenizer."""
    room, crew = Room.for_requests(job, builder, options), Crew(_Worker, settings.layout)
    try:
        # A schema may be of any class of the caller's, which a worker could not import.
        sizes = crew.call("load", replace(settings, json_schema=None), room)
        program = _DrivenProgram(crew, config=job.config, **sizes)
    except BaseException:
        crew.close()
        raise
    drafter: Optional[Drafter] = NgramDrafter() if job.draft_tokens else None
    if settings.draft_model:
        drafter = _DrivenDrafter(crew)
    return Engine(cast(GenerationProgram, program), drafter, job.draft_tokens)


class _Worker:
    def load(self, settings: GenerateSettings, room: Room) -> Dict[str, int]:
        was_quiet, stderr.quiet = stderr.quiet, True  # The caller has shown these warnings.
        job = Job.open(settings)
        stderr.quiet = was_quiet
        self._program, drafter = load_programs(job, room)
        self._drafter = drafter or NgramDrafter()
        return {name: getattr(self._program, name) for name in _SIZES}

    def extend(self, rows: Sequence[Row]) -> List[np.ndarray]:
        return self._program.extend(rows)

    def copy(self, moves: _Moves) -> None:
        self._program.copy(moves)

    def guess(self, wishes: Mapping[int, Wish]) -> Dict[int, List[int]]:
        return self._drafter.guess(wishes)

    def forget(self, slots: Optional[Sequence[int]]) -> None:
        self._drafter.forget(slots)


class _DrivenProgram:
    """Stands for the workers' `GenerationProgram`. They end with it, or with the interpreter."""

    def __init__(self, crew: Crew, **attributes: Any) -> None:
        vars(self).update(attributes)
        self._crew, self._close = crew, weakref.finalize(self, crew.close)

    def __exit__(self, *exception: object) -> None:
        self._close()

    def extend(self, rows: Sequence[Row]) -> List[np.ndarray]:
        return self._crew.call("extend", rows)

    def copy(self, moves: _Moves) -> None:
        self._crew.call("copy", moves)


class _DrivenDrafter:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def guess(self, wishes: Mapping[int, Wish]) -> Dict[int, List[int]]:
        return self._crew.call("guess", wishes)

    def forget(self, slots: Optional[Sequence[int]] = None) -> None:
        self._crew.post("forget", slots)  # It must not raise, since it follows a failed step too.

    def close(self) -> None:
        self._crew.close()
