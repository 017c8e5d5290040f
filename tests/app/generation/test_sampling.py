import numpy as np
import pytest
import torch
import transformers
from generation_rules import rules
from hypothesis import given, settings
from hypothesis import strategies as st

from podtune.errors import RunError
from podtune.generation.sampling import Sampler, top_ids, top_k_top_p

SIZE = 12
EOS = 3
PROMPT = [1, 5, 5, 7, 5]


def sampler(seed=0, **options):
    return Sampler(rules(PROMPT, [EOS], **options), [seed])


def choose(search, logits):
    [token] = search.advance([logits]).final
    return token


def random_logits(seed, size=SIZE):
    logits = np.random.default_rng(seed).normal(0, 1.5, size).astype(np.float32)
    logits.flags.writeable = False
    return logits


def reference(logits, history, **options):
    """The distribution that Transformers' processors give, in the order of its `generate`."""
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]),
        transformers.NoRepeatNGramLogitsProcessor(options["no_repeat_ngram_size"] or 1000),
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), options["min_new_tokens"], EOS),
        transformers.TemperatureLogitsWarper(options["temperature"] or 1.0),
        transformers.TopKLogitsWarper(options["top_k"] or len(logits)),
        transformers.TopPLogitsWarper(options["top_p"]),
    ]
    scores = torch.tensor(logits)[None]
    for processor in processors:
        scores = processor(torch.tensor([history]), scores)
    return scores[0].softmax(0).numpy()


DECODING = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.0, 0.3, 1.0, 4.0]),
        "top_k": st.sampled_from([0, 1, 4, 100]),
        "top_p": st.sampled_from([1.0, 0.01, 0.5, 0.9]),
        "repetition_penalty": st.sampled_from([1.0, 0.7, 2.5]),
        "no_repeat_ngram_size": st.integers(0, 3),
        "min_new_tokens": st.integers(0, 6),
    }
)


@settings(max_examples=80)
@given(DECODING, st.integers(0, 1000), st.sampled_from([SIZE, 1300]))
def test_each_step_follows_transformers(options, seed, size):
    own_rules = rules(PROMPT, [EOS], **options)
    ours, draft = Sampler(own_rules, [seed]), own_rules.initial
    for step in range(7):
        logits = random_logits([seed, step], size)
        expected = reference(logits, draft.ids.tolist(), **options)
        if options["temperature"]:
            scores = top_k_top_p(own_rules.apply(draft, logits), own_rules.decoding)
            tempered = torch.tensor(scores) / options["temperature"]
            np.testing.assert_allclose(tempered.softmax(0), expected, atol=1e-5)
        token = choose(ours, logits)
        assert expected[token.id] > 0 if options["temperature"] else token.id == expected.argmax()
        own = torch.tensor(logits).log_softmax(0)[token.id].item()
        assert token.logprob == pytest.approx(own, abs=1e-5)
        draft = own_rules.extend(draft, token)


