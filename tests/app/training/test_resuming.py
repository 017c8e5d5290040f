"""Whole runs that are stopped and resumed, beside unbroken ones."""

import errno
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file
from watched_runs import checkpoints, during_steps, flags, metrics, signalled, snapshot, stop

import podtune
from podtune.cli import main
from podtune.errors import InputError, Interrupted, RunError
from podtune.programs.training import StepResult
from podtune.training import loop, state

SAMPLE = Path(__file__).with_name("format_version_1")
STEPS, STOP = 10, 5  # Three steps make an epoch, so the stop is in the middle of the second.
RECORDS = [{"prompt": f"{n} squared:", "completion": f" {n * n}" * (1 + n % 3)} for n in range(14)]


@pytest.fixture(scope="module")
def job(tmp_path_factory, model_folder):
    """The vocabulary is odd, and the head is tied."""
    data = tmp_path_factory.mktemp("data") / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, RECORDS)))
    return {
        "model": model_folder("gpt_neo"),
        "data": data,
        "output": "run",
        "device": "cpu",
        "precision": "float32",
        "dropout": 0,
        "tp": 2,
        "sequence_length": 32,
        "batch_size": 4,
        "steps": STEPS,
        "learning_rate": 3e-3,
        "warmup_steps": 2,
        "weight_decay": 0.1,
    }


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    podtune.finetune(**{**job, "output": folder})
    return folder


@pytest.fixture(scope="module")
def stopped_once(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    stop({**job, "output": folder, "save_every": 3}, at=STOP)
    return folder


@pytest.fixture
def resume(job, stopped_once):
    """Continues a run that has checkpoints of steps 3 and 5."""
    shutil.copytree(stopped_once, "run")
    return functools.partial(podtune.finetune, **job, resume=True)


def assert_identical(expected, run="run"):
    assert metrics(run) == metrics(expected)
    moments = f"checkpoints/step-{STEPS}/optimiser/second_moments.safetensors"
    for name in ("model/model.safetensors", moments):
        assert Path(run, name).read_bytes() == Path(expected, name).read_bytes()


def assert_close(expected):
    for name in ("step", "loss", "grad_norm", "learning_rate", "tokens"):
        values = [[line[name] for line in metrics(run)] for run in ("run", expected)]
        np.testing.assert_allclose(*values, rtol=0, atol=1e-4, err_msg=name)
    weights = [load_file(Path(run, "model/model.safetensors")) for run in ("run", expected)]
    assert weights[0]["transformer.wte.weight"].shape == (257, 32)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def slow(**settings):
    return pytest.param(settings, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "changes",
    [
        {"tp": 1, "micro_batch_size": 2},
        slow(dp=2, micro_batch_size=1),
        slow(precision="bfloat16"),
        slow(precision="float16", offload="disk", scratch_dir="scratch"),
        slow(precision="float16", device="ipu_model"),
    ],
    ids=str,
)
def test_a_resume_at_the_same_layout_is_exact_with_dropout(job, changes, monkeypatch):
    monkeypatch.setattr("podtune.programs.training._STEPS_BEFORE_DOUBLING", 3)
    settings, seen = {**job, "dropout": 0.2, **changes}, []
    with during_steps(lambda _, batch: seen.append(batch.tokens.tolist())):
        podtune.finetune(**{**settings, "output": "unbroken"})
        stop(settings, at=STOP)
        # The micro-batches decide the masks, so a resume keeps those that it is not given.
        podtune.finetune(**{**settings, "micro_batch_size": None}, resume=True)
    assert seen[:STEPS] == seen[STEPS:] and seen[:3] != seen[3:6]
    assert_identical("unbroken")
    assert counters("run") == counters("unbroken")


@pytest.mark.parametrize("family", ["gpt_neo", pytest.param("bart", marks=pytest.mark.slow)])
def test_lora_resumes_exactly_but_only_on_its_own_base(job, model_folder, family):
    shutil.copytree(model_folder(family), "base")
    lora = {"lora_rank": 2, "lora_dropout": 0.2, "lora_targets": "q_proj,v_proj"}
    settings = {**job, **lora, "model": "base", "dp": 2, "dropout": 0.1}
    podtune.finetune(**{**settings, "output": "unbroken"})
    stop(settings, at=STOP)
    with pytest.raises(InputError, match="lora_targets was q_proj,v_proj and is now k_proj"):
        podtune.finetune(**{**settings, "lora_targets": "k_proj"}, resume=True)
    tiny_models.save(tiny_models.build(family, seed=1), "base")
    with pytest.raises(InputError, match="base now has other weights"):
        podtune.finetune(**settings, resume=True)
    run = podtune.finetune("run/settings.yaml", model=model_folder(family), resume=True)
    assert_identical("unbroken")

    shutil.rmtree(run.adapter)
    podtune.finetune("run/settings.yaml", resume=True)
    file = "adapter/adapter_model.safetensors"
    assert Path("run", file).read_bytes() == Path("unbroken", file).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("from_scratch", [False, True])
def test_an_encoder_decoder_resumes_exactly(job, model_folder, from_scratch):
    settings = {**job, "model": model_folder("bart"), "dropout": 0.1, "from_scratch": from_scratch}
    podtune.finetune(**{**settings, "output": "unbroken"})
    stop(settings, at=STOP)
    podtune.finetune(**{**settings, "tp": 3}, sequence_parallel=True, resume=True, dry_run=True)
    podtune.finetune(**settings, resume=True)
    assert_identical("unbroken")


def counters(run, step=STEPS):
    manifest = Path(run, f"checkpoints/step-{step}/checkpoint.json")
    return json.loads(manifest.read_text())["state"]["counters"]


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 1},
        {"tp": 4, "dp": 2, "offload": "disk", "scratch_dir": "scratch"},
        slow(tp=3, dp=3, recompute=True),
        slow(tp=1, dp=2, device="ipu_model", attention_serialisation=2),
    ],
    ids=str,
)
def test_a_resume_at_another_layout_agrees(resume, unbroken, layout):
    resume(**layout)
    assert_close(unbroken)


