"""Whatever shares the engine with it, a request gets the result that it would get alone."""

from contextlib import closing
from dataclasses import replace
from random import Random

import pytest
import tiny_models
import torch

import podtune
from podtune.generation.engine import Engine
from podtune.generation.request import Options
from podtune.generation.text import result_of
from podtune.job import Job
from podtune.model_files.tiny import byte_tokenizer
from podtune.programs.generation import GenerationProgram
from podtune.settings import GenerateSettings

POISON = 50 * "#"
CASES = [
    ("Hi,", {"max_new_tokens": 9}),
    ("A prompt of several more bytes", {"temperature": 1.5, "seed": 1, "max_new_tokens": 7}),
    ("Hi,", {"temperature": 0.8, "top_k": 20, "seed": 2, "repetition_penalty": 2.0}),
    ("abab", {"num_beams": 2, "no_repeat_ngram_size": 2, "max_new_tokens": 8}),
    ("The third way", {"num_beams": 3, "length_penalty": 2.0}),
    ("", {"num_beams": 2, "temperature": 2.0, "seed": 3}),
    ("z", {"max_new_tokens": 1}),
]
GREEDY, SAMPLED, PENALISED, TWO_BEAMS, THREE_BEAMS, *_ = range(len(CASES))


def save_poisoned(family, folder):
    """Save a model whose logits are not finite after `POISON`."""
    if family == "bart":  # Its head is tied, so the NaN goes to a late position of the source.
        tokenizer = byte_tokenizer(for_encoder=True)
        model = tiny_models.build(family, vocab_size=len(tokenizer))
        for name, parameter in model.named_parameters():
            if "encoder_attn." in name and name.endswith("weight"):
                parameter.data *= 2  # Enough for the source to matter.
        model.model.encoder.embed_positions.weight.data[-20] = torch.nan
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder
    model = tiny_models.build(family)
    model.transformer.wte.weight.data[ord(POISON[0])] = torch.nan
    model.lm_head.bias.data[ord(POISON[0])] = -1000
    return tiny_models.save(model, folder)


class Bench:
    """An engine with four slots on each copy of the model, and each case's result when alone."""

    def __init__(self, model):
        self.model, self.engine = model, model._engine
        self.alone = [model.generate(prompt, **options)[0] for prompt, options in CASES]

    def submit(self, prompt, options):
        [request] = self.model._builder.build([prompt], replace(self.model._options, **options))
        return self.engine.submit(request)

    def start(self, case):
        return case, self.submit(*CASES[case])

    def steps(self, count):
        for _ in range(count):
            self.engine.step()

    def finish(self, started):
        self.steps(12 * len(started))
        for case, continuation in started:
            assert continuation.is_done and continuation.error is None
            self.check_start(case, continuation)
            found, alone = result_of("", continuation.tokens), self.alone[case]
            assert (found.token_ids, found.text) == (alone.token_ids, alone.text)
            assert found.finish_reason == alone.finish_reason

    def check_start(self, case, continuation):
        tokens, alone = continuation.tokens, self.alone[case]
        assert [token.id for token in tokens] == alone.token_ids[: len(tokens)]
        assert [t.logprob for t in tokens] == pytest.approx(alone.logprobs[: len(tokens)], abs=1e-4)


@pytest.fixture(
    scope="module",
    params=[("gptj", 1, "cpu"), ("gptj", 2, "cpu"), ("bart", 2, "cpu"), ("bart", 1, "ipu_model")],
    ids=lambda layout: "-".join(map(str, layout)),
)
def bench(request, tmp_path_factory):
    family, dp, device = request.param
    folder = save_poisoned(family, tmp_path_factory.mktemp("engine"))
    options = {"dp": dp, "batch_size": 4 * dp, "max_new_tokens": 6, "num_beams": 1}
    with podtune.load(folder, device=device, precision="float32", **options) as model:
        yield Bench(model)


def test_requests_with_other_options_and_beams_join_a_running_batch(bench):
    started = [bench.start(GREEDY)]
    for case in (SAMPLED, TWO_BEAMS):
        bench.steps(2)
        started.append(bench.start(case))
    bench.steps(2)
    assert len(bench.engine._running) == 3
    bench.finish([*started, bench.start(THREE_BEAMS), bench.start(PENALISED)])


def test_a_cancelled_search_leaves_its_neighbour_and_its_successor_unharmed(bench):
    neighbour, (_, cancelled) = bench.start(GREEDY), bench.start(THREE_BEAMS)
    bench.steps(3)
    bench.engine.cancel(cancelled)
    kept = list(cancelled.tokens)
    bench.finish([neighbour, bench.start(TWO_BEAMS), bench.start(SAMPLED)])
    assert (list(cancelled.tokens), cancelled.is_done, cancelled.error) == (kept, True, None)


def test_logits_that_are_not_finite_harm_no_neighbour_and_no_later_user_of_the_slot(bench):
    neighbour, failed = bench.start(GREEDY), bench.submit(POISON, {"num_beams": 3})
    bench.finish([neighbour])
    assert failed.is_done and "not finite" in str(failed.error)
    with pytest.raises(podtune.RunError, match="not finite"):
        bench.model.generate([POISON, "a"])  # Now the first slot, which padding rows name.
    bench.finish([bench.start(case) for case in range(len(CASES))])


@pytest.mark.parametrize("seed", range(2))
def test_random_submits_steps_and_cancels(bench, seed):
    random, started, cancelled = Random(seed), [], []
    for _ in range(60):
        action = random.random()
        if action < 0.2:
            started.append(bench.start(random.randrange(len(CASES))))
        elif action < 0.25:
            bench.submit(POISON, {"num_beams": random.randint(1, 4)})
        elif action < 0.35 and (live := [each for each in started if not each[1].is_done]):
            cancelled.append(random.choice(live))
            started.remove(cancelled[-1])
            bench.engine.cancel(cancelled[-1][1])
        else:
            bench.steps(1)
    assert started and cancelled
    bench.finish(started)
    for each in cancelled:
        bench.check_start(*each)
    assert sum(map(len, bench.engine._slots._free)) == len(bench.engine._slots)


@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_a_cache_may_hold_fewer_positions_than_the_model_has(model_folder, device):
    where = {"model": str(model_folder("gptj")), "device": device, "precision": "float32"}
    options = {"num_beams": 2, "max_new_tokens": 8}
    with podtune.load(**where, **options) as model:
        [expected] = model.generate("Hi,")
        requests = model._builder.build(["Hi,"], Options(**options))
    job = Job.open(GenerateSettings(**where))
    program = job.load(lambda: GenerationProgram(job.config, job.device, slots=2, capacity=10))
    with closing(Engine(program)) as engine:
        [found] = [result_of(*output) for output in engine.stream(requests, 1)]
    assert (found.token_ids, len(found.token_ids)) == (expected.token_ids, 8)
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
