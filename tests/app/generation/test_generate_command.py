import io
import json
import sys

import pytest
import tiny_models

import podtune
from podtune.cli import main
from podtune.programs.generation import GenerationProgram


@pytest.fixture
def generate(model_folder, capsys):
    def run(*flags, model=None):
        model = model or model_folder("gptj")
        capsys.readouterr()
        common = ["--model", model, "--precision", "float32", "--max_new_tokens", 4]
        status = main(["generate", *map(str, [*common, *flags])])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def repeating(tmp_path):
    """Maps a byte to a model that says nothing else."""

    def folder(byte):
        model = tiny_models.build("gptj")
        model.lm_head.bias.data[byte] = 30
        return tiny_models.save(model, tmp_path / "model")

    return folder


def piped(content):
    return io.TextIOWrapper(io.BytesIO(content))


def prompts_of(out):
    return [json.loads(line)["prompt"] for line in out.splitlines()]


def test_json_lines_follow_the_prompts_file(generate, greedy_reference, tmp_path):
    prompts = ["A much longer prompt\nof two lines", "b", "é"]
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    status, out, _ = generate("--prompts", path, "--json", "--batch_size", 2, "--tp", 2)
    assert status == 0
    expected = []
    for prompt in prompts:
        ids = list(prompt.encode())
        tokens, logprobs = greedy_reference(tiny_models.build("gptj"), ids, max_new_tokens=4)
        expected.append(
            {
                "prompt": prompt,
                "text": bytes(tokens).decode(errors="replace"),
                "token_ids": tokens,
                "logprobs": pytest.approx(logprobs, abs=1e-4),
                "finish_reason": "length",
            }
        )
    assert [json.loads(line) for line in out.splitlines()] == expected


def test_one_prompt_prints_its_continuation_from_one_slot(generate, repeating, monkeypatch):
    built = []

    def build(config, device, **sizes):
        built.append(sizes)
        return GenerationProgram(config, device, **sizes)

    monkeypatch.setattr("podtune.generation.engine.GenerationProgram", build)
    assert generate("--prompt", "a", model=repeating(ord("z"))) == (0, "zzzz\n", "")
    assert built == [{"slots": 1, "capacity": 5, "beams": 1}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_standard_input_has_one_prompt_a_line(generate, repeating, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", piped("one \r\n\n[bold]two\n".encode(encoding)))
    assert generate(model=repeating(ord("z")))[:2] == (0, "one zzzz\n\n[bold]twozzzz\n")


def test_control_codes_never_reach_the_terminal(generate, repeating):
    assert generate("--prompt", "a", model=repeating(0x1B))[1] == 4 * r"\x1b" + "\n"


def test_output_in_a_narrow_encoding(generate, repeating, monkeypatch):
    folder, written = repeating(0xFF), io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "ascii"))
    assert generate("--prompt", "a", model=folder)[0] == 0
    assert written.getvalue() == 4 * rb"\ufffd" + b"\n"


def test_a_long_prompt_is_refused_before_the_weights_are_read(generate, repeating):
    folder = repeating(0)
    (folder / "model.safetensors").unlink()
    status, out, err = generate("--prompt", 70 * "a", model=folder)
    assert (status, out) == (2, "")
    assert "70 tokens" in err
    assert "holds 64" in err


def test_empty_standard_input(generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", piped(b"\n"))
    status, _, err = generate()
    assert status == 2
    assert "--prompt" in err


def test_a_filter_without_a_temperature_is_pointed_out(generate):
    status, _, err = generate("--prompt", "", "--top_p", 0.5)
    assert status == 0
    assert "--temperature" in err


@pytest.fixture(scope="module")
def tuned(model_folder, tmp_path_factory):
    """A table, and a model that has recorded the formats that it learnt the table in."""
    folder = tmp_path_factory.mktemp("formats")
    (folder / "rows.csv").write_text("country;city\nPeru;Lima\n{Chad};N'Djamena\n")
    run = podtune.finetune(
        model=model_folder("gptj"),
        data=folder / "rows.csv",
        prompt_format="Capital of {country}:",
        completion_format=" {city}",
        output=folder / "run",
        steps=1,
        scratch_dir=folder / "scratch",
    )
    return folder / "rows.csv", run.model


def test_recorded_formats_apply_to_files_and_pipes(generate, tuned, monkeypatch):
    table, model = tuned
    expected = ["Capital of Peru:", "Capital of {Chad}:"]
    _, out, err = generate("--prompts", table, "--json", model=model)
    assert (prompts_of(out), err) == (expected, "")
    monkeypatch.setattr(sys, "stdin", piped(table.read_bytes()))
    assert prompts_of(generate("--json", model=model)[1]) == expected
    _, out, err = generate("--prompts", table, "--prompt_format", "{city}?", "--json", model=model)
    assert (prompts_of(out), err) == (["Lima?", "N'Djamena?"], "")


@pytest.mark.parametrize("flags", [["--prompt", "Peru"], [], ["--prompts", "-"]])
def test_a_bare_prompt_stays_as_it_is_and_brings_a_reminder(generate, tuned, monkeypatch, flags):
    monkeypatch.setattr(sys, "stdin", piped(b"Peru\n"))
    _, out, err = generate(*flags, "--json", model=tuned[1])
    assert prompts_of(out) == ["Peru"]
    assert "'Capital of {country}:', to answer ' {city}'" in err


def test_stop_may_be_repeated(generate, repeating):
    folder = repeating(ord("z"))
    assert generate("--prompt", "a", "--stop", "zzy", model=folder)[:2] == (0, "zzzz\n")
    _, out, err = generate("--prompt", "a", "--stop", "zz", "--stop", r"\n", "--json", model=folder)
    result = json.loads(out)
    assert (result["text"], result["token_ids"], result["finish_reason"]) == ("", [122] * 2, "stop")
    assert r"$'\n'" in err


def test_a_typed_prompt_works_with_a_config_that_has_a_format(generate):
    status, out, err = generate("--config", "mnli", "--prompt", "ab", "--json")
    assert (status, prompts_of(out)) == (0, ["ab"])
    assert "'mnli hypothesis: {sentence2}" in err and "exactly as written" in err


def test_quantised_weights_move_the_logprobs_a_little(generate):
    def first(quantize):
        flags = ("--prompt", "ab", "--json", "--tp", 2, "--quantize", quantize)
        status, out, _ = generate(*flags, "--max_new_tokens", 1)
        assert status == 0
        return json.loads(out)["logprobs"][0]

    exact = first("none")
    assert 1e-6 < abs(first("int8") - exact) < 0.05
    assert 1e-4 < abs(first("int4") - exact) < 0.5


def test_a_prompt_that_is_too_long_is_named_by_its_file_and_line(generate, tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text(f"prompt\nshort\n\n{'a' * 99}\n")
    status, out, err = generate("--prompts", path)
    assert (status, out) == (2, "")
    assert f"{path}, line 4: the prompt has 99 tokens" in err
