"""The application under those rules of the SDK that our runtime only warns of."""

import json
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import popart
import popdist
import popxl
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from popxl import _tracing, ops
from stepping import (
    LENGTH,
    batch_for,
    program_for,
    reader_of,
    reference_logits,
    reference_steps,
    train,
)

import podtune
from podtune import cli
from podtune.device import Device, choose_device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from popxl_torch import PortabilityWarning

POD = Device("ipu_hw", "float16")
TINY = {"config": "tiny", "device": "ipu_model"}


@pytest.fixture(autouse=True)
def every_warning_is_an_error():
    warnings.simplefilter("error", PortabilityWarning)


@pytest.fixture
def with_the_sdk(monkeypatch):
    monkeypatch.setattr(popart, "versionString", lambda: "3.4.0")


def generator_for(model, device):
    config = device.model_config(model.config.to_dict(), 2)
    program = GenerationProgram(config, device, slots=1, capacity=config.max_positions)
    program.load(reader_of(model))
    return program


def test_a_program_that_did_not_run_cannot_pass_for_one_that_did(monkeypatch):
    model = tiny_models.build("gptj")
    with generator_for(model, POD) as generating, program_for(model, POD) as training:
        slots = Slots(generating)
        slots.prefill(0, [1])
        blank = generating._session.create_host_outputs()
        for array in blank.values():
            array[...] = 0  # Just what that run left in the memory that the next may be given.
        monkeypatch.setattr(generating._session, "create_host_outputs", lambda: blank)
        monkeypatch.setattr(popxl.Session, "run_with_outputs", lambda *arguments: None)
        with pytest.raises(podtune.RunError, match="without running"):
            slots.extend({0: 2})
        with pytest.raises(podtune.RunError, match="without running"):
            training.step(batch_for(model, 1)[0], 1, 1e-2)


def test_the_cache_is_written_even_if_lists_go_by_value(monkeypatch):
    with_inputs = _tracing._with_inputs

    def lists_by_value(parameter, argument):
        unmarked = parameter.replace(annotation=None)
        return with_inputs(unmarked if isinstance(argument, list) else parameter, argument)

    monkeypatch.setattr(_tracing, "_with_inputs", lists_by_value)
    model = tiny_models.build("gptj")
    with generator_for(model, Device("ipu_model", "float32")) as program:
        slots = Slots(program)
        slots.prefill(0, [5, 6, 7])
        logits = slots.extend({0: 8})[0]
    expected = model(torch.tensor([[5, 6, 7, 8]])).logits[0, -1].detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "family, options",
    [
        ("bart", {"recompute": False}),  # Each block adds to the gradient of the memory.
        ("bart", {"recompute": True}),
        ("gptj", {"sequence_parallel": True, "micro_batch_size": 1, "sequence_length": 25}),
    ],
)
def test_training_keeps_to_what_the_sdk_can_differentiate(family, options):
    model = tiny_models.build(family)
    batch = batch_for(model, 1, length=options.get("sequence_length", LENGTH))
    with program_for(model, "ipu_model", **options) as program:
        program.load(reader_of(model), "frozen")
        program.load(reader_of(model))
        result = program.step(batch[0], 1, 1e-2)
    loss = F.cross_entropy(*reference_logits(model, batch[1]), ignore_index=-1)
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    np.testing.assert_allclose(result[:2], [loss.item(), norm.item()], rtol=1e-4)


def test_poprun_decides_the_replicas(monkeypatch, with_the_sdk):
    monkeypatch.setattr(popdist, "isPopdistEnvSet", lambda: True)
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
    assert POD.new_ir(4).replication_factor == 4
    with pytest.raises(podtune.InputError, match="poprun has 4 replicas"):
        POD.new_ir(2)


@pytest.mark.parametrize("tp, dp", [(4, 1), (2, 2)])
def test_a_pod_trains_like_transformers(tp, dp):
    model = tiny_models.build("gptj")
    results, weights = train(model, 2, device=Device("ipu_hw", "float32"), tp=tp, dp=dp)
    expected, expected_weights = reference_steps(model, 2)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tp, dp", [(4, 1), (2, 2)])
def test_copies_of_a_weight_stay_equal_however_each_replica_rounds(tp, dp, monkeypatch):
    scaled_add_ = ops.scaled_add_

    def rounding_apart(t, *arguments, **options):
        result = scaled_add_(t, *arguments, **options)
        noise = ops.collectives.replicated_slice(popxl.constant(np.arange(4) / 64, t.dtype))
        return ops.add_(result, noise) if t.dtype is popxl.float16 else result

    monkeypatch.setattr(ops, "scaled_add_", rounding_apart)
    model = tiny_models.build("gptj")
    with program_for(model, POD, tp=tp, dp=dp) as program:
        program.load(reader_of(model))
        assert not program.step(batch_for(model, 1)[0], 1, 0.0).skipped
        variables = program._optimiser.weights.variables
        assert variables["norm.weight"]._core.shards == 4
        assert (dp == 1) == all(v._core.shards == v._core.grouping.size for v in variables.values())
        moved = dict(program.tensors())["transformer.ln_f.weight"] - model.transformer.ln_f.weight
        assert moved.max() > 1 / 64
        for variable in (v._core for v in variables.values()):
            for replica in range(4):
                first = variable.grouping.peers(replica)[0]
                own, expected = (
                    program._session._executable.read(variable, r) for r in (replica, first)
                )
                assert torch.equal(own, expected)