@pytest.mark.parametrize(
    "layout",
    [
        slow(tp=1, dp=4, offload="host"),
        {"tp": 2, "dp": 2, "offload": "disk", "micro_batch_size": 1, "micro_batches_per_pass": 2},
        slow(tp=1, dp=1, offload="disk", recompute=True),
        slow(tp=4, dp=3, offload="none"),
    ],
    ids=str,
)
def test_losses_do_not_depend_on_the_layout(job, unbroken, layout):
    run = podtune.finetune(**{**job, **layout}, scratch_dir="scratch")
    assert layout.items() <= vars(run.settings).items()
    assert_close(unbroken)
    assert os.listdir("scratch") == ["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)
def test_every_family_resumes_from_several_shards(job, model_folder, family, monkeypatch):
    monkeypatch.setattr("podtune.model_files.export._SHARD_BYTES", 50_000)
    settings = {**job, "model": model_folder(family), "steps": 4}
    podtune.finetune(**settings, save_every=2)
    expected = [line["loss"] for line in metrics()]
    shutil.rmtree("run/checkpoints/step-4")
    assert Path("run/checkpoints/step-2/model.safetensors.index.json").exists()
    podtune.finetune(**{**settings, "tp": 3}, resume=True)
    assert [line["loss"] for line in metrics()] == pytest.approx(expected, rel=0, abs=1e-4)


def test_float16_takes_its_own_loss_scale_after_float32(resume):
    resume(precision="float16", steps=6)
    assert counters("run", 6)["updates"] == 6 and counters("run", 6)["loss_scale"] > 1


def test_a_resume_needs_no_base_weights_and_knows_files_by_content(job, resume, unbroken):
    shutil.copytree(job["model"], "moved", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("respelt.jsonl").write_text("".join(json.dumps({"id": 1, **r}) + "\n" for r in RECORDS))
    run = resume(model="moved", data="respelt.jsonl")
    assert (run.steps, run.loss) == (STEPS, metrics()[-1]["loss"])
    assert_identical(unbroken)


@pytest.mark.parametrize("model", ["copy", "run/checkpoints/step-3"])
def test_the_same_weights_or_the_runs_own_may_be_the_model(job, resume, model, capsys):
    shutil.copytree(job["model"], "copy")
    resume(model=model, dry_run=True)
    assert "Resuming from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 1e-3}, "learning_rate was 0.003 and is now 0.001"),
        ({"seed": 1, "batch_size": 2}, "seed was 42 and is now 1; batch_size was 4 and is"),
        ({"sequence_length": 40}, "run: sequence_length was 32 and is now 40. Put"),
        ({"dropout": None}, "dropout was 0.0 and is now not given"),
        ({"append_eos": False}, "append_eos was true and is now false"),
        ({"schedule": "cosine"}, "schedule was linear"),
        ({"data": "other.jsonl"}, "data='other.jsonl' holds other examples"),
        ({"model": "windowed"}, "model='windowed' differs in windows"),
        ({"model": "retrained"}, "model='retrained' has other weights"),
        ({"tokenizer": "extended"}, "tokenizer has another vocabulary"),
        ({"steps": 4}, "steps ends the run at step 4.*Give steps=5 or more"),
        ({"steps": None, "epochs": 1}, "epochs ends the run at step 3"),
    ],
)
def test_a_different_run_is_refused_by_name(resume, changes, message):
    Path("other.jsonl").write_text("\n".join(map(json.dumps, RECORDS[::-1])))
    for name, options in {"windowed": {"window_size": 4}, "retrained": {"seed": 1}}.items():
        if name in changes.values():
            tiny_models.save(tiny_models.build("gpt_neo", **options), name)
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("extended")
    before = snapshot()
    with pytest.raises(InputError, match=message):
        resume(**changes)
    assert snapshot() == before


