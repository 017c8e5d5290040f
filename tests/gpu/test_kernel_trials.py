"""A kernel that fails its trial is left out, with one warning, and the results stay right."""

import json
import sys
import warnings
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import tiny_models
import torch
from stepping import reference_steps, train

from podtune import console
from podtune.cli import main
from popxl_torch import fast
from popxl_torch.engine.backends import cuda
from popxl_torch.engine.backends.cuda.trial import KernelWarning, Trials
from popxl_torch.engine.backends.protocol import Backend
from popxl_torch.engine.ops.rms_norm import RMS_NORM
from popxl_torch.engine.runtime import executable

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def llama():
    model = tiny_models.build("llama", num_hidden_layers=1)
    return model, reference_steps(model, 1)[0]


def train_with(candidates, llama, monkeypatch):
    """Check a step against Transformers. Return the warnings, and the kernels that ran."""
    backend = Backend([*map(Trials(CPU).guard, candidates)])
    monkeypatch.setattr(executable, "default_backend", lambda: backend)
    with warnings.catch_warnings(record=True) as caught, fast.kernels_used() as used:
        warnings.simplefilter("always", KernelWarning)
        np.testing.assert_allclose(train(llama[0], count=1, tp=1)[0], llama[1], rtol=1e-4)
    return [str(w.message) for w in caught if w.category is KernelWarning], used


def raising(result):
    raise RuntimeError("at 3:4:\nout of shared memory")


@pytest.mark.parametrize(
    "fault, reason",
    [
        (lambda result: result, None),
        (lambda result: result * 1.01, "from the plain form"),
        (lambda result: result.index_fill(1, torch.tensor(0), torch.nan), "it is nan from"),
        (lambda result: result.double(), "other shapes or types"),
        (raising, "RuntimeError: out of shared memory"),
    ],
)
def test_only_a_kernel_that_agrees_runs(fault, reason, llama, monkeypatch):
    (norm,) = (each for each in cuda.candidates(CPU) if each.kernel.op is RMS_NORM)
    kernel = replace(norm.kernel, run=lambda *given, **attrs: fault(RMS_NORM.run(*given, **attrs)))
    messages, used = train_with([norm._replace(kernel=kernel)], llama, monkeypatch)
    assert used == (set() if reason else {("triton", "rms_norm")})
    assert [reason in text and "rms_norm" in text for text in messages] == [True] * bool(reason)


@pytest.mark.parametrize(
    "fault", [{}, {"weight_decay": 0.0}, {"grad_scale": None}, {"eps": 0.0}, {"maximize": True}]
)
def test_fused_adamw_runs_only_if_it_heeds_its_arguments(fault, llama, monkeypatch):
    fused = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **named: fused(*a, **{**named, **fault}))
    messages, used = train_with(cuda.optimiser.candidates(), llama, monkeypatch)
    assert used == (set() if fault else {("fused", "adamw")})
    assert ["fused for adamw failed" in text for text in messages] == [True] * bool(fault)


@pytest.mark.parametrize(
    "rank, processes, start",
    [(0, 1, "Warning"), (0, 2, "Warning from rank 0"), (1, 2, "Warning from rank 1")],
)
def test_every_process_reports_its_own_kernels(rank, processes, start, monkeypatch, capsys):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    monkeypatch.setattr(console.stderr, "quiet", rank > 0)
    with console.plain_sdk_warnings(), console.quietly():
        warnings.simplefilter("always")
        for _ in range(2):
            warnings.warn("A kernel failed.", KernelWarning, stacklevel=1)
    assert capsys.readouterr().err == f"{start}: A kernel failed.\n"


@pytest.mark.parametrize("passes_trial", [False, True])
def test_a_launch_that_fails_after_its_trial_names_the_way_out(passes_trial, llama, monkeypatch):
    (norm,) = (each for each in cuda.candidates(CPU) if each.kernel.op is RMS_NORM)
    kernel = MagicMock()
    kernel.__getitem__.return_value.side_effect = ValueError("at 3:4:\nout of shared memory")
    monkeypatch.setattr(cuda.launch, "find", lambda name: kernel)
    if not passes_trial:
        (message,), used = train_with([norm], llama, monkeypatch)
        assert "(ValueError: out of shared memory), so another" in message and not used
        return
    lenient = norm._replace(case=lambda *a, **k: norm.case(*a, **k)._replace(own=RMS_NORM.run))
    with pytest.raises(RuntimeError, match=r"norms.normalise .* shared memory.*--kernels plain"):
        train_with([lenient], llama, monkeypatch)


def test_without_triton_there_is_one_warning_for_all_kernels(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    messages, used = train_with(cuda.candidates(CPU), llama, monkeypatch)
    assert [text.partition(",")[0] for text in messages] == ["Triton is not installed"]
    assert used == {("fused", "adamw")}


def test_verify_names_the_kernels_that_ran_and_plain_leaves_out_all(model_folder, capsys):
    def verify(*flags):
        model = ["--model", str(model_folder("gptj")), "--precision", "float32"]
        assert not main(["verify", *model, "--device", "cpu", "--sequence_length", "4", *flags])
        return capsys.readouterr().out

    ops = set().union(*json.loads(verify("--json"))["kernels"].values())
    assert "head_statistics" in ops
    assert "head_scores" not in ops  # It is compiled, but never runs.
    assert "Every op ran in its plain form.\n\nAll agree." in verify("--kernels", "plain")


def test_a_device_takes_only_two_choices_of_kernels():
    with pytest.raises(ValueError, match="'auto' or 'plain', not 'triton'"):
        fast.Device(kernels="triton")
