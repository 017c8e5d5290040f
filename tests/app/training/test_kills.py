"""Real signals at seeded moments. Every resume must end bit for bit as an unbroken run does."""

import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from watched_runs import metrics

ROOT = Path(__file__).resolve().parents[3]
STEPS, SAVE_EVERY = 7, 2
KINDS = ("save", "best", "export", "step")
SEEDS = 40
PAIRS = [{"prompt": f"{n} squared", "chosen": f" is {n * n}", "rejected": "?"} for n in range(10)]
#: Each run's records and own flags. They share out the seeds, so one more costs little time.
RUNS = {
    "full": ([{"text": row["prompt"] + row["chosen"]} for row in PAIRS], "--dropout 0.2"),
    "DPO": (PAIRS, "--lora_rank 2 --lora_dropout 0.2 --batch_size 2"),
}


@pytest.fixture(scope="module")
def finetune(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    for name, (records, _) in RUNS.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = (
        # So the best of step 6 displaces that of step 3, which the checkpoint of step 4 needs.
        f"--steps {STEPS} --save_every {SAVE_EVERY} --eval_every 3 --eval_fraction 0.2 --tp 2 "
        "--sequence_length 20 --learning_rate 1e-2 --device cpu --resume true "
        "--offload disk --scratch_dir scratch"
    )
    command = ["finetune", "--model", str(model_folder("gptj")), *flags.split()]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TOKENIZERS_PARALLELISM": "false"}
    environment.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    script = [sys.executable, Path(__file__).with_name("forking_runner.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(script, cwd=folder, env=environment, **pipes) as runner:

        def finetune(run, output, *fatality):
            own = ["--data", f"{run}.jsonl", *RUNS[run][1].split()]
            arguments = [*command, *own, "--output", str(output)]
            print(json.dumps([arguments, *fatality]), file=runner.stdin, flush=True)
            answer = json.loads(runner.stdout.readline())
            assert os.listdir(folder / "scratch") == ["tokens"]
            return answer

        finetune("full", "warm-up")
        yield finetune


@pytest.fixture(scope="module")
def unbroken(finetune, tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def unbroken(run):
        folder = tmp_path_factory.mktemp("unbroken")
        status, moments = finetune(run, folder)
        losses = [line["eval_loss"] for line in metrics(folder) if "eval_loss" in line]
        assert status == 0 and losses[1] < losses[0]
        return outcome(folder), moments

    return unbroken


def outcome(run):
    """Every name, so that leftovers show, and all content that holds no timing or path."""
    files = {str(path.relative_to(run)): path for path in run.rglob("*")}
    kept = (name for name in files if name.endswith((".safetensors", ".md")))
    return sorted(files), {name: files[name].read_bytes() for name in kept}, metrics(run)


def marked(seed):
    return pytest.param(seed, marks=[pytest.mark.soak] if seed >= 0 else [pytest.mark.slow])


@pytest.mark.parametrize("seed", [marked(seed) for seed in range(-len(KINDS), SEEDS)])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=lambda each: each.name)
def test_a_killed_run_ends_as_an_unbroken_one(number, seed, finetune, unbroken, tmp_path):
    run = list(RUNS)[max(0, seed) // len(KINDS) % len(RUNS)]
    expected, moments = unbroken(run)
    kind = KINDS[seed % len(KINDS)]
    moment = [kind, random.Random(str(seed)).randint(1, moments[kind])]
    is_caught = number != signal.SIGKILL
    assert finetune(run, tmp_path, moment, number)[0] == (128 + number if is_caught else -number)
    recorded = len(metrics(tmp_path)) if (tmp_path / "metrics.jsonl").exists() else 0
    saved = max((int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*")), default=0)
    assert recorded - saved <= (0 if is_caught else SAVE_EVERY)

    status, passed = finetune(run, tmp_path)
    assert status == 0
    assert passed.get("update", 0) == STEPS - saved
    for step, earlier in ((6, 3), (7, 6)):  # A checkpoint saved unvalidated keeps an earlier best.
        if "eval_loss" not in metrics(tmp_path / f"checkpoints/step-{step}")[-1]:
            shutil.rmtree(tmp_path / f"checkpoints/best-{earlier}")
    assert outcome(tmp_path) == expected
