import json

import fork_layouts
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from podtune.cli import main
from podtune.commands import convert as command
from podtune.errors import RunError
from podtune.model_files import export
from podtune.settings import ConvertSettings

BIAS = "transformer.h.1.mlp.fc_out.bias"


def convert(model, output, *flags):
    return main(["convert", "--model", str(model), "--output", str(output), *flags])


def stored(folder):
    files = folder.glob("*.safetensors")
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)
def test_every_family_comes_back_bit_for_bit(model_folder, tmp_path, monkeypatch, family):
    monkeypatch.setattr(export, "_SHARD_BYTES", 50_000)
    assert convert(model_folder(family), tmp_path) == 0
    assert (tmp_path / "model.safetensors.index.json").exists()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_close(model.state_dict(), tiny_models.build(family).state_dict(), rtol=0, atol=0)


def test_the_flags_of_a_device_change_nothing(model_folder, tmp_path, capsys):
    flags = "--tp 2 --dp 2 --instances 2 --device cpu --precision float16 --offload disk --seed 1"
    assert convert(model_folder("gptj"), tmp_path, *flags.split()) == 0
    assert_same_bits(stored(tmp_path), stored(model_folder("gptj")))
    assert "give --save_precision float16" in capsys.readouterr().err


@pytest.mark.parametrize("layout", [fork_layouts.one_file, fork_layouts.pieces])
def test_a_finetuneanon_download_becomes_gptj(tmp_path, layout):
    output = tmp_path / "new" / "gpt-j"
    assert convert(layout(tmp_path / "old"), output) == 0
    expected = fork_layouts.official_model()
    assert_same_bits(stored(output), dict(fork_layouts.official_model().half().named_parameters()))

    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    assert (type(model).__name__, model.dtype) == ("GPTJForCausalLM", torch.float16)
    model = type(model).from_pretrained(output, dtype=torch.float32, attn_implementation="eager")
    inputs = transformers.AutoTokenizer.from_pretrained(output)("Old news", return_tensors="pt")
    assert_close(model(**inputs).logits, expected(**inputs).logits, rtol=0, atol=0)


def test_each_tensor_keeps_its_own_precision_whatever_the_config_says(copy_model, tmp_path):
    folder = copy_model()
    tensors = {name: t.bfloat16() if t.dim() == 2 else t for name, t in stored(folder).items()}
    tensors[BIAS][:3] = torch.tensor([float("nan"), -0.0, float("inf")])
    save_file(tensors, folder / "model.safetensors")
    assert convert(folder, tmp_path / "out") == 0
    assert_same_bits(stored(tmp_path / "out"), tensors)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_tensors_that_share_memory_in_a_pickle(copy_model, tmp_path):
    folder = copy_model()
    tensors = stored(folder)
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"]
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert convert(folder, tmp_path / "out") == 0
    assert_same_bits(stored(tmp_path / "out"), tensors)


def test_a_value_that_overflows_the_precision_is_refused(copy_model, tmp_path, capsys):
    folder = copy_model()
    tensors = stored(folder)
    tensors[BIAS][5] = -70_000
    save_file(tensors, folder / "model.safetensors")
    assert convert(folder, tmp_path / "out", "--save_precision", "float16") == 2
    assert f"{BIAS} holds -70000, which overflows float16" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder]

    assert convert(folder, tmp_path / "out", "--save_precision", "bfloat16") == 0
    assert_same_bits(stored(tmp_path / "out"), {k: t.bfloat16() for k, t in tensors.items()})


@pytest.mark.parametrize(
    "output, message",
    [
        ("gptj", "overwrites nothing"),
        ("gptj/config.json", "overwrites nothing"),
        ("gptj/config.json/out", "not a writable folder"),
        ("empty", "the current folder"),
    ],
)
def test_nothing_is_overwritten(copy_model, tmp_path, monkeypatch, capsys, output, message):
    folder = copy_model()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert convert(folder, tmp_path / output) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_nor_is_what_appears_during_the_conversion(tmp_path, monkeypatch):
    output = tmp_path / "out"
    output.mkdir()
    monkeypatch.setattr(export, "write_tokenizer", lambda *_: (output / "notes.txt").touch())
    with pytest.raises(RunError, match="not empty"):
        command.run(ConvertSettings(model="tiny", output=str(output)))
    assert list(tmp_path.rglob("*")) == [output, output / "notes.txt"]


@pytest.mark.parametrize(
    "fault, raised",
    [(OSError(28, "No space left"), RunError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_conversion_leaves_nothing(tmp_path, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    (tmp_path / ".out.partial" / "new" / "out").mkdir(parents=True)  # A killed one left this.
    (tmp_path / ".partial").mkdir()
    monkeypatch.setattr(export, "_name_shards", fail)
    with pytest.raises(raised):
        command.run(ConvertSettings(model="tiny", output=str(tmp_path / "out")))
    assert list(tmp_path.iterdir()) == [tmp_path / ".partial"]
