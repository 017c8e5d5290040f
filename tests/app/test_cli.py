import os
import shlex
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import podtune
from podtune.cli import main
from podtune.commands import COMMANDS
from podtune.errors import Interrupted
from podtune.settings import resolve
from podtune.usage import parse_flags

ROOT = Path(__file__).resolve().parents[2]

OUT_OF_MEMORY = "Error: Out of memory. `podtune plan` with the same flags says what to change.\n"


@pytest.fixture
def parse(monkeypatch):
    """Maps the flags of `generate` to the settings that it would run with."""

    def parse(*flags):
        seen = []
        monkeypatch.setattr("podtune.commands.generate.run", seen.append)
        assert main(["generate", "--model", "m", *flags]) == 0
        return seen[0]

    return parse


@pytest.mark.parametrize(
    "text",
    [
        "123",
        "null",
        "{a: b}",
        "- x",
        "-x",
        "--x-y",
        "--",
        "",
        " a\n",
        "a=b",
        "~",
        "%s",
        "@f",
        "1e3",
    ],
)
def test_a_prompt_stays_literal(parse, text):
    assert parse("--prompt", text).prompt == text
    assert parse(f"--prompt={text}").prompt == text


def test_dashes_equal_underscores_and_flags_override_a_preset(parse):
    s = parse("--max-new-tokens", "5", "--top_p=5e-1", "--top-k=3", "--config", "tiny")
    assert (s.model, s.max_new_tokens, s.top_p, s.top_k, s.tp) == ("m", 5, 0.5, 3, 2)


def test_a_repeated_flag_collects_its_values_and_displaces_those_of_a_file(parse, tmp_path):
    (tmp_path / "my.yaml").write_text('stop: [no, "\\n"]')
    config = ["--config", str(tmp_path / "my.yaml")]
    assert parse(*config).stop == ("no", "\n")
    assert parse(*config, "--stop", "--", "--stop=a,b", "--stop", "-x").stop == ("--", "a,b", "-x")


@pytest.mark.parametrize(
    ("command", "flag"),
    [("generate", "prompt"), ("plan", "config")],
)
def test_an_input_that_a_later_one_displaces_is_named(capsys, command, flag):
    words = [f"--{flag}", "a.csv", "--tp", "1", f"--{flag}=b.csv", "--tp", "2"]
    assert parse_flags(command, words) == {flag: "b.csv", "tp": "2"}
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"Only the last --{flag} counts, so 'a.csv' is left out." in warning


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "compare"])
def test_every_command_takes_the_flags_of_the_model_and_the_device(name):
    common = "model revision tokenizer tp dp instances device precision offload scratch_dir seed"
    flags = dict.fromkeys(common.split(), "1")
    assert parse_flags(name, [f"--{flag}=1" for flag in flags]) == flags


def test_the_advice_on_memory_fits_the_command(capsys, monkeypatch):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr("podtune.commands.generate.run", fail)
    assert main(["generate", "--model", "m"]) == 1
    assert "`podtune plan --job generate`" in capsys.readouterr().err


def test_json_is_a_switch(parse):
    assert not parse().json
    assert parse("--json", "--prompt", "a").json
    assert not parse("--json", "false").json


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give a command"),
        (["fine-tune"], "Did you mean finetune?"),
        (["finetune", "--batch-sise", "2"], "no flag --batch-sise. Did you mean --batch_size?"),
        (["finetune", "--learn", "2"], "Did you mean --learning_rate?"),
        (["finetune", "--recompute", "--stepz=2"], "Did you mean --steps?"),
        (["finetune", "--top_k", "2"], "take --top_k, which is for generate, evaluate."),
        (["finetune", "--config", "tiny", "--tp"], "--tp needs a value: a whole number"),
        (["finetune", "--config", "tiny", "--tp", "-1"], "--tp must be a whole number"),
        (["finetune", "--config", "tiny", "--data", "[red]\x1b"], "matches [red]\\x1b"),
        (["generate", "--prompt", "two", "words"], "'words' belongs to no flag"),
        (["generate", "--prompt", "a"], "--model is missing"),
        (["evaluate", "--model", "m"], "--data is missing"),
        (["evaluate", "--data", "a.csv", "b.csv"], "put quotes around a glob"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(capsys, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (podtune.RunError("It broke."), 1, "Error: It broke.\n"),
        (OSError(28, "Disk full"), 1, "Error: [Errno 28] Disk full\n"),
        (MemoryError(), 1, OUT_OF_MEMORY),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried"), 1, OUT_OF_MEMORY),
        (RuntimeError("CUDA out of memory. Tried to allocate"), 1, OUT_OF_MEMORY),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (Interrupted(signal.SIGTERM), 143, "Interrupted.\n"),
    ],
)
def test_failures_have_their_own_status(capsys, monkeypatch, error, status, said):
    def fail(_):
        raise error

    monkeypatch.setattr("podtune.commands.finetune.run", fail)
    assert main(["finetune", "--config", "tiny"]) == status
    assert capsys.readouterr() == ("", said)


def test_sigterm_unwinds_any_command(monkeypatch):
    earlier = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(
        "podtune.commands.generate.run", lambda _: signal.raise_signal(signal.SIGTERM)
    )
    assert main(["generate", "--model", "m"]) == 143
    assert signal.getsignal(signal.SIGTERM) is earlier


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_flag_in_groups_after_examples_that_parse(capsys, name):
    assert main([name, "--help"]) == 0
    out, settings = capsys.readouterr().out, COMMANDS[name].settings
    for setting in fields(settings):
        group = out.split(f"\n{setting.metadata['group']}:\n")[1].split("\n\n")[0]
        assert f"  --{setting.name} " in group
    examples = out.split("Examples:\n")[1].split("\n\n")[0].replace("\\\n", "").splitlines()[1::2]
    assert examples
    for example in examples:
        flags = parse_flags(name, shlex.split(example)[2:])
        if "/" not in flags.get("config", ""):
            resolve(settings, **flags)


def test_the_version_is_that_of_the_distribution(capsys):
    assert main(["--version"]) == 0
    version = capsys.readouterr().out.split()[1]
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["run_inference.py", "--help"], 0),
        (["-m", "podtune", "evaluate", "--model", "m", "--data", "missing.csv"], 2),
        (["-m", "podtune", "finetune", "--help"], 0),
        (
            [
                "run_finetune.py",
                "--config",
                "tiny",
                "--output",
                "unused",
                "--data",
                "missing.csv",
                "--device",
                "cpu",
            ],
            2,
        ),
    ],
)
def test_help_and_bad_data_need_no_heavy_import(words, status):
    command = [sys.executable, "-X", "importtime", *words]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == status
    assert "podtune.cli" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "podtune", "finetune", "--help"]
    process = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (1, b"")
