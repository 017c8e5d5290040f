"""Prompts typed at a terminal."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
import tiny_models

import podtune
from podtune.cli import main
from podtune.errors import Interrupted
from podtune.programs.generation import GenerationProgram


class Keyboard(io.StringIO):
    """Gives each line in turn, or raises it."""

    def __init__(self, *lines):
        super().__init__()
        self._lines = iter(lines)

    def isatty(self):
        return True

    def readline(self):
        line = next(self._lines, "")
        if isinstance(line, BaseException):
            raise line
        return line


@pytest.fixture
def converse(model_folder, monkeypatch, capsys):
    def run(*lines):
        flags = ["--model", str(model_folder("gptj")), "--precision", "float32", "--json"]
        monkeypatch.setattr(sys, "stdin", Keyboard(*lines))
        status = main(["generate", *flags, "--max_new_tokens", "5", "--temperature", "1"])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_typed_prompts_get_the_answers_of_a_batch_from_one_load(
    converse, model_folder, monkeypatch
):
    loads, load = [], GenerationProgram.load
    monkeypatch.setattr(GenerationProgram, "load", lambda *args: loads.append(load(*args)))
    typed = [
        "a\n",
        " \n",
        70 * "x" + "\n",
        "dropped\\\n",
        KeyboardInterrupt(),
        "a\n",
        "b\\\n",
        "c\n",
    ]
    status, answers, err = converse(*typed)
    assert (status, len(loads)) == (0, 1)
    assert "70 tokens" in err
    with podtune.load(model_folder("gptj"), precision="float32") as model:
        results = model.generate(["a", "a", "b\nc"], max_new_tokens=5, temperature=1)
    assert [(a["prompt"], a["token_ids"]) for a in answers] == [
        (r.prompt, r.token_ids) for r in results
    ]


def test_sigterm_ends_the_loop(converse):
    status, answers, _ = converse("a\n", Interrupted(signal.SIGTERM), "b\n")
    assert (status, len(answers)) == (143, 1)


@pytest.mark.parametrize("offload", ["none", "disk"])
def test_an_interruption_anywhere_leaves_the_model_usable(model_folder, tmp_path, offload):
    def interrupted_after(count):
        def trace(frame, event, argument):
            nonlocal count
            if not any(part in frame.f_code.co_filename for part in ("popxl_torch", "programs")):
                return None
            count -= 1
            if not count:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            model.generate("Another prompt")
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
        return False

    options = {"num_beams": 2, "max_new_tokens": 2, "batch_size": 1, "precision": "float32"}
    with podtune.load(
        model_folder("gptj"), offload=offload, scratch_dir=tmp_path, **options
    ) as model:
        expected, count = model.generate("Hi,"), 1
        while interrupted_after(count):
            assert model.generate("Hi,") == expected
            count += 211
    assert count > 1000


@pytest.mark.slow
def test_ctrl_c_stops_an_answer_and_ctrl_d_leaves(tmp_path):
    endless = tiny_models.build("gptj", max_position_embeddings=100_000)
    endless.lm_head.bias.data[ord("z")] = 30
    flags = ["--model", tiny_models.save(endless, tmp_path), "--max_new_tokens", "99000"]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([sys.executable, "-m", "podtune", "generate", *flags], **streams)

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)

    try:
        for _ in range(2):
            expect(b">>> ")
            os.write(ours, b"a\n")
            expect(b"zzzz")
            process.send_signal(signal.SIGINT)
        expect(b">>> ")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
