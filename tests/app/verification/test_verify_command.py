import json

import fork_layouts
import popxl
import pytest
import tiny_models
import torch

from modelling import GPTJDecoderBlockTP, GPTJFeedForwardTP, kernels
from modelling.parallel.group import Group
from modelling.transformer import Branch
from podtune.cli import main
from podtune.planning.needs import Machine, Room
from podtune.programs.remote import RemoteTensors

LAYERS = ["embeddings", "blocks.0", "blocks.1", "norm", "head"]
QUICK = {("gptj", 1, "float32"), ("gpt_neo", 3, "float16"), ("gpt_neox", 3, "bfloat16")}
QUICK |= {("gpt2", 3, "float32"), ("codegen", 3, "float32")}


@pytest.fixture
def verify(capsys):
    """Maps a model and flags to the exit status, the JSON report and standard error."""

    def verify(model, device="cpu", precision="float32", **flags):
        flags.update(model=model, device=device, precision=precision)
        capsys.readouterr()
        status = main(["verify", "--json", *(f"--{k}={v}" for k, v in flags.items())])
        out, err = capsys.readouterr()
        return status, out and json.loads(out), err

    return verify


def parts(report, **conditions):
    checks = (c for c in report["checks"] if all(c[k] == v for k, v in conditions.items()))
    return list(dict.fromkeys(check["part"] for check in checks))


@pytest.mark.parametrize(
    "family, tp, precision",
    [
        pytest.param(family, tp, kind, marks=[pytest.mark.slow] * ((family, tp, kind) not in QUICK))
        for family in tiny_models.ALL_FAMILIES
        for tp in (1, 3)
        for kind in ("float32", "bfloat16", "float16")
    ],
)
def test_every_family_passes(verify, model_folder, family, tp, precision):
    status, report, err = verify(model_folder(family), tp=tp, precision=precision)
    assert status == 0, err
    assert (report["passed"], report["first_departure"], report["notes"]) == (True, None, [])
    assert parts(report) == [*LAYERS, "model", "generate", "finetune"]
    # Rounding shows, so the precision was really used. In float32 it is tiny.
    worst = max(check["difference"] for check in report["checks"])
    assert 0 < worst < 1e-5 if precision == "float32" else worst > 1e-4


@pytest.mark.parametrize(
    "family, precision, options",
    [
        ("bart", "float32", {}),
        pytest.param("bart", "bfloat16", {"tie_word_embeddings": False}, marks=pytest.mark.slow),
        pytest.param("pegasus", "float16", {}, marks=pytest.mark.slow),
        pytest.param(
            "marian", "float32", {"share_encoder_decoder_embeddings": False}, marks=pytest.mark.slow
        ),
    ],
)
def test_encoder_decoders_pass(verify, tmp_path, family, precision, options):
    folder = tiny_models.save(tiny_models.build(family, **options), tmp_path)
    status, report, err = verify(folder, tp=3, precision=precision, sequence_length=12)
    assert status == 0, err
    stack = LAYERS[: 4 if family == "pegasus" else 3]
    layers = [*(f"encoder.{layer}" for layer in stack), *stack, "head"]
    assert parts(report) == [*layers, "model", "generate", "finetune"]
    assert max(check["tolerance"] for check in report["checks"]) < 0.2


def test_a_lost_gradient_of_the_encoders_output(verify, model_folder, monkeypatch, little_memory):
    def unsummed(self, source, *rest):
        return opened(self, source, *rest)._replace(memory=source.memory)

    opened = GPTJDecoderBlockTP._opened
    monkeypatch.setattr(GPTJDecoderBlockTP, "_opened", unsummed)
    status, report, err = verify(model_folder("bart"), tp=2, sequence_length=8)
    assert (status, parts(report, passed=False)) == (1, ["blocks.0", "blocks.1"])
    assert "at its input gradient (the encoder's output)" in err


