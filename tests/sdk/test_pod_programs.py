"""Jobs for pods build their whole programs at full size in strict mode, and hold no weights."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from podtune.commands.plan import run as plan
from podtune.settings import PlanSettings, resolve

pytestmark = pytest.mark.slow

SHAPES = Path(__file__).resolve().parents[2] / "config"

# In a process of its own, whose peak memory is then the program's.
BUILD = """
import json, math, sys, warnings
from dataclasses import replace
from pathlib import Path
import podtune, popxl, popxl_torch
from modelling import LoRA
from podtune.device import Device
from podtune.programs.generation import GenerationProgram
from podtune.programs.scoring import ScoringProgram
from podtune.programs.training import AdamW, TrainingProgram

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

warned = []
warnings.simplefilter("ignore")
warnings.simplefilter("always", popxl_torch.PortabilityWarning)
warnings.showwarning = lambda message, *place: warned.append(str(message))
plan = json.loads(sys.argv[1])
job, shape, rank, settings = (plan[name] for name in ("job", "shape", "lora_rank", "settings"))
device = Device(settings["device"], settings["precision"], half_partials=True)
config = device.model_config(
    json.loads(Path(shape).read_text()),
    settings["tp"],
    dp=settings["dp"],
    attention_serialisation=settings.get("attention_serialisation", 1),
)
config = replace(config, lora=LoRA(rank, 2 * rank) if rank else None)
buffers, make = [], popxl.RemoteBuffer.__init__
popxl.RemoteBuffer.__init__ = lambda self, *a, **k: buffers.append(self) or make(self, *a, **k)
before = peak()
if job == "generate":
    slots, capacity = settings["batch_size"], settings["max_context"]
    program = GenerationProgram(config, device, slots=slots, capacity=capacity)
elif job == "evaluate":
    names = "micro_batch_size", "sequence_length"
    program = ScoringProgram(config, device, **{n: settings[n] for n in names})
else:
    names = "micro_batch_size", "micro_batches_per_pass", "sequence_length", "recompute"
    program = TrainingProgram(config, device, AdamW(), seed=0, **{n: settings[n] for n in names})
session = program._session
print(json.dumps({
    "growth": peak() - before,
    "warnings": warned,
    "strict": session._strict,
    "replicas": session.ir.replication_factor,
    "elements": sum(math.prod(v.shape_on_host) for v in session.ir.main_graph.variables),
    "remote": sum(
        math.prod(b.tensor_shape) * b.entries * b.tensor_dtype.as_numpy()().itemsize
        for b in buffers
    ),
}))
"""


def build(planned):
    command = [sys.executable, "-c", BUILD, json.dumps(planned)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    assert built["strict"]
    assert built["remote"] == pytest.approx(planned["needs"]["remote"]["bytes"], rel=0.01)
    return built


@pytest.mark.parametrize("preset, replicas", [("pod4", 4), ("pod16", 16), ("pod64", 64)])
def test_a_preset_builds_at_full_size(preset, replicas):
    settings = resolve(PlanSettings, preset)
    planned = plan(settings)
    assert planned["parameters"] == 6_050_882_784
    built = build(planned)
    assert (built["replicas"], built["warnings"]) == (replicas, [])
    # Training has two moments for each weight.
    assert built["elements"] == 6_050_882_784 * (1 if settings.job == "generate" else 3)
    assert built["growth"] < 2**29  # The float16 weights alone would be 11.3 GiB.


@pytest.mark.parametrize(
    "size, preset, flags",
    [
        ("8b", "pod4", {}),
        ("8b", "pod16", {}),
        ("70b", "pod16", {"job": "evaluate"}),
        ("70b", "pod64", {"lora_rank": 8}),
        ("70b", "pod64", {"job": "generate", "tp": 32, "dp": 1, "batch_size": 8}),
    ],
)
def test_a_llama_builds_at_full_size(size, preset, flags):
    shape = str(SHAPES / f"llama-3.1-{size}.json")
    planned = plan(resolve(PlanSettings, preset, shape=shape, **flags))
    assert planned["fits"], planned["advice"]
    built = build(planned)
    state = (3 if planned["lora_rank"] else 2) * planned["trained_parameters"]
    # Shards that share a key head have no copies of its weights.
    assert built["elements"] == planned["parameters"] + state
    assert built["growth"] < 2**30  # The float16 weights alone would be 15 GiB or 131 GiB.
    # The SDK copies the large tables on the host, which the plan counts.
    host_copy = r"The data of Variable\[\w+\.(embeddings\.word|head)\.weight .* the SDK copies all"
    assert [each for each in built["warnings"] if not re.match(host_copy, each)] == []
