"""A loaded model's streams, scores, several samples and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_models
import torch
from generation_rules import rules

import podtune
from podtune.generation.request import Options
from podtune.generation.sampling import Sampler
from podtune.programs.generation import GenerationProgram

LONG = "The quick brown fox jumps over the lazy dog. " * 4


@pytest.fixture(scope="module")
def reference():
    return tiny_models.build("qwen3", max_position_embeddings=512)


@pytest.fixture(scope="module")
def model(reference, tmp_path_factory):
    folder = tiny_models.save(reference, tmp_path_factory.mktemp("loaded"))
    with podtune.load(folder, precision="float32", max_new_tokens=12, tp=2) as loaded:
        yield loaded


def logprobs_of(logits, ids):
    return logits.log_softmax(-1)[range(len(ids)), ids].detach()


@pytest.mark.parametrize("prompt", ["a", "Sixteen letters!", LONG], ids=len)
def test_scores_are_those_of_transformers(model, reference, prompt):
    texts = ["b", " and then", LONG, " and then"]
    expected = []
    for text in texts:
        logits = reference(torch.tensor([list((prompt + text).encode())])).logits[0]
        expected.append(logprobs_of(logits[len(prompt) - 1 : -1], list(text.encode())).sum().item())
    assert model.score(prompt, texts) == pytest.approx(expected, abs=1e-3)
    assert model.score(prompt, "b") == pytest.approx(expected[:1], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_an_encoder_decoder_scores_its_targets(model_folder, device):
    reference, source, text = tiny_models.build("t5"), "A source", "A target of some twenty bytes"
    target = torch.tensor([[tiny_models.EOS, *text.encode()]])
    logits = reference(torch.tensor([list(source.encode())]), decoder_input_ids=target).logits[0]
    with podtune.load(model_folder("t5"), device=device, precision="float32", max_context=64) as t5:
        expected = logprobs_of(logits[:-1], list(text.encode())).sum().item()
        assert t5.score(source, [text, text]) == pytest.approx([expected] * 2, abs=1e-3)


def test_a_whole_prompt_is_scored_with_its_alternatives(model, reference):
    ids = list(LONG.encode())
    [request] = model._builder.build([ids], Options(top_logprobs=3, max_new_tokens=1))
    [tokens] = [list(t) for _, t in model._engine.stream([request._replace(scores_from=1)], 1)]
    best = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach().topk(3)
    assert [token.id for token in tokens] == [*ids[1:], best.indices[-1, 0]]
    found = np.array([token.alternatives for token in tokens])
    np.testing.assert_allclose(found[..., 1], best.values, atol=1e-4)
    np.testing.assert_array_equal(found[:, 0, 0], best.indices[:, 0])


def test_what_cannot_be_scored_is_named(model):
    assert model.score("a" * 500, "b" * 12)[0] < 0  # It fills the context.
    for texts, message in [([""], "no tokens"), (["a", 3], "2 must be text"), ("a" * 10**6, "512")]:
        with pytest.raises(podtune.InputError, match=message):
            model.score("a", texts)
    with pytest.raises(podtune.InputError, match="holds 257"):
        model.generate([[1, 257]])


def test_a_stream_comes_in_pieces_and_stops_when_closed(model):
    options = {"regex": "[a-z]{40}", "max_new_tokens": 50}
    assert list(model.stream("Hi", **options)) == list(model.generate("Hi", **options)[0].text)
    pieces = model.stream("Hi", **options)
    next(pieces)
    assert model._engine.occupancy.running == 1
    pieces.close()
    assert model._engine.occupancy == (0, 0, 8)
    with pytest.raises(podtune.InputError, match="no keyword temprature"):
        model.stream("Hi", temprature=1)


def test_a_stream_is_kept_from_the_callers_modes(model):
    expected, pieces = model.generate(LONG)[0].text, model.stream(LONG)
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert "".join(pieces) == expected


def test_samples_and_seeds(model):
    def draw(**options):
        return [tuple(r.token_ids) for r in model.generate([LONG, "b"], temperature=1.0, **options)]

    several = draw(num_return_sequences=3)
    assert len(set(several)) == 6 and several[::3] == draw() == draw(seed=42)
    assert draw(seed=None) != draw(seed=None)
    with pytest.raises(podtune.InputError, match="runners-up"):
        model.generate("a", num_return_sequences=2, num_beams=2)


def test_samples_of_one_prompt_read_it_once(model, monkeypatch):
    read, extend = [], GenerationProgram.extend

    def counting(program, rows):
        read.extend(len(row.tokens) for row in rows)
        return extend(program, rows)

    monkeypatch.setattr(GenerationProgram, "extend", counting)
    model.generate("#" * 195, num_return_sequences=4, temperature=1.0, max_new_tokens=1)
    assert sum(read) == 195 + 3 * (195 % 16)


def test_threads_are_batched_together(model, monkeypatch):
    prompts, options = [f"Thread {n}" for n in range(4)], {"min_new_tokens": 12}
    expected = [model.generate(prompt, **options)[0].token_ids for prompt in prompts]
    sizes, extend, everyone = [], GenerationProgram.extend, threading.Event()

    def patient(program, rows):
        while not everyone.wait(0.001) and sum(model._engine.occupancy[:2]) < len(prompts):
            pass
        everyone.set()
        sizes.append(len(rows))
        return extend(program, rows)

    monkeypatch.setattr(GenerationProgram, "extend", patient)
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(lambda prompt: model.generate(prompt, **options)[0], prompts))
    assert [result.token_ids for result in results] == expected
    assert max(sizes) == 4 and len(sizes) <= 13


def test_openais_penalties_count_only_new_tokens():
    own = rules([0, 0], presence_penalty=0.5, frequency_penalty=1.0, logit_bias=((3, 2.0),))
    sampler, logits = Sampler(own, (0,)), np.array([10, 7.8, 6.9, 3.6], np.float32)
    chosen = [sampler.advance([logits]).final[0].id for _ in range(7)]
    assert chosen == [0, 0, 1, 0, 2, 0, 1]
