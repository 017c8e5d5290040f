"""podtune inside someone's program: its global state, its threads and its notebook."""

import io
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import podtune
from podtune.programs.training import TrainingProgram

DATA = Path(__file__).resolve().parents[2] / "config/tiny.jsonl"
DEVICE = {"precision": "float32", "device": "cpu"}


def finetune(model, folder):
    job = {"data": DATA, "steps": 2, "lora_rank": 2, "dropout": 0.1, **DEVICE}
    run = podtune.finetune(model=model, output=folder / "run", **job)
    return run.loss, (run.model / "model.safetensors").read_bytes()


def evaluate(model, _):
    return podtune.evaluate(model=model, data=DATA, **DEVICE)


def generate(model, _):
    with podtune.load(model, **DEVICE) as loaded:
        return loaded.generate("Peru", max_new_tokens=4, temperature=0.001)


def verify(model, _):
    return podtune.verify(model=model, sequence_length=8, **DEVICE)


def convert(_, folder):
    return (
        podtune.convert(model="tiny", output=folder / "copy") / "model.safetensors"
    ).read_bytes()


def plan(model, _):
    return podtune.plan(model=model, tp=2, **DEVICE).tensor_parallel_groups


@contextmanager
def unusual_modes():
    with ExitStack() as stack:
        torch.set_default_dtype(torch.bfloat16)
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_device("meta")
        stack.callback(torch.set_default_device, None)
        for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            stack.enter_context(mode)
        with np.errstate(all="raise"):
            yield


def global_state():
    tensor, random = torch.empty(0), torch.get_rng_state().tolist()
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), np.geterr()
    return tensor.dtype, tensor.device, tensor.is_inference(), modes, random


@pytest.mark.parametrize("call", [finetune, evaluate, generate, verify, convert, plan])
def test_the_callers_modes_change_no_result_and_stay(call, model_folder, tmp_path):
    model = model_folder("gptj")
    with unusual_modes():
        before = global_state()
        result = call(model, tmp_path / "unusual")
        assert global_state() == before
    assert result == call(model, tmp_path / "usual")


def test_the_callers_modes_stay_after_an_error():
    with unusual_modes():
        before = global_state()
        with pytest.raises(podtune.InputError):
            podtune.load("tiny", tp=0)
        assert global_state() == before


def test_threads_get_what_each_would_alone(model_folder, tmp_path, monkeypatch):
    model = model_folder("gptj")
    with podtune.load(model, **DEVICE) as shared:
        calls = [finetune, evaluate, generate, lambda *_: shared.generate("a", max_new_tokens=40)]
        expected = [call(model, tmp_path) for call in calls] * 2
        start = threading.Barrier(len(expected))

        def run(number):
            start.wait()
            return calls[number % len(calls)](model, tmp_path / str(number))

        monkeypatch.setattr("podtune.console.stderr.is_interactive", True)  # With a live bar.
        monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
        with unusual_modes(), ThreadPoolExecutor(len(expected)) as threads:
            assert list(threads.map(run, range(len(expected)))) == expected
            assert torch.get_default_dtype() == torch.bfloat16
        assert terminal.getvalue().count("Step 2/2") >= 2


def test_a_loaded_model_does_not_wait_for_a_run(tmp_path, monkeypatch):
    step, texts = TrainingProgram.step, []

    def step_beside_generation(*arguments):
        texts.extend(thread.submit(model.generate, "a", max_new_tokens=2).result(timeout=60))
        return step(*arguments)

    monkeypatch.setattr(TrainingProgram, "step", step_beside_generation)
    with podtune.load("tiny") as model, ThreadPoolExecutor(1) as thread:
        podtune.finetune("tiny", output=tmp_path, steps=1)
        assert texts == model.generate("a", max_new_tokens=2)


def test_an_interrupt_shows_none_of_the_jobs_frames(monkeypatch):
    monkeypatch.setattr("podtune.job.Job.open", lambda _: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt) as stopped:
        podtune.load("tiny")
    assert stopped.type is KeyboardInterrupt  # Only for this does Python exit with status 130.
    assert len(traceback.extract_tb(stopped.tb)) == 2
    assert stopped.value._render_traceback_() == ["Interrupted."]
