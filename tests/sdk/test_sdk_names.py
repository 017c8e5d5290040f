"""The application may use only what sdk_names.txt lists, all of which Poplar SDK 3.4 has."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import popart
import pytest
import sdk_uses
import tiny_models

import popxl_torch
from modelling import LoRA, initial_tensors
from podtune.data.batches import Batch
from podtune.device import choose_device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = [file for name in ("modelling", "podtune") for file in (CHECKOUT / name).rglob("*.py")]
ADVICE = "If the SDK has these, add them to sdk_names.txt. If not, an IPU cannot run this."


def train_and_generate(family, tp, dp, savers):
    """The savers are all that saves memory: recomputation, LoRA, quantisation and so on."""
    options = tiny_models.build(family).config.to_dict()
    device = choose_device("ipu_hw", "float16")
    device = replace(device, half_partials=savers, remote_code_load=savers)
    config = device.model_config(options, tp, 0.1, dp, 1 + savers, sequence_parallel=savers)
    config = replace(config, lora=LoRA(2, 4.0, dropout=0.1, tokens=(2, 5)) if savers else None)
    read = initial_tensors(config, seed=0)
    sizes = {"micro_batch_size": 1, "sequence_length": 4, "micro_batches_per_pass": 1 + savers}
    tokens = np.arange(8).reshape(2, 4)
    fields = (tokens, tokens % 4, np.ones_like(tokens))
    batch = Batch(tokens, *fields, *fields)
    with TrainingProgram(
        config, device, AdamW(), seed=0, recompute=savers, scores=True, **sizes
    ) as program:
        program.load(read, "frozen")
        program.load(read)
        program.step(batch, 1, 1e-3)
        program.score(batch)
        program.load(dict(program.tensors("first_moments")).__getitem__, "first_moments")
    config = device.model_config(options, tp, dp=dp, quantize="int4" if savers else "none")
    with GenerationProgram(config, device, slots=2 * dp, capacity=config.max_positions) as program:
        program.load(read)
        slots = Slots(program)
        slots.prefill(0, [1, 2])
        slots.fork({dp: 0})
        slots.extend({0: 3})


def test_every_imported_name_and_keyword_is_the_sdks():
    uses = sdk_uses.named_in(SOURCE)
    assert {"popxl.Session", "popxl.ops.gather(zero_OOR=)"} <= set(uses)
    assert sdk_uses.unlisted(uses) == {}, ADVICE


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, tp, dp, savers",
    [
        ("gptj", 2, 2, True),
        ("gpt_neo", 1, 1, False),
        ("gpt_neox", 2, 1, False),
        ("bart", 2, 1, False),
    ],
)
def test_every_member_used_on_an_ipu_is_the_sdks(family, tp, dp, savers, monkeypatch):
    # As beside the SDK, where fast mode cannot be imported.
    monkeypatch.setattr(popart, "versionString", lambda: "3.4.0")
    monkeypatch.delattr(popxl_torch, "fast", raising=False)
    monkeypatch.setitem(sys.modules, "popxl_torch.fast", None)
    with sdk_uses.members_used_by(SOURCE) as uses:
        train_and_generate(family, tp, dp, savers)
    assert {"Session.run_with_outputs", "Tensor.reshape", "Ir.num_host_transfers"} <= set(uses)
    assert sdk_uses.unlisted(uses) == {}, ADVICE


def test_the_check_finds_what_the_sdk_lacks(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import popxl as xl\n"
        "from popxl import ops\n"
        "with xl.Ir().main_graph:\n"
        "    t = ops.init((2, 2), xl.float32)\n"
        "    t._value, t.reshape((4,))\n"
        "def never_called():\n"
        "    from popxl_addons.layers import RMSNorm\n"
        "    return ops.softmax(t, dim=1), xl.bfloat16\n"
    )
    assert sdk_uses.unlisted(sdk_uses.named_in([program])) == {
        "popxl_addons.layers.RMSNorm": f"{program}:7",
        "popxl.ops.softmax(dim=)": f"{program}:8",
        "popxl.bfloat16": f"{program}:8",
    }
    with sdk_uses.members_used_by([program]) as uses:
        runpy.run_path(str(program))
    assert sdk_uses.unlisted(uses) == {"Tensor._value": f"{program}:5"}