@pytest.mark.parametrize("flag", ["data", "eval_data"])
def test_other_examples_from_a_guessed_encoding_point_to_the_flag(job, flag):
    text = "Le garçon a préféré une crème brûlée à côté de la fenêtre, près de l'hôtel.\n"
    Path("old.txt").write_bytes(text.encode("cp1252") * 3)
    settings = {**job, flag: "old.txt", "steps": 1, "tp": 1}
    podtune.finetune(**settings, encoding="cp437")
    with pytest.raises(InputError, match=r"other examples.*old\.txt was guessed.*with encoding"):
        podtune.finetune(**settings, resume=True)
    with pytest.raises(InputError, match="other examples") as refusal:
        podtune.finetune(**settings, resume=True, encoding="cp1252")
    assert "with encoding" not in str(refusal.value)
    assert podtune.finetune(**settings, resume=True, encoding="cp437").steps == 1


def test_more_steps_continue_a_finished_run_and_stretch_its_schedule(job, unbroken, capsys):
    shutil.copytree(unbroken, "run")
    podtune.finetune(**{**job, "steps": None}, epochs=4, resume=True)
    assert "from 0.000375 at step 10 to 0.0006 at step 11" in capsys.readouterr().err
    assert metrics()[:STEPS] == metrics(unbroken)
    assert [line["learning_rate"] for line in metrics()[STEPS:]] == pytest.approx([6e-4, 3e-4])
    saved = Path("run/checkpoints/step-12/model.safetensors").read_bytes()
    assert Path("run/model/model.safetensors").read_bytes() == saved


def test_a_finished_run_is_not_trained_but_gets_its_model(job, unbroken):
    shutil.copytree(unbroken, "run")
    with during_steps(lambda *_: pytest.fail("It trained.")):
        inode = Path("run/model").stat().st_ino
        run = podtune.finetune(**job, resume=True)
        assert (run.loss, run.model.stat().st_ino) == (metrics()[-1]["loss"], inode)
        shutil.rmtree("run/model")
        podtune.finetune(**job, resume=True)
    assert_identical(unbroken)


def test_resume_starts_afresh_and_the_clock_decides_when_to_save(job, unbroken, monkeypatch):
    minutes = []
    clock = SimpleNamespace(monotonic=lambda: 60 * sum(minutes), perf_counter=loop.time.time)
    monkeypatch.setattr(loop, "time", clock)
    with during_steps(lambda *_: minutes.append(8)):
        podtune.finetune(**job, resume=True, keep_checkpoints=9)
    assert checkpoints() == ["step-10", "step-4", "step-8"]
    assert_identical(unbroken)


