"""Each pod preset builds its whole program for GPT-J 6B in strict mode, and holds no weights."""

import json
import subprocess
import sys

import pytest

from podtune.commands.plan import run as plan
from podtune.settings import PlanSettings, resolve

pytestmark = pytest.mark.slow

# In a process of its own, whose peak memory is then the program's.
BUILD = """
import json, math, sys, warnings
from pathlib import Path
import podtune, popxl, popxl_torch
from podtune.device import Device
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

warnings.simplefilter("error", popxl_torch.PortabilityWarning)
job, shape, settings = json.loads(sys.argv[1])
device = Device(settings["device"], settings["precision"], half_partials=True)
config = device.model_config(
    json.loads(Path(shape).read_text()),
    settings["tp"],
    dp=settings["dp"],
    attention_serialisation=settings.get("attention_serialisation", 1),
)
before = peak()
if job == "generate":
    slots = settings["batch_size"]
    program = GenerationProgram(config, device, slots=slots, capacity=config.max_positions)
else:
    names = "micro_batch_size", "micro_batches_per_pass", "sequence_length", "recompute"
    program = TrainingProgram(config, device, AdamW(), seed=0, **{n: settings[n] for n in names})
session = program._session
print(json.dumps({
    "growth": peak() - before,
    "strict": session._strict,
    "replicas": session.ir.replication_factor,
    "elements": sum(math.prod(v.shape_on_host) for v in session.ir.main_graph.variables),
}))
"""


@pytest.mark.parametrize("preset, replicas", [("pod4", 4), ("pod16", 16), ("pod64", 64)])
def test_a_preset_builds_at_full_size(preset, replicas):
    settings = resolve(PlanSettings, preset)
    planned = plan(settings)
    assert planned["parameters"] == 6_050_882_784
    job = json.dumps([settings.job, settings.shape, planned["settings"]])
    done = subprocess.run([sys.executable, "-c", BUILD, job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)

    assert built["strict"] and built["replicas"] == replicas
    # Training has two moments for each weight.
    assert built["elements"] == 6_050_882_784 * (1 if settings.job == "generate" else 3)
    assert built["growth"] < 2**29  # The float16 weights alone would be 11.3 GiB.
