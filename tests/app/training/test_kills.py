"""Real signals at seeded moments. Every resume must end bit for bit as an unbroken run does."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
STEPS, SAVE_EVERY = 7, 2
KINDS = ("save", "step", "save", "export", "step")


@pytest.fixture(scope="module")
def finetune(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    records = ({"text": f"{n} squared is {n * n}"} for n in range(10))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = (
        f"--data data.jsonl --steps {STEPS} --save_every {SAVE_EVERY} --tp 2 --dropout 0.2 "
        "--sequence_length 20 --learning_rate 1e-2 --device cpu --resume true "
        "--offload disk --scratch_dir scratch"
    )
    command = ["finetune", "--model", str(model_folder("gptj")), *flags.split()]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TOKENIZERS_PARALLELISM": "false"}
    environment.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    script = [sys.executable, Path(__file__).with_name("forking_runner.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(script, cwd=folder, env=environment, **pipes) as runner:

        def finetune(output, *fatality):
            arguments = [*command, "--output", str(output)]
            print(json.dumps([arguments, *fatality]), file=runner.stdin, flush=True)
            answer = json.loads(runner.stdout.readline())
            assert os.listdir(folder / "scratch") == ["tokens"]
            return answer

        finetune("warm-up")
        yield finetune


@pytest.fixture(scope="module")
def unbroken(finetune, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    status, moments = finetune(folder)
    assert status == 0
    return outcome(folder), moments


def outcome(run):
    """Every name, so that leftovers show, and all content that holds no timing or path."""
    files = {str(path.relative_to(run)): path for path in run.rglob("*")}
    tensors = {name: path.read_bytes() for name, path in files.items() if ".safetensors" in name}
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return sorted(files), tensors, [{**line, "tokens_per_second": 0} for line in lines]


def marked(seed):
    return pytest.param(seed, marks=[pytest.mark.soak] if seed >= 0 else [pytest.mark.slow])


@pytest.mark.parametrize("seed", [marked(seed) for seed in range(-len(KINDS), 50)])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=lambda each: each.name)
def test_a_killed_run_ends_as_an_unbroken_one(number, seed, finetune, unbroken, tmp_path):
    expected, moments = unbroken
    kind = KINDS[seed % len(KINDS)]
    moment = [kind, random.Random(str(seed)).randint(1, moments[kind])]
    is_caught = number != signal.SIGKILL
    assert finetune(tmp_path, moment, number)[0] == (128 + number if is_caught else -number)
    recorded = len((tmp_path / "metrics.jsonl").read_text().splitlines())
    saved = max((int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*")), default=0)
    assert recorded - saved <= (0 if is_caught else SAVE_EVERY)

    status, passed = finetune(tmp_path)
    assert status == 0
    assert passed.get("update", 0) == STEPS - saved
    assert outcome(tmp_path) == expected