def test_the_table_on_the_ipu_model(capsys):
    flags = "--model tiny --tp 2 --device ipu_model --precision float16 --sequence_length 2"
    assert main(["verify", *flags.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("tiny at tp 2 on ipu_model in float16")
    assert [line.split()[0] for line in lines[4:9]] == LAYERS
    assert lines[5].count(" < ") == 3
    assert lines[-1] == "All agree."


@pytest.mark.slow
@pytest.mark.parametrize("layout", fork_layouts.LAYOUTS)
def test_every_layout_of_gptj_passes(verify, tmp_path, layout):
    status, _, err = verify(layout(tmp_path), tp=3)
    assert status == 0, err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m",
        "EleutherAI/gpt-neo-125m",
    ],
)
def test_real_models_pass(verify, downloaded, name):
    status, _, err = verify(downloaded(name), tp=5, sequence_length=16)
    assert status == 0, err


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_bias_that_every_shard_adds(verify, tmp_path, monkeypatch, precision):
    def faulty(self, x, seed):
        partial, bias = branch(self, x, seed)
        return Branch(partial + bias, None)

    branch = GPTJFeedForwardTP.branch
    monkeypatch.setattr(GPTJFeedForwardTP, "branch", faulty)
    model = tiny_models.build("gptj")
    torch.nn.init.zeros_(model.transformer.h[0].mlp.fc_out.bias)  # which hides it in this block
    status, report, err = verify(tiny_models.save(model, tmp_path), tp=2, precision=precision)
    assert (status, report["passed"], report["first_departure"]) == (1, False, "blocks.1")
    assert parts(report, passed=False)[:3] == ["blocks.1", "model", "generate"]
    assert "first departure from Transformers is in blocks.1, at its output" in err


def test_a_missing_backward_all_reduce(verify, model_folder, monkeypatch):
    monkeypatch.setattr(Group, "open", lambda self, x: x)
    status, report, err = verify(model_folder("gptj"), tp=2, precision="bfloat16")
    assert status == 1
    assert parts(report, passed=False) == ["blocks.0", "blocks.1", "head", "finetune"]
    assert not parts(report, passed=False, quantity="output")
    assert "in blocks.0, at its input gradient" in err


def test_copies_pass_unless_their_gradients_are_not_summed(verify, model_folder, monkeypatch):
    def unsummed(self, stage, entry, over):
        return adding(self, stage, entry, popxl.gir().replica_grouping(group_size=1))

    flags = {"tp": 2, "dp": 2, "sequence_length": 8}
    status, report, err = verify(model_folder("gpt2"), **flags)
    assert (status, report["dp"], parts(report)[-1]) == (0, 2, "finetune"), err
    adding = RemoteTensors.adding
    monkeypatch.setattr(RemoteTensors, "adding", unsummed)
    status, report, _ = verify(model_folder("gpt2"), **flags)
    assert (status, parts(report, passed=False)) == (1, ["finetune"])


@pytest.mark.slow
@pytest.mark.parametrize("family, tp, dp", [("gptj", 2, 1), ("bart", 2, 2)])
def test_a_model_across_processes_passes(verify, model_folder, family, tp, dp):
    status, report, err = verify(model_folder(family), tp=tp, dp=dp, instances=2, sequence_length=8)
    assert (status, report["processes"], parts(report)[-1]) == (0, 2, "finetune"), err
    assert 0 < max(check["difference"] for check in report["checks"]) < 1e-4


def test_a_fault_in_decoding_alone(verify, model_folder, monkeypatch):
    def without_window(query, cache, sequences, window, *rest):
        return paged_attention(query, cache, sequences, window + 64, *rest)

    paged_attention = kernels.paged_attention
    monkeypatch.setattr(kernels, "paged_attention", without_window)
    status, report, _ = verify(model_folder("gpt_neo"))
    assert (status, parts(report, passed=False)) == (1, ["generate"])


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("podtune.job.this_machine", lambda *_: Machine(Room(1000), Room(1000)))


def test_a_model_too_large_to_hold_is_still_compared(verify, little_memory):
    status, report, err = verify("tiny")
    assert (status, parts(report)) == (0, [*LAYERS, "model"])
    assert "Both sides hold one layer at a time" in err
    assert "`podtune generate` is not checked" in err
    assert "`podtune finetune` is not checked" in report["notes"][-1]


def test_weights_that_overflow_the_precision(verify, tmp_path, little_memory):
    model = tiny_models.build("gptj")
    torch.nn.init.constant_(model.transformer.h[1].mlp.fc_out.bias[:1], 1e5)
    status, report, err = verify(tiny_models.save(model, tmp_path), precision="float16")
    assert (status, parts(report, difference=None)[0]) == (1, "blocks.1")
    assert "in blocks.1, at its output: values that are not finite" in err


@pytest.mark.parametrize(
    "flag, value, message",
    [
        ("instances", 2, "2 processes cannot share the replicas"),
        ("sequence_length", 129, "at most 128"),
        ("tp", 5, "tp from 1 to 4"),
    ],
)
def test_refusals(verify, flag, value, message):
    status, report, err = verify("tiny", **{flag: value})
    assert (status, report) == (2, "")
    assert message in err
