"""Write stored/ with a release of podtune. Never run it on later code to make a test pass.

Unpack the release (`git archive`) in RELEASE, and with this checkout in CHECKOUT run:

    cd RELEASE && PYTHONPATH=.:CHECKOUT/tests python -m compatibility.record

What is stored now comes from podtune 0.1.0.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from compatibility import cases, interface
from compatibility.cases import STORED
from safetensors.numpy import load_file, save_file

import podtune

RELEASE = Path(podtune.__file__).resolve().parents[1]
# Runs record absolute paths under their checksums, so they are made at one that names no machine.
WORK = Path("/tmp/podtune-release")

# The docs have these words too, but as private or for something else.
_PRIVATE = re.compile(
    r"""Config[.(](family|causal|position_offset|vocab_multiple|offset_logits)\b
    | Config[.(](frozen_head_bias|weight_bits)\b | Execution[.(]fused\b
    | TP\.dropout | EncoderBlockTP\.build\((memory|source_)
    | \.(Columns|Rows|Vocabulary)\. | Group[.(]replicas | Parameter\.(shards|init\()
    | \.(count|index|add)$""",
    re.VERBOSE,
)


def require_clear_choices(model, generation):
    """Raise if a token changes when the weights move by a thousand times float32's rounding."""
    nudged = shutil.copytree(model, WORK / "nudged", dirs_exist_ok=True)
    weights, random = load_file(model / "model.safetensors"), np.random.RandomState(0)
    for _ in range(2):
        noise = {name: random.normal(0, 1e-4, weight.shape) for name, weight in weights.items()}
        for sign in (1, -1):
            moved = {n: (w * (1 + sign * noise[n])).astype(w.dtype) for n, w in weights.items()}
            save_file(moved, nudged / "model.safetensors", {"format": "pt"})
            if _tokens(cases.generate(nudged, generation)) != _tokens(generation):
                raise SystemExit(f"{model} is near a tie. Choose other prompts.")
    shutil.rmtree(nudged)


def _tokens(generation):
    return [result["token_ids"] for results in generation.values() for result in results]


def record_families():
    results = {}
    for family in cases.FAMILIES:
        (WORK / family).mkdir()
        results[family] = cases.family_results(family, WORK / family)
        require_clear_choices(WORK / family / "model", results[family]["generation"])
    _write_json("families.json", results)


def record_runs():
    job = {"model": cases.write_model(cases.RUN_BASE, WORK / "base"), **cases.DEVICE}
    job.update(data=cases.write_data(WORK), **cases.DATA, **cases.TRAINING)
    samples = {}
    for name, flags in cases.RUNS.items():
        run = podtune.finetune(output=WORK / name, **job, **flags)
        samples[name] = cases.generate(run.model, ["sample"])
        require_clear_choices(run.model, samples[name])
        shutil.copytree(WORK / name, STORED / name, ignore=shutil.ignore_patterns("loss.png"))
    _write_json("samples.json", samples)


def record_interface():
    lines = sorted(filter(_is_public, interface.describe(WORK)))
    (STORED / "interface.txt").write_text("".join(f"{line}\n" for line in lines))


def _is_public(line):
    """Of `modelling`, only the members and arguments that its two pages show are public."""
    path = line.split()[0]
    if _PRIVATE.search(path):
        return False
    if not path.startswith("modelling."):
        return True
    pages = "".join((RELEASE / "docs" / page).read_text() for page in ("layers.md", "parallel.md"))
    code = " ".join(re.findall(r"```.*?```|`.*?`", pages, re.DOTALL))
    members = re.findall(r"\w+", re.sub(r"^modelling(\.parallel)?\.\w+", "", path))
    return set(members) <= set(re.findall(r"\w+", code))


def _write_json(name, content):
    text = json.dumps(content, indent=1)
    text = re.sub(r"\[[-+\d\s.,e]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    (STORED / name).write_text(text + "\n")


if __name__ == "__main__":
    if RELEASE in STORED.resolve().parents:
        raise SystemExit("This is the checkout's own podtune. Put a release first on PYTHONPATH.")
    WORK.mkdir()
    try:
        shutil.rmtree(STORED, ignore_errors=True)
        STORED.mkdir()
        record_interface()
        record_runs()
        record_families()
    finally:
        shutil.rmtree(WORK)
