"""Score continuations of contexts, packed into the rows of the scoring program."""

from typing import List, Sequence, Tuple

import numpy as np

from podtune.atomic import digest
from podtune.data.batches import fill_rows, pack
from podtune.data.corpus import Example
from podtune.errors import InputError
from podtune.job import Job
from podtune.programs.scoring import ScoringProgram
from podtune.progress import Progress
from podtune.results import not_finite
from podtune.settings import EvaluateSettings


def score_continuations(
    job: Job, settings: EvaluateSettings, pairs: Sequence[Tuple[List[int], List[int]]]
) -> List[Tuple[float, bool]]:
    """Return each one's log-probability, and whether greedy decoding would give it."""
    if job.cluster.count > 1:
        job.cluster.require_same({"the tasks' texts": digest(pairs)})
    examples = [_example(job, *pair) for pair in pairs]
    lengths = np.array([max(len(part) for part in each if part is not None) for each in examples])
    length = int(lengths.max(initial=settings.row_length(job.config.max_positions)))
    rows, size = pack(lengths, length), max(settings.batch_size, settings.dp)
    job = job.fit("evaluate", sequence_length=length)
    job.announce()

    scores = [(0.0, False)] * len(pairs)
    starts = range(0, len(rows), size)
    sizes = {"micro_batch_size": job.choices.micro_batch_size, "sequence_length": length}
    program = job.load(lambda: ScoringProgram(job.config, job.device, **sizes))
    with program, Progress("Scoring batch", len(starts), lines=5) as progress:
        for done, start in enumerate(starts, 1):
            chosen = [rows[row] for row in range(start, min(start + size, len(rows)))]
            batch = fill_rows(examples, chosen, (size, length))
            losses, hits = program.score(batch)
            if not np.isfinite(losses).all():
                raise not_finite(job.source.name, job.device.precision)
            for row, indices in enumerate(chosen):
                for segment, index in enumerate(indices, 1):
                    own = (batch.segments[row] == segment) & (batch.labels[row] >= 0)
                    loss = float(losses[row, own].sum(dtype=np.float64))
                    scores[index] = -loss, bool(hits[row, own].all())
            progress.show(done)
    return scores


def _example(job: Job, context: List[int], continuation: List[int]) -> Example:
    """A context that is too long loses its start."""
    config, most, tokenizer = job.config, job.max_context, job.source.tokenizer
    if not 0 < len(continuation) <= most:
        raise InputError(
            f"A task's answer after {tokenizer.decode(context[-10:])!r} has {len(continuation):,} "
            f"tokens, but it must have from 1 to {most:,}, which is --max_context."
        )
    if (largest := max(context + continuation)) >= config.vocab_size:
        token = tokenizer.convert_ids_to_tokens(largest)
        raise InputError(f"A task's text holds {token}, which {job.source.name} cannot read.")
    source = np.array(context[-most:], np.int32) if config.encoder else None
    before = [config.decoder_start_id] if config.encoder else context
    ids = np.array([*before, *continuation][-most - 1 :], np.int32)
    return Example(ids[:-1], ids[1:], np.arange(len(ids) - 1)[::-1] < len(continuation), source)
