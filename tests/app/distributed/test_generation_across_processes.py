import json

import pytest
import tiny_models
from cluster_jobs import PODTUNE, STAND_IN

import podtune

PROMPTS = ["A rather longer prompt", "b", "Capital of Peru:"]


def _expected(prompts, **keywords):
    with podtune.load(precision="float32", **keywords) as model:
        return model.generate(prompts)


@pytest.mark.parametrize("layout", [{"dp": 2, "tp": 2}, {"dp": 4}, {"offload": "disk"}])
def test_dp_and_offload_change_no_token(model_folder, tmp_path, layout):
    flags = {"model": model_folder("gptj"), "max_new_tokens": 6, "batch_size": 3}
    results = _expected(PROMPTS, **flags, **layout, scratch_dir=tmp_path / "scratch")
    for result, expected in zip(results, _expected(PROMPTS, **flags)):
        assert result.token_ids == expected.token_ids
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert (tmp_path / "scratch").exists() == ("offload" in layout)


@pytest.mark.slow
def test_the_first_process_reads_standard_input_and_prints(start, model_folder):
    flags = {"model": model_folder("gptj"), "max_new_tokens": 8, "temperature": 1, "batch_size": 2}
    words = [f"--{name}={value}" for name, value in flags.items()]
    words += ["--dp", 2, "--instances", 2, "--device", "cpu", "--precision", "float32", "--json"]
    status, out, err = start(*PODTUNE, "generate", *words).finish("\n".join(PROMPTS))
    assert (status, err) == (0, "")
    tokens = [json.loads(line)["token_ids"] for line in out.splitlines()]
    assert tokens == [result.token_ids for result in _expected(PROMPTS, **flags)]


@pytest.mark.slow
def test_processes_sample_the_same_tokens_and_refuse_a_mismatch(start, tmp_path):
    model = tiny_models.build("gptj")
    end = model.config.eos_token_id
    model.lm_head.bias.data[end] = 60  # At temperature 50, about one draw in 80.
    own = tiny_models.save(model, tmp_path / "own")
    model.transformer.h[-1].mlp.fc_out.weight.data += 1e-3
    other = tiny_models.save(model, tmp_path / "other")
    words = ["--model", own, "--prompt", other, "--tp", 2, "--instances", 2]
    status, out, err = start(*STAND_IN, "sampling", *words).finish()
    assert (status, err) == (0, "")
    first, second = json.loads(out)
    assert first == second

    expected = _expected(list("abcdefgh"), model=own, temperature=50, max_new_tokens=50)
    assert first["tokens"] == [result.token_ids for result in expected]
    assert {result.finish_reason for result in expected} == {"eos", "length"}
    assert first["prompts"].startswith("InputError: The processes differ in the prompts (")
    assert first["weights"].startswith("InputError: The processes differ in the model's weights (")
    assert "differ in top_k (0 on process 0, 1 on process 1)" in first["flags"]