@pytest.mark.parametrize(
    "values", [(2.0, 8, 0.9, 1.5, 2, 1), (0.7, 0, 1.0, 1.0, 0, 0)], ids=["filtered", "plain"]
)
def test_frequencies_fit_the_distribution(values):
    names = "temperature top_k top_p repetition_penalty no_repeat_ngram_size min_new_tokens"
    options = dict(zip(names.split(), values))
    logits, draws, shared = random_logits(0), 3000, rules(PROMPT, [EOS], **options)
    expected = reference(logits, PROMPT, **options)
    ids = [choose(Sampler(shared, [seed]), logits).id for seed in range(draws)]
    errors = np.abs(np.bincount(ids, minlength=SIZE) / draws - expected)
    assert (errors <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


def test_frequencies_fit_across_a_large_vocabulary():
    logits, draws = random_logits(0, 600), 3000
    logits = logits + np.linspace(0, 2, 600, dtype=np.float32)
    ours = Sampler(rules(PROMPT, temperature=1), [0])
    ids = np.array([choose(ours, logits).id for _ in range(draws)])
    probabilities = torch.tensor(logits).softmax(0).numpy()
    for bins in (np.arange(600) // 50, np.arange(600) % 12):
        expected, seen = np.bincount(bins, probabilities), np.bincount(bins[ids], minlength=12)
        assert (np.abs(seen / draws - expected) <= 4 * np.sqrt(expected / draws)).all()


def test_rounding_in_the_logits_does_not_change_what_a_seed_draws():
    logits = random_logits(0, 50_000)
    rounded = logits + 1e-3 * random_logits(1, 50_000)
    first, second = (sampler(temperature=1, top_p=0.95) for _ in range(2))
    assert all(choose(first, logits).id == choose(second, rounded).id for _ in range(60))


@given(st.integers(0, 1000), st.integers(1, 2000), st.integers(1, 12), st.floats(0, 1))
def test_the_highest_are_those_of_a_full_sort(seed, size, count, share_banned):
    scores = random_logits(seed, size).round(1)
    scores[np.random.default_rng(seed).random(size) < share_banned] = -np.inf
    expected = [i for i in np.argsort(-scores, kind="stable") if np.isfinite(scores[i])]
    assert top_ids(scores, count).tolist() == expected[:count]


def test_ties_at_the_edge_of_top_p_are_not_all_kept():
    flat = sampler(temperature=1, top_p=0.3)
    assert len({choose(flat, np.zeros(SIZE, np.float32)).id for _ in range(200)}) == 4


def test_ids_beyond_the_tokenizer_are_never_sampled():
    logits = np.arange(SIZE, dtype=np.float32)
    hot = sampler(undecodable=[9, 10, 11], temperature=100, top_k=5)
    assert {choose(hot, logits).id for _ in range(300)} == {4, 5, 6, 7, 8}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-320},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1e-30, "top_p": 0.5, "repetition_penalty": 1e300},
    ],
)
def test_extreme_settings_are_greedy(options):
    logits = random_logits(0)
    assert logits.argmax() not in PROMPT
    assert choose(sampler(**options), logits).id == logits.argmax()


def test_a_token_comes_even_when_all_are_banned():
    logits, ours = random_logits(0), sampler(no_repeat_ngram_size=1, min_new_tokens=99)
    ids = [choose(ours, logits).id for _ in range(9)]
    assert sorted({*ids[:8], *PROMPT, EOS}) == list(range(SIZE))
    assert ids[8] == logits.argmax()


@pytest.mark.parametrize(
    "favourite, options, reasons",
    [
        (EOS, {"max_new_tokens": 1}, ["eos"]),
        (EOS, {"min_new_tokens": 2}, [None, None, "eos"]),
        (EOS, {"min_length": len(PROMPT) + 1}, [None, "eos"]),
        (EOS, {"min_length": 50, "min_new_tokens": 0}, ["eos"]),
        (0, {"max_new_tokens": 2, "max_length": 1}, [None, "length"]),
        (0, {"max_new_tokens": 2, "forced_last": (EOS,)}, [None, "length"]),
        (0, {"max_new_tokens": None, "max_length": len(PROMPT) + 1}, ["length"]),
        (0, {"max_new_tokens": None}, [None] * 127 + ["length"]),
        (EOS, {"max_new_tokens": None, "min_new_tokens": 130}, [None] * 129 + ["length"]),
        (0, {"capacity": len(PROMPT) + 3}, [None, None, "length"]),
        (10, {"max_new_tokens": 2, "stop": ["\n\n"]}, [None, "stop"]),
    ],
)
def test_finish_reasons(favourite, options, reasons):
    ours = sampler(**options)
    logits = np.eye(SIZE, dtype=np.float32)[favourite]
    assert [choose(ours, logits).finish_reason for _ in reasons] == reasons


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_stop_the_run(value):
    logits = random_logits(0).copy()
    logits[4] = value
    with pytest.raises(RunError, match="--precision float32"):
        choose(sampler(), logits)
