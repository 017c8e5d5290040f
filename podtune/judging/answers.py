"""Generate one answer to each prompt of an exam."""

from contextlib import closing
from dataclasses import replace
from typing import List

from podtune.console import counted, warn
from podtune.generation.engine import Engine
from podtune.generation.request import Options, RequestBuilder
from podtune.generation.text import result_of
from podtune.job import Job
from podtune.judging.exam import Exam
from podtune.progress import Progress

_PROGRESS_LINES = 5


class Answerer:
    def __init__(self, job: Job, exam: Exam, options: Options) -> None:
        """Check the prompts and the options. That needs no weights."""
        size = min(max(options.batch_size, job.config.execution.data_parallel), len(exam.prompts))
        self._job, self._options = job, replace(options, batch_size=size)
        self._builder = RequestBuilder(job, options)
        self._requests = self._builder.build(exam.prompts, options, places=exam.places, cuts=True)

    def answer(self) -> List[str]:
        """Load the model, and return its answers, without the spaces around them."""
        requests, answers, unfinished = self._requests, [], 0
        engine = Engine.load(self._job, self._builder, self._options, requests)
        with closing(engine), Progress("Answer", len(requests), lines=_PROGRESS_LINES) as progress:
            for prompt, tokens in engine.stream(requests, self._options.batch_size):
                result = result_of(prompt, tokens)
                answers.append(result.text.strip())
                unfinished += result.finish_reason == "length"
                progress.show(len(answers))
        if unfinished:
            warn(
                f"{unfinished:,} of {counted(len(answers), 'answer')} ran out of tokens. Raise "
                "--max_new_tokens, or give --stop for a model that was not taught to end."
            )
        return answers