def test_a_resumed_run_uploads_its_variables_once(tmp_path, monkeypatch):
    podtune.finetune(**TINY, output=tmp_path, steps=1, lora_rank=2)
    uploads, upload = [], popxl.Session._upload
    monkeypatch.setattr(popxl.Session, "_upload", lambda self: uploads.append(upload(self)))
    podtune.finetune(**TINY, output=tmp_path, steps=2, lora_rank=2, resume=True)
    assert len(uploads) == 1


def test_loading_after_a_step_loses_no_update():
    model = tiny_models.build("gptj")
    with program_for(model, "ipu_model") as program:
        program.load(reader_of(model))
        program.step(batch_for(model, 1)[0], 1, 1e-2)
        program.load(reader_of(model), "first_moments")
        torch.testing.assert_close(
            dict(program.tensors()), reference_steps(model, 1)[1], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "job, reason",
    [
        (("ipu_hw", "auto", "none", 3), "powers of two"),
        (("ipu_hw", "auto", "none", 12), "powers of two"),
        (("ipu_hw", "float32", "int4", 4), "precision='float16'"),
        (("ipu_model", "float16", "int4", 1), "device='ipu_hw'"),
        (("ipu_model", "auto", "none", 2), "tp=1, dp=1"),
    ],
)
def test_with_the_sdk_a_job_that_cannot_run_stops_early(job, reason, with_the_sdk):
    with pytest.raises(podtune.InputError, match=reason):
        device, precision, quantize, tp = job
        podtune.load("tiny", device=device, precision=precision, quantize=quantize, tp=tp)


def test_with_the_sdk_the_defaults_work(with_the_sdk):
    assert choose_device("auto", "auto", "int4") == POD
    assert choose_device("ipu_model", "auto").precision == "float32"


def test_with_the_sdk_a_job_must_fit_its_pod(with_the_sdk):
    with pytest.raises(podtune.InputError, match="takes 8 IPUs, but the pod has 4"):
        podtune.load("tiny", config="pod4", dp=2)


def test_our_runtime_runs_those_jobs_and_warns(capsys):
    warnings.simplefilter("always")
    flags = ["--config", "tiny", "--device", "ipu_model", "--tp", "3", "--quantize", "int4"]
    assert cli.main(["generate", *flags, "--prompt", "a", "--max_new_tokens", "2", "--json"]) == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)["token_ids"]) == 2
    lines = [line for line in err.splitlines() if "probably cannot run" in line]
    assert all(line.startswith("Warning: ") for line in lines)
    reasons = ("four-bit weights in float32", "3 replicas", "more than one replica")
    assert [sum(reason in line for line in lines) for reason in reasons] == [1, 1, 1]


@pytest.mark.parametrize("precision, partials", [("float16", "half"), ("float32", "")])
def test_the_pod_presets_ask_for_half_partials(precision, partials, with_the_sdk):
    with podtune.load("tiny", config="pod4", precision=precision, batch_size=1) as model:
        options = model._engine._program._session.ir._pb_ir.getSessionOptions()
    assert options.partialsTypeMatMuls == partials


@pytest.mark.parametrize("remote", [False, True])
def test_each_phase_can_load_its_code(remote, monkeypatch):
    loaded = mock.Mock(wraps=ops.remote_code_load)
    monkeypatch.setattr(ops, "remote_code_load", loaded)
    program_for(tiny_models.build("gptj"), replace(POD, remote_code_load=remote))
    # The embeddings, a block and the last norm, forwards and backwards, and the head.
    assert loaded.call_count == 7 * remote


@pytest.mark.parametrize(
    "preset, training, generating",
    [
        ("tiny", {}, {}),
        ("tiny-seq2seq", {}, {}),
        ("tiny", {"lora_rank": 2}, {"quantize": "int4", "precision": "float16"}),
        ("tiny", {"sequence_parallel": True, "sequence_length": 63, "micro_batch_size": 1}, {}),
    ],
)
def test_the_tiny_presets_train_and_generate(preset, training, generating, tmp_path):
    job = {"config": preset, "device": "ipu_model"}
    run = podtune.finetune(**job, output=tmp_path, steps=3, warmup_steps=0, **training)
    first, *_, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"]
    with podtune.load(run.model, **job, **generating) as model:
        assert len(model.generate("12", min_new_tokens=3, max_new_tokens=3)[0].token_ids) == 3
