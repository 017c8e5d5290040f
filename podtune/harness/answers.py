"""Generate the answers to a task's prompts on the `Engine`, by lm-eval's options."""

import itertools
from contextlib import closing
from dataclasses import replace
from typing import Any, Dict, List, Sequence, Tuple

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text  # type: ignore[import-untyped]

from podtune.errors import InputError
from podtune.generation.engine import Engine
from podtune.generation.request import Options, Request, RequestBuilder
from podtune.job import Job
from podtune.progress import Progress
from podtune.settings import EvaluateSettings

#: Options of Transformers' `generate` that mean the same in podtune.
_SHARED = (
    *("temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("min_new_tokens", "num_beams", "length_penalty", "early_stopping"),
)


def generate_answers(
    job: Job, settings: EvaluateSettings, prompts: Sequence[List[int]], asked: Sequence[Any]
) -> List[str]:
    """`asked` has the `generation_kwargs` of each prompt's task."""
    stored = {**job.source.generation_config, "do_sample": False}  # A task decides that.
    job = replace(job, source=replace(job.source, generation_config=stored))
    usual = Options(seed=settings.seed, batch_size=settings.batch_size)
    builder = RequestBuilder(job, usual)
    requests: List[Request] = []
    fitted = (_fit(job, usual, *each) for each in zip(prompts, asked))
    for options, alike in itertools.groupby(fitted, key=lambda each: each[1]):
        requests += builder.build([ids for ids, _ in alike], options, first_number=len(requests))
    beams = max(request.rules.decoding.num_beams for request in requests)

    answers: List[str] = []
    engine = Engine.load(job, builder, replace(usual, num_beams=beams), requests)
    with closing(engine), Progress("Answer", len(requests), lines=5) as progress:
        outputs = engine.stream(requests, max(settings.batch_size, settings.dp))
        for request, (_, tokens) in zip(requests, outputs):
            # Without the prompt, as lm-eval does. Some tokenizers then drop the first space.
            text = job.source.tokenizer.decode([t.id for t in tokens], skip_special_tokens=True)
            answers.append(postprocess_generated_text(text, request.rules.decoding.stop, None))
            progress.show(len(answers))
    return answers


def _fit(job: Job, usual: Options, ids: List[int], asked: Any) -> Tuple[List[int], Options]:
    """Return the end of a prompt that leaves room for its answer, and the answer's options."""
    given: Dict[str, Any] = dict(normalize_gen_kwargs(asked))
    stops, count = tuple(filter(None, given.pop("until"))), given.pop("max_gen_toks")
    if given.pop("do_sample"):
        stored = job.source.generation_config
        given = {"top_k": stored.get("top_k", 50), "top_p": stored.get("top_p", 1.0), **given}
    else:
        given.update(temperature=0.0, top_k=0, top_p=1.0)
    if others := ", ".join(sorted(given.keys() - set(_SHARED))):
        raise InputError(f"A task's generation_kwargs has {others}, which podtune does not follow.")
    room = job.max_context - (0 if job.config.encoder else count)
    if room < 1:
        raise InputError(
            f"A task asks for {count:,} new tokens, which leaves no room for a prompt in a context "
            f"of {job.max_context:,}. Lower its max_gen_toks, or raise --max_context."
        )
    ids = ids[-room:]
    if job.config.encoder:  # lm-eval's own back end lets the answer use the prompt's length too.
        count += len(ids) - 1
    return ids, replace(usual, max_new_tokens=count, stop=stops, **given)
