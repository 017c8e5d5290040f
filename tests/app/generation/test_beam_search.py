"""Beam search beside Transformers', first on its own logits and then through the program."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import tiny_models
import torch
from generation_rules import BYTES, rules

import podtune
from podtune.generation.beams import BeamSearch

CPU = {"device": "cpu", "precision": "float32"}
PROMPTS = ["Hi,", "A prompt of several more bytes", "abab"]


def searched(logits_of, search, prompt):
    """Each step's final tokens."""
    texts, steps = [prompt], []
    while texts:
        final, beams = search.advance(logits_of(texts))
        texts = [[*texts[parent], token] for parent, token in beams]
        steps.append(final)
    return steps


def transformers_tokens(model, ids, **options):
    mask = torch.ones(1, len(ids), dtype=torch.long)
    output = model.generate(torch.tensor([ids]), attention_mask=mask, pad_token_id=0, **options)
    return output[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def small():
    """A vocabulary of 12, so that endings and repeats are frequent, and its next logits."""
    model = tiny_models.build("gptj", vocab_size=12, bos_token_id=1, eos_token_id=1)
    return model, lambda texts: model(torch.tensor(texts)).logits[:, -1].detach().numpy()


CHOICES = {
    "num_beams": [2, 2, 3, 4],
    "length_penalty": [1.0, 2.0, 1.5, 0.0, 0.6, -1.0],
    "early_stopping": [False, True, "never"],
    "max_new_tokens": [4, 9, 12],
    "min_new_tokens": [0, 0, 3],
    "no_repeat_ngram_size": [0, 2, 3],
    "repetition_penalty": [1.0, 1.7],
    "renormalize_logits": [False, True],
}


def test_any_options_give_transformers_tokens(small):
    (model, logits_of), random = small, Random(0)
    for _ in range(100):
        options = {name: random.choice(values) for name, values in CHOICES.items()}
        prompt = random.choices(range(12), k=random.randint(1, 4))
        eos = random.sample(range(12), random.randint(1, 4))
        steps = searched(logits_of, BeamSearch(rules(prompt, eos, **options), [0]), prompt)
        tokens = [token for step in steps for token in step]
        expected = transformers_tokens(model, prompt, eos_token_id=eos, **options)
        assert [token.id for token in tokens] == expected, (prompt, eos, options)
        assert [bool(t.finish_reason) for t in tokens] == [False] * (len(tokens) - 1) + [True]


def test_tokens_are_handed_over_once_every_beam_has_them(small):
    steps = searched(small[1], BeamSearch(rules([3], num_beams=2, max_new_tokens=30), [0]), [3])
    assert sum(map(len, steps)) == 30
    assert sum(map(len, steps[:-1])) > 0


def test_sampled_beams_have_transformers_frequencies(small):
    model, logits_of = small
    options = {"num_beams": 2, "max_new_tokens": 2, "temperature": 3.0, "top_k": 9, "top_p": 0.95}
    draws, shared = 800, rules([3], [1], min_new_tokens=2, **options)
    first, second = logits_of([[3]]), logits_of([[3, token] for token in range(12)])
    ours = Counter()
    for seed in range(draws):
        steps = searched(
            lambda texts: second[[text[1] for text in texts]] if len(texts[0]) > 1 else first,
            BeamSearch(shared, [seed]),
            [3],
        )
        ours[tuple(token.id for step in steps for token in step)] += 1
    torch.manual_seed(0)
    output = model.generate(
        torch.full((draws, 1), 3), do_sample=True, min_new_tokens=2, pad_token_id=0, **options
    )
    theirs = Counter(map(tuple, output[:, 1:].tolist()))
    assert len(theirs) > 10
    for text, total in (ours + theirs).items():
        assert abs(ours[text] - theirs[text]) <= 4 * np.sqrt(total)


def test_an_extreme_length_penalty_picks_the_longest_or_the_shortest(small):
    def length(penalty):
        own = rules([3], [1], num_beams=12, max_new_tokens=9, length_penalty=penalty)
        return sum(map(len, searched(small[1], BeamSearch(own, [0]), [3])))

    assert (length(-1e6), length(1e6)) == (1, 9)


@pytest.mark.parametrize(
    "family, layout",
    [
        *((family, {"tp": 2}) for family in tiny_models.ALL_FAMILIES),
        ("gpt_neo", {"dp": 2}),
        ("gptj", {"tp": 2, "dp": 2, "device": "ipu_model"}),
        ("gpt2", {"offload": "disk"}),
    ],
)
def test_every_family_and_layout_gives_transformers_tokens(model_folder, tmp_path, family, layout):
    options = {"num_beams": 3, "max_new_tokens": 10, "no_repeat_ngram_size": 2}
    reference, where = tiny_models.build(family), {**CPU, **layout, "scratch_dir": tmp_path}
    with podtune.load(model_folder(family), batch_size=2, **options, **where) as model:
        results = model.generate(PROMPTS)
        assert model.generate(PROMPTS[2])[0].token_ids == results[2].token_ids
    for result in results:
        ids = list(result.prompt.encode())
        assert result.token_ids == transformers_tokens(reference, ids, **options)
        logits = reference(torch.tensor([ids + result.token_ids])).logits[0, len(ids) - 1 : -1]
        own = logits.log_softmax(1)[range(len(logits)), result.token_ids]
        assert result.logprobs == pytest.approx(own.tolist(), abs=1e-4)


def test_a_stop_string_ends_a_beam_as_in_transformers(tmp_path):
    reference = tiny_models.build("gptj")
    reference.lm_head.bias.data[list(b"abcd")] += 8
    folder, reasons = tiny_models.save(reference, tmp_path), []
    options = {"num_beams": 3, "max_new_tokens": 8, "length_penalty": 0.5}
    with podtune.load(folder, **options, **CPU) as model:
        for stop in ("ab", "cc", "dd", "ba"):
            [result] = model.generate("Go: ", stop=stop)
            tokens = transformers_tokens(
                reference, list(b"Go: "), stop_strings=[stop], tokenizer=BYTES, **options
            )
            assert (result.token_ids, result.text) == (tokens, BYTES.decode(tokens).split(stop)[0])
            reasons.append(result.finish_reason)
    assert "stop" in reasons


def test_a_wider_search_uses_the_room_that_there_is(model_folder):
    with podtune.load(model_folder("gptj"), batch_size=4, max_new_tokens=4, **CPU) as model:
        with pytest.raises(
            podtune.InputError, match=r"room for 4 beams.*num_beams=5 to podtune.load"
        ):
            model.generate("a", num_beams=5)
        with pytest.raises(podtune.InputError, match="at most 256"):
            model.generate("a", num_beams=10**6)
        results = model.generate(PROMPTS, num_beams=4)
    for result in results:
        ids, options = list(result.prompt.encode()), {"num_beams": 4, "max_new_tokens": 4}
        assert result.token_ids == transformers_tokens(tiny_models.build("gptj"), ids, **options)
