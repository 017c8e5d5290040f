"""A config's `transformers_weights` names the file that holds the weights."""

import json

import pytest
import tiny_models
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import podtune


def name_weights(folder, name):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "transformers_weights": name}))


def in_transformers(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@pytest.mark.parametrize(
    "name, shard", [("ema/best.safetensors", "1GB"), ("best.safetensors.index.json", "50KB")]
)
def test_the_named_file_is_read_and_an_export_names_none(
    copy_model, read_model, tmp_path, name, shard
):
    folder, other = copy_model(), tiny_models.build("gptj", seed=1)
    other.save_pretrained(tmp_path / "other", max_shard_size=shard)
    (folder / "ema").mkdir()
    for file in (tmp_path / "other").glob("model*"):
        file.rename(folder / (file.name if file.name.startswith("model-") else name))
    name_weights(folder, name)
    expected = dict(other.named_parameters())
    assert_close(in_transformers(folder), expected)
    assert_close(read_model(folder), expected)
    assert_close(in_transformers(podtune.convert(model=folder, output=tmp_path / "out")), expected)


@pytest.mark.parametrize("name", ["../best.safetensors", "/best.safetensors", "best.pt", 3])
def test_a_name_that_transformers_refuses(copy_model, read_model, name):
    name_weights(folder := copy_model(), name)
    with pytest.raises(podtune.InputError, match="sets transformers_weights to"):
        read_model(folder)


def test_an_old_export_that_kept_the_key_still_opens(copy_model, read_model, capsys):
    expected = read_model(folder := copy_model())
    name_weights(folder, "best.safetensors")
    assert_close(read_model(folder), expected)
    assert "best.safetensors, which is missing" in capsys.readouterr().err
    (folder / "model.safetensors").unlink()
    with pytest.raises(podtune.InputError, match=r"no best\.safetensors.*transformers_weights"):
        read_model(folder)
