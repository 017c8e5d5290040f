"""`podtune.load` with several processes: the model in the caller drives its workers."""

import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import psutil
import pytest
import tiny_models
import torch
from cluster_jobs import is_running, wait_until

import podtune
from podtune.distributed.crew import Crew
from podtune.generation.model import Model
from podtune.place import Layout

pytestmark = pytest.mark.slow

PROMPTS = ["A rather longer prompt", "b", "Capital of Peru:", "naïve 語"]
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


def children():
    return set(psutil.Process().children())


@pytest.fixture(scope="module")
def flags(model_folder, tmp_path_factory):
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text(TEMPLATE)
    return {
        "model": model_folder("gptj"),
        "draft_model": model_folder("gpt_neo"),
        "chat_template": template,
        "device": "cpu",
        "precision": "float32",
        "batch_size": 3,
        "max_new_tokens": 8,
    }


@pytest.fixture(scope="module")
def alone(flags):
    with podtune.load(**flags) as model:
        yield model


@pytest.fixture(scope="module")
def loaded(flags):
    """The model and its workers, which the last test that takes them ends."""
    before = children()
    with podtune.load(**flags, tp=2, instances=2) as model:
        yield model, sorted(children() - before, key=lambda each: each.environ()["RANK"])


@pytest.fixture
def spread(loaded):
    return loaded[0]


def assert_alike(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(map(asdict, found), map(asdict, expected)):
        assert ours.pop("logprobs") == pytest.approx(theirs.pop("logprobs"), abs=1e-4)
        assert ours == theirs


def test_two_workers_decode_as_transformers_does(loaded):
    model, workers = loaded
    assert type(model) is Model
    assert len(workers) == 2
    assert not torch.distributed.is_initialized()
    reference = tiny_models.build("gptj")
    for result in model.generate(PROMPTS):
        prompt = list(result.prompt.encode())
        logits = reference(torch.tensor([prompt + result.token_ids])).logits[
            0, len(prompt) - 1 : -1
        ]
        logprobs, tokens = logits.log_softmax(1).max(1)
        assert result.token_ids == tokens.tolist()
        assert result.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "seed": 5, "num_return_sequences": 2},
        {"num_beams": 3, "max_new_tokens": 20},
        {"regex": "[0-9]{3}"},
    ],
)
def test_options_work_as_in_one_process(spread, alone, options):
    assert_alike(spread.generate(PROMPTS, **options), alone.generate(PROMPTS, **options))


def test_so_do_the_other_methods(spread, alone):
    assert_alike([spread.chat("Hello", system="Hm")], [alone.chat("Hello", system="Hm")])
    assert "".join(spread.stream("b")) == alone.generate("b")[0].text
    texts = "Capital of Peru:", [" Lima", " Oslo"]
    assert spread.score(*texts) == pytest.approx(alone.score(*texts), abs=1e-3)


def test_bad_input_and_a_dropped_stream_leave_it_usable(spread, alone):
    with pytest.raises(podtune.InputError, match="Prompt 2 has 64 tokens"):
        spread.generate(["a", 64 * "a"])
    with pytest.raises(podtune.InputError, match="room for 3 beams"):
        spread.generate("a", num_beams=4)
    pieces = spread.stream("b", regex="[a-z]{30}", max_new_tokens=40)
    next(pieces)
    pieces.close()
    assert spread._engine.occupancy == (0, 0, 3)
    assert_alike(spread.generate(PROMPTS), alone.generate(PROMPTS))


def test_threads_may_share_it(spread, alone):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        found = [result for [result] in threads.map(spread.generate, PROMPTS)]
    assert_alike(found, alone.generate(PROMPTS))


def test_ctrl_c_during_a_step_keeps_the_workers_together(loaded, alone):
    model, (_, second) = loaded
    second.suspend()  # So the step cannot end before the signal comes.
    ctrl_c = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start(), model.generate("Another prompt")
    finally:
        second.resume()
    assert_alike(model.generate(PROMPTS), alone.generate(PROMPTS))


def test_a_dead_worker_is_named_in_every_thread_and_ends_the_other(loaded):
    model, (first, second) = loaded
    second.kill()
    with ThreadPoolExecutor(3) as threads:
        errors = [threads.submit(model.generate, prompt).exception for prompt in PROMPTS]
    for error in errors:
        assert isinstance(error(), podtune.RunError)
        assert f"Process 1 (pid {second.pid}) was killed by SIGKILL" in str(error())
    assert not first.is_running()
    with pytest.raises(podtune.RunError, match=r"Call podtune\.load again"):
        model.score("a", "b")
    model.close()


def test_an_error_in_a_worker_reaches_the_caller_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, crew = children(), Crew(tempfile.SpooledTemporaryFile, Layout())
    data = os.urandom(1 << 20)  # More than a pipe holds.
    crew.post("write", data), crew.post("seek", 0)
    assert crew.call("read") == data
    crew.post("rollover")
    with pytest.raises(OSError, match="Invalid argument"):
        crew.call("seek", -1)
    crew.close()
    assert (children(), list(tmp_path.glob("podtune-*"))) == (before, [])


SCRIPT = """
import os, sys, psutil, podtune
from podtune.distributed.crew import Crew
from podtune.place import Layout
crew = Crew(list, Layout())  # It starts as a model's does, with no Transformers to import.
crew.call("append", "kept")
if not os.fork():
    try:
        crew.call("clear")
    except podtune.RunError as error:
        print(error)
    sys.exit(crew.close())
os.wait()
print(crew.call("pop"), *[each.pid for each in psutil.Process().children()])
"""


def test_a_script_needs_no_guard_may_fork_and_need_not_close(start, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    status, out, err = start(sys.executable, "-Wignore::DeprecationWarning", "script.py").finish()
    assert (status, err) == (0, "")
    refusal, last = out.splitlines()
    assert refusal.startswith("A forked process cannot use this model")
    result, worker = last.split()
    assert result == "kept"
    wait_until(lambda: not is_running(worker))
    assert not list(tmp_path.glob("podtune-*"))