def test_a_checkpoint_is_a_model(job, unbroken, stopped_once):
    checkpoint = stopped_once / "checkpoints/step-3"
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = reference.generate(torch.tensor([list(b"3 squared:")]), max_new_tokens=4)
    with podtune.load(checkpoint, precision="float32") as model:
        (result,) = model.generate(["3 squared:"], max_new_tokens=4)
    assert result.token_ids == expected[0, 10:].tolist()
    run = podtune.finetune(**{**job, "model": checkpoint, "steps": 1})
    assert run.loss < metrics(unbroken)[0]["loss"]


def test_an_altered_checkpoint_is_named_and_the_one_before_is_used(resume, unbroken, capsys):
    with open("run/checkpoints/step-5/optimiser/first_moments.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\x7f")
    resume(save_every=5)
    assert "step-5 is damaged, and cannot be resumed: optimiser/first" in capsys.readouterr().err
    assert checkpoints() == ["step-10", "step-5", "step-5.damaged"]
    assert_identical(unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_the_end_of_its_step(job, number, capsys):
    handler = signal.getsignal(number)
    with signalled(2, number):
        assert main(flags(job)) == 128 + number
    assert "step-2. To continue, run again with --resume true" in capsys.readouterr().err
    assert (checkpoints(), len(metrics())) == (["step-2"], 2)
    assert signal.getsignal(number) is handler and not Path("run/model").exists()


def test_a_second_signal_does_not_wait(resume):
    with signalled(7, signal.SIGINT, signal.SIGTERM), pytest.raises(Interrupted) as stopped:
        resume()
    assert stopped.value.signal_number == signal.SIGTERM
    assert (checkpoints(), len(metrics())) == (["step-3", "step-5"], 6)


def test_a_run_works_outside_the_main_thread(resume):
    thread = threading.Thread(target=resume, kwargs={"steps": 6})
    thread.start()
    thread.join()
    assert Path("run/model").exists()


def test_diverged_weights_do_not_push_out_sound_checkpoints(resume):
    diverged = StepResult(float("nan"), float("nan"), skipped=True)
    with during_steps(lambda *_: diverged), pytest.raises(RunError, match="25 steps in a row"):
        resume(steps=100, save_every=1)
    assert checkpoints() == ["step-3", "step-5"]


def test_a_run_that_is_cut_back_to_a_diverged_checkpoint_exports_nothing(job):
    settings = {**job, "learning_rate": 1e30, "warmup_steps": 0, "tp": 1}
    stop(settings, at=1)
    with pytest.raises(RunError, match="not finite after the last update"):
        podtune.finetune(**{**settings, "steps": 1}, resume=True)
    assert not Path("run/model").exists()


def test_too_little_space_is_refused_before_training(job, monkeypatch):
    parameters = sum(p.numel() for p in tiny_models.build("gpt_neo").parameters())
    needed = (3 * 12 + 4) * parameters
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(InputError, match=r"needs 1\.4 MiB: 3 checkpoints.*keep_checkpoints"):
        podtune.finetune(**job)
    assert not Path("run").exists()
    podtune.finetune(**job, keep_checkpoints=1, dry_run=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    podtune.finetune(**job, dry_run=True)


@pytest.mark.slow
def test_two_processes_resume_what_one_saved_and_one_what_two_did(resume, unbroken):
    run = resume(instances=2, dp=2, save_every=7)
    assert (run.model, run.loss, run.settings.dp) == (Path("run/model"), metrics()[-1]["loss"], 2)
    assert_close(unbroken)
    shutil.rmtree(f"run/checkpoints/step-{STEPS}")
    resume(tp=1)
    assert_close(unbroken)


@pytest.mark.slow
def test_a_failed_save_ends_every_process_with_its_cause(resume):
    with file_size_limit(100_000), pytest.raises(RunError) as failure:
        resume(instances=2, save_every=6)
    assert failure.match("^Could not save step 6.*File too large.*step-5 is whole")
    assert checkpoints() == ["step-3", "step-5"]


@contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def leave_free():
    """Fills `disk/` but for some bytes. Where nothing can be mounted, it limits a file's size."""
    disk = Path("disk").resolve()
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    is_mounted = shutil.which("mount") and not subprocess.run(mount, capture_output=True).returncode

    @contextmanager
    def leave_free(size):
        if not is_mounted:
            with file_size_limit(min(size, 100_000)):
                yield os.strerror(errno.EFBIG)
            return
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - size))
        try:
            yield os.strerror(errno.ENOSPC)
        finally:
            (disk / "ballast").unlink()

    yield leave_free
    if is_mounted:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_fills_during_a_save_leaves_the_last_checkpoint_whole(
    job, stopped_once, unbroken, leave_free, monkeypatch, capsys
):
    shutil.copytree(stopped_once, "disk/run")
    command = flags({**job, "output": "disk/run", "resume": True, "keep_checkpoints": 1})
    before = snapshot("disk/run/checkpoints/step-5")
    write = state.write_checkpoint
    for size in (8192, 100_000, 350_000):  # It fills in the tokenizer, the weights, the moments.
        reasons = []

        def write_to_full_disk(*arguments, size=size, reasons=reasons):
            with leave_free(size) as reason:
                reasons.append(reason)
                write(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(state, "write_checkpoint", write_to_full_disk)
            assert main([*command, "--save_every=6"]) == 1
        message = capsys.readouterr().err.split("Error: ", 1)[1]
        assert message.startswith("Could not save step 6") and reasons[0] in message
        assert "step-5 is whole" in message and "--resume true" in message
        assert checkpoints("disk/run") == ["step-3", "step-5"]  # None goes before a newer is whole.
        assert snapshot("disk/run/checkpoints/step-5") == before
    assert main(command) == 0
    assert_identical(unbroken, "disk/run")


def test_format_version_1_resumes_as_pytorch_would():
    """Never rewrite the sample: it stands for the checkpoints that users already have."""
    checkpoint = shutil.copytree(SAMPLE, "run/checkpoints/step-2")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    moments = [
        load_file(f"{checkpoint}/optimiser/{n}_moments.safetensors") for n in ("first", "second")
    ]
    for name, parameter in model.named_parameters():
        saved = {"exp_avg": moments[0][name], "exp_avg_sq": moments[1][name]}
        optimiser.state[parameter] = {"step": torch.tensor(2.0), **saved}
    ids = torch.tensor([[*b"a sample", tiny_models.EOS]])
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimiser.step()

    Path("data.jsonl").write_text('{"text": "a sample"}')
    settings = {"schedule": "constant", "learning_rate": 0.01, "max_grad_norm": 0, "steps": 3}
    paths = {"model": checkpoint, "data": "data.jsonl", "output": "run"}
    run = podtune.finetune(**paths, **settings, precision="float32", tp=2, resume=True)
    assert [line["step"] for line in metrics()] == [1, 2, 3]
    assert run.loss == pytest.approx(loss.item(), abs=1e-5)
    resumed = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


def test_a_resume_that_saves_nothing_removes_nothing(job):
    podtune.finetune(**{**job, "steps": 4}, save_every=1, keep_checkpoints=4)
    podtune.finetune(**{**job, "steps": 4}, resume=True)
    assert len(os.listdir("run/checkpoints")) == 4


def test_a_full_run_outlives_the_adapter_that_it_began_from_and_replaced(job):
    job = {**job, "tp": 1, "steps": 1}
    podtune.finetune(**job, lora_rank=1)
    podtune.finetune(**{**job, "model": "run/adapter"}, overwrite=True)
    assert not Path("run/adapter").exists()
    assert podtune.finetune("run/settings.yaml", steps=2, resume=True).steps == 2


def test_a_run_outlives_the_checkpoint_that_was_given_as_its_model(job):
    podtune.finetune(**{**job, "steps": 1})
    again = {**job, "model": "run/checkpoints/step-1", "resume": True, "keep_checkpoints": 1}
    podtune.finetune(**{**again, "steps": 2})
    assert os.listdir("run/checkpoints") == ["step-2"]
    assert podtune.finetune(**{**again, "steps": 3}).steps == 3
