import io
import json
import sys

import pytest
import tiny_models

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
    slot_counts = []

    def build(config, device, slots):
        slot_counts.append(slots)
        return GenerationProgram(config, device, slots=slots)

    monkeypatch.setattr("podtune.generation.generator.GenerationProgram", build)
    assert generate("--prompt", "a", model=repeating(ord("z"))) == (0, "zzzz\n", "")
    assert slot_counts == [1]


def test_standard_input_has_one_prompt_a_line(generate, repeating, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone \r\n\n[bold]two\n"))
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
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    status, _, err = generate()
    assert status == 2
    assert "--prompt" in err


def test_a_filter_without_a_temperature_is_pointed_out(generate):
    status, _, err = generate("--prompt", "", "--top_p", 0.5)
    assert status == 0
    assert "--temperature" in err
