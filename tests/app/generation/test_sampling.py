import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from podtune.errors import RunError
from podtune.generation.sampling import Limits, Sampler
from podtune.settings import DecodingSettings

SIZE = 12
EOS = 3
PROMPT = [1, 5, 5, 7]


def sampler(seed=0, decodable=SIZE, max_positions=10**6, **decoding):
    settings = DecodingSettings(**{"max_new_tokens": 10**6, **decoding})
    return Sampler(PROMPT, settings, Limits(max_positions, [EOS], np.arange(decodable)), [seed])


def random_logits(seed):
    logits = np.random.default_rng(seed).normal(0, 1.5, SIZE).astype(np.float32)
    logits.flags.writeable = False
    return logits


def reference(logits, history, temperature, top_k, top_p, repetition_penalty, min_new_tokens):
    """The distribution that Transformers' processors give, in the order of its `generate`."""
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), min_new_tokens, EOS),
            transformers.TemperatureLogitsWarper(temperature or 1.0),
            transformers.TopKLogitsWarper(top_k or SIZE),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    return processors(torch.tensor([history]), torch.tensor(logits)[None])[0].softmax(0).numpy()


DECODING = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.0, 0.3, 1.0, 4.0]),
        "top_k": st.sampled_from([0, 1, 4, 100]),
        "top_p": st.sampled_from([1.0, 0.01, 0.5, 0.9]),
        "repetition_penalty": st.sampled_from([1.0, 0.7, 2.5]),
        "min_new_tokens": st.integers(0, 6),
    }
)


@given(DECODING, st.integers(0, 1000))
def test_each_step_follows_transformers(decoding, seed):
    ours, history = sampler(seed, **decoding), list(PROMPT)
    for step in range(10):
        logits = random_logits([seed, step])
        expected = reference(logits, history, **decoding)
        if decoding["temperature"]:
            ids, probabilities = ours._distribution(ours._penalise(logits))
            np.testing.assert_allclose(np.bincount(ids, probabilities, SIZE), expected, atol=1e-5)
        token = ours.choose(logits)
        assert expected[token.id] > 0 if decoding["temperature"] else token.id == expected.argmax()
        own = torch.tensor(logits).log_softmax(0)[token.id].item()
        assert token.logprob == pytest.approx(own, abs=1e-5)
        history.append(token.id)


def test_frequencies_fit_the_distribution():
    decoding = {"temperature": 2.0, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.5}
    logits, draws = random_logits(0), 3000
    expected = reference(logits, PROMPT, min_new_tokens=1, **decoding)
    ids = [sampler(seed, min_new_tokens=1, **decoding).choose(logits).id for seed in range(draws)]
    errors = np.abs(np.bincount(ids, minlength=SIZE) / draws - expected)
    assert (errors <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


def test_ties_at_the_edge_of_top_p_are_not_all_kept():
    flat = sampler(temperature=1, top_p=0.3)
    assert len({flat.choose(np.zeros(SIZE, np.float32)).id for _ in range(200)}) == 4


def test_ids_beyond_the_tokenizer_are_never_sampled():
    logits = np.arange(SIZE, dtype=np.float32)
    hot = sampler(decodable=9, temperature=100, top_k=5)
    assert {hot.choose(logits).id for _ in range(300)} == {4, 5, 6, 7, 8}


def test_a_temperature_near_zero_is_greedy():
    logits = random_logits(0)
    assert sampler(temperature=1e-30).choose(logits).id == logits.argmax()


@pytest.mark.parametrize(
    "favourite, options, reasons",
    [
        (EOS, {"max_new_tokens": 1}, ["eos"]),
        (EOS, {"min_new_tokens": 2}, [None, None, "eos"]),
        (0, {"max_new_tokens": 2}, [None, "length"]),
        (0, {"max_positions": len(PROMPT) + 3}, [None, None, "length"]),
    ],
)
def test_finish_reasons(favourite, options, reasons):
    ours = sampler(**options)
    logits = np.eye(SIZE, dtype=np.float32)[favourite]
    assert [ours.choose(logits).finish_reason for _ in reasons] == reasons


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_stop_the_run(value):
    logits = random_logits(0).copy()
    logits[4] = value
    with pytest.raises(RunError, match="--precision float32"):
        sampler().choose(logits)
