import json
import weakref

import pytest
import tiny_models
import torch
import transformers
from torch.testing import assert_close

from podtune.model_files import export
from podtune.model_files.source import open_model


@pytest.fixture
def write(model_folder, configure):
    def write(folder, tensors, family="gptj", precision="float32"):
        source = open_model(str(model_folder(family)))
        export.export_model(folder, source, configure(source), iter(tensors), precision)

    return write


def parameters(family="gptj", seed=1):
    model = tiny_models.build(family, seed)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("sharded", [False, True])
def test_transformers_loads_it(
    write, read_model, tmp_path, monkeypatch, family, precision, sharded
):
    if sharded:
        monkeypatch.setattr(export, "_SHARD_BYTES", 20_000)
    folder = tmp_path / "run" / "model"
    write(folder, parameters(family).items(), family, precision)

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", output_loading_info=True
    )
    assert not any(report.values())
    dtype = getattr(torch, precision)
    expected = {name: tensor.to(dtype) for name, tensor in parameters(family).items()}
    assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)
    assert_close(read_model(folder), expected, rtol=0, atol=0)
    assert model.generation_config.eos_token_id == tiny_models.EOS
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("é") == [195, 169]

    assert (folder / "model.safetensors").exists() != sharded
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == [type(model).__name__]
    assert config["dtype"] == config["torch_dtype"] == precision


def test_the_tokenizer_is_spelt_for_transformers_4(write, tmp_path):
    write(tmp_path / "model", parameters().items())
    settings = json.loads((tmp_path / "model" / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_only_one_shard_is_held(write, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_BYTES", 3 * 4000)
    references, held = [], []

    def tensors():
        for number in range(20):
            tensor = torch.zeros(1000)
            references.append(weakref.ref(tensor))
            held.append(sum(reference() is not None for reference in references))
            yield str(number), tensor

    write(tmp_path / "model", tensors())
    assert max(held) == 4
