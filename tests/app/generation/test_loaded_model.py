import inspect
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch
from safetensors.torch import load_file

import podtune
from podtune.errors import InputError, RunError
from podtune.generation.request import OPTION_NAMES

SHORT, LONG = "Hi,", "A prompt that has exactly forty bytes, !"
PROMPTS = [SHORT, LONG, "", "naïve 語"]
CPU = {"device": "cpu", "precision": "float32"}


def ids_of(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module", params=tiny_models.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_folder, family):
    with podtune.load(model_folder(family), tp=2, batch_size=3, max_new_tokens=12, **CPU) as model:
        yield model


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_greedy_decoding_equals_transformers(model_folder, greedy_reference, family, device, tp):
    options = {"tp": tp, "device": device, "precision": "float32", "batch_size": 2}
    with podtune.load(model_folder(family), **options) as model:
        results = model.generate(PROMPTS, max_new_tokens=10)
    reference = tiny_models.build(family)
    assert [result.prompt for result in results] == PROMPTS
    for result in results:
        ids = list(result.prompt.encode()) or [tiny_models.EOS]
        tokens, logprobs = greedy_reference(reference, ids, max_new_tokens=10)
        assert result.token_ids == tokens
        assert result.logprobs == pytest.approx(logprobs, abs=1e-4)
        assert result.text == tiny_models.tokenizer().decode(tokens, skip_special_tokens=True)


def test_neighbours_change_nothing(model):
    [short], [long] = ids_of(model.generate([SHORT])), ids_of(model.generate([LONG]))
    assert ids_of(model.generate([SHORT, LONG])) == [short, long]
    assert ids_of(model.generate([LONG, SHORT])) == [long, short]
    assert ids_of(model.generate([LONG, SHORT], batch_size=1)) == [long, short]


def test_a_seed_gives_the_same_text_at_any_batch_size(model):
    def sample(**options):
        return ids_of(model.generate([SHORT, SHORT, LONG, SHORT], temperature=1, **options))

    samples = sample(seed=1)
    assert sample(seed=1, batch_size=1) == sample(seed=1, batch_size=2) == samples
    assert samples[0] != samples[1]
    assert sample(seed=2) != samples


def test_repetition_penalty_equals_transformers(model, greedy_reference, family):
    options = {"repetition_penalty": 3.0, "max_new_tokens": 20}
    tokens, logprobs = greedy_reference(tiny_models.build(family), list(LONG.encode()), **options)
    [result] = model.generate(LONG, **options)
    assert result.token_ids == tokens
    assert result.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("length", [55, 63])
def test_generation_ends_at_the_models_limit(model, greedy_reference, family, length):
    prompt = (2 * LONG)[:length]
    [result] = model.generate([prompt], max_new_tokens=100)
    tokens, _ = greedy_reference(tiny_models.build(family), list(prompt.encode()), max_length=64)
    assert (result.token_ids, result.finish_reason) == (tokens, "length")


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        (["a", 64 * "a"], {}, "Prompt 2 has 64 tokens.* 64"),
        (b"a", {}, "must be text, not bytes"),
        (["a"], {"stop": ["b", ""]}, "stop must be text that is not empty"),
        ([None], {}, "must be text, not NoneType"),
        (["\udcff"], {}, "UTF-8"),
        (["a"], {"temprature": 1}, "Did you mean temperature"),
        (["a"], {"top_p": 0}, "top_p"),
        (["a"], {"tp": 2}, "no keyword tp"),
    ],
)
def test_bad_input_leaves_the_model_usable(model, prompts, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompts, **options)
    assert model.generate([]) == []
    assert len(model.generate("a", max_new_tokens=1)) == 1


def test_the_end_of_text_token_ends_the_text(tmp_path):
    eager_to_stop = tiny_models.build("gptj")
    eager_to_stop.lm_head.bias.data[tiny_models.EOS] = 30
    with podtune.load(tiny_models.save(eager_to_stop, tmp_path), **CPU) as model:
        [at_once] = model.generate([SHORT])
        [later] = model.generate([SHORT], min_new_tokens=3)
    assert (at_once.text, at_once.token_ids, at_once.finish_reason) == ("", [256], "eos")
    assert (later.token_ids.index(256), later.finish_reason) == (3, "eos")
    with pytest.raises(RunError, match="closed"):
        model.generate([SHORT])


def test_padding_and_unused_rows_are_never_sampled(tmp_path):
    folder = tiny_models.save(tiny_models.build("gptj", vocab_size=301), tmp_path)
    with podtune.load(folder, tp=4, batch_size=32, **CPU) as model:
        results = model.generate(64 * ["a"], temperature=1000, min_new_tokens=60)
    assert {token for ids in ids_of(results) for token in ids[:60]} == set(range(256))


def test_stale_buffers_leave_the_output_unchanged(model, model_folder, family, tmp_path):
    folder = shutil.copytree(model_folder(family), tmp_path / "old")
    (folder / "model.safetensors").unlink()
    tensors = load_file(model_folder(family) / "model.safetensors")
    attention = {"gptj": "attn", "gpt_neo": "attn.attention"}[family]
    for layer in range(2):
        tensors[f"transformer.h.{layer}.{attention}.bias"] = torch.zeros(1, 1, 64, 64)
        tensors[f"transformer.h.{layer}.{attention}.masked_bias"] = torch.tensor(-1e9)
    torch.save(tensors, folder / "pytorch_model.bin")
    with podtune.load(folder, tp=2, batch_size=3, max_new_tokens=12, **CPU) as old:
        assert old.generate([LONG]) == model.generate([LONG])


def test_generate_names_and_documents_every_keyword(model):
    names = {*OPTION_NAMES, "prompt_format"}
    parameters = inspect.signature(model.generate).parameters.values()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == names
    assert all(f"{name}: " in model.generate.__doc__ for name in names)


def test_threads_may_share_a_model(model):
    expected = [model.generate(prompt) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        found = list(threads.map(model.generate, PROMPTS))
    for [ours], [alone] in zip(found, expected):  # They share steps, and so round otherwise.
        assert (ours.text, ours.token_ids) == (alone.text, alone.token_ids)
        assert ours.logprobs == pytest.approx(alone.logprobs, abs=1e-5)
