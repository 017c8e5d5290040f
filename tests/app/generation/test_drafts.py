"""A draft changes how many steps a text takes, and nothing else."""

import itertools
from collections import Counter

import numpy as np
import pytest
import tiny_models
import torch
from generation_rules import rules

import podtune
from podtune.generation.drafts import NgramDrafter, Wish
from podtune.generation.request import Request
from podtune.generation.running import Running
from podtune.generation.text import Continuation
from podtune.programs.generation import GenerationProgram

PROMPT = "one two three, one two three, one two"
EXACT = {"precision": "float32", "max_new_tokens": 20}


def assert_same(found, expected):
    for ours, theirs in zip(found, expected):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert ours.finish_reason == theirs.finish_reason
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert len(found) == len(expected)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model alone, and as its own draft."""
    model = tiny_models.build("mistral")
    model.lm_head.weight.data[128:] = 0  # So that each token spells one character.
    folder = tiny_models.save(model, tmp_path_factory.mktemp("drafted"))
    with podtune.load(folder, **EXACT) as alone:  # noqa: SIM117
        with podtune.load(folder, draft_model=folder, draft_tokens=5, **EXACT) as drafted:
            yield alone, drafted


def count_steps(model, monkeypatch):
    steps, extend = [], GenerationProgram.extend

    def counting(program, rows):
        steps.extend([len(rows)] * (program is model._engine._program))
        return extend(program, rows)

    monkeypatch.setattr(GenerationProgram, "extend", counting)
    return steps


def test_right_guesses_save_steps(pair, monkeypatch):
    alone, drafted = pair
    steps = count_steps(drafted, monkeypatch)
    assert_same(drafted.generate(PROMPT), alone.generate(PROMPT))
    assert steps == [1, 6, 6, 6, 1]


@pytest.mark.parametrize("penalty", [1.0, 1.7])
@pytest.mark.parametrize("end", range(7))
def test_nothing_is_kept_after_an_end_within_a_guess(pair, end, penalty):
    options = {"repetition_penalty": penalty}
    [whole] = pair[0].generate(PROMPT, **options)
    for ending in ({"max_new_tokens": end + 1}, {"stop": whole.text[end]}):
        expected, found = (model.generate(PROMPT, **options, **ending) for model in pair)
        assert_same(found, expected)
        assert "".join(pair[1].stream(PROMPT, **options, **ending)) == expected[0].text


@pytest.mark.parametrize("end", range(7))
def test_each_greedy_token_as_the_end(pair, end, monkeypatch):
    ids = pair[0].generate(PROMPT)[0].token_ids
    for model in pair:
        limits = model._builder._limits._replace(eos_ids=[ids[end]])
        monkeypatch.setattr(model._builder, "_limits", limits)
    expected, found = (model.generate(PROMPT) for model in pair)
    assert_same(found, expected)
    assert (found[0].token_ids, found[0].finish_reason) == (ids[: ids.index(ids[end]) + 1], "eos")


@pytest.mark.parametrize(
    "family, layout",
    [("llama", {"tp": 2, "dp": 2}), ("gptj", {"device": "ipu_model"}), ("t5", {"tp": 2})],
    ids=str,
)
def test_poor_drafts_change_no_token(family, layout, model_folder, tmp_path):
    poor = tiny_models.build(family)
    torch.manual_seed(0)
    for parameter in poor.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape)
    prompts, found = [PROMPT, "a", "abababababab"], []
    for draft in ({}, {"draft": "ngram"}, {"draft_model": tiny_models.save(poor, tmp_path)}):
        with podtune.load(
            model_folder(family), batch_size=4, max_context=60, **EXACT, **layout, **draft
        ) as model:
            sampled = model.generate(prompts, temperature=0.5, top_k=3)
            found.append(model.generate(prompts) + sampled + model.generate("a", num_beams=2))
            assert model._engine.occupancy == (0, 0, 4)
    assert_same(found[1], found[0])
    assert_same(found[2], found[0])


def test_samples_have_the_large_models_frequencies_whatever_is_guessed():
    random, count = np.random.default_rng(0), 20_000
    logits = random.normal(size=(5, 5)).astype(np.float32)  # After each token.
    own, seen = rules([0], temperature=1.0, top_k=3, max_new_tokens=2), Counter()
    for seed in range(count):
        continuation, guess = Continuation(), seed % 2
        running = Running(Request("", [0], own, (seed,)), continuation, [0])
        if not running.check([guess], logits[[0, guess]]):
            running.advance({0: logits[running.tokens[0]]})
        seen[tuple(token.id for token in continuation.tokens)] += 1
    weights = np.exp(logits) * (logits >= np.sort(logits)[:, -3, None])
    chances = weights / weights.sum(1, keepdims=True)
    for first, second in itertools.product(range(5), repeat=2):
        chance = chances[0, first] * chances[first, second]
        assert abs(seen[first, second] / count - chance) <= 4 * np.sqrt(chance / count)


@pytest.mark.parametrize(
    "source, text, guess",
    [
        ("", "abcdefghijkl abcde", "fghijkl"),
        ("", "abcdefghijkl abc", "def"),
        ("", "abcdefghijkl ab", ""),
        ("", "abcdeX bcdeY abcde", "X bcdeY"),
        ("", "abababab", "abababa"),
        ("hello there", "hello", " thereh"),
        ("", "a", ""),
    ],
)
def test_a_repeat_is_continued_from_its_longest_match(source, text, guess):
    wish = Wish(list(source.encode()), list(text.encode()), 7)
    assert bytes(NgramDrafter().guess({0: wish})[0]).decode() == guess


def test_unusable_drafts_are_refused(model_folder, tmp_path):
    folder = model_folder("llama")
    with pytest.raises(podtune.InputError, match="only one has an encoder"):
        podtune.load(folder, draft_model=model_folder("t5"))
    with pytest.raises(podtune.InputError, match="draft_tokens does nothing"):
        podtune.load(folder, draft_tokens=3)
    other = tiny_models.save(tiny_models.build("llama"), tmp_path) / "tokenizer.json"
    other.write_text(other.read_text().replace('"a":', '"aa":'))
    with pytest.raises(podtune.InputError, match="Token 97 is 'aa'"):
        podtune.load(folder, draft_model=tmp_path)
