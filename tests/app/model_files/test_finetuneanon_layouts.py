import os
import pathlib
import shutil

import fork_layouts
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from podtune.device import choose_device
from podtune.errors import InputError
from podtune.generation.slots import Slots
from podtune.model_files.source import open_model
from podtune.programs.generation import GenerationProgram

WTE = "transformer.wte.weight"


@pytest.fixture
def pieces(tmp_path):
    return fork_layouts.pieces(tmp_path / "model")


def assert_is_the_gptj(tensors):
    expected = dict(fork_layouts.official_model().half().named_parameters())
    assert_close(tensors, expected, rtol=0, atol=0)


def edit_index(folder, **entries):
    torch.save({**torch.load(folder / "m.pt", weights_only=True), **entries}, folder / "m.pt")


def test_the_three_layouts_give_identical_logits(tmp_path):
    prompt, device, logits = list(b"One model, three ways"), choose_device("cpu", "float32"), []
    for layout in fork_layouts.LAYOUTS:
        source = open_model(str(layout(tmp_path / layout.__name__)))
        config = device.model_config(source.hf_config, 3)
        with GenerationProgram(config, device, slots=1, capacity=config.max_positions) as program:
            source.weights(config).load_into(program)
            logits.append(Slots(program).prefill(0, prompt))
    np.testing.assert_array_equal(logits[1], logits[0])
    np.testing.assert_array_equal(logits[2], logits[0])
    expected = fork_layouts.official_model()(torch.tensor([prompt])).logits[0, -1]
    assert_close(torch.tensor(logits[0]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("subfolder", [None, "chpt", "deep/down"])
def test_pieces(read_model, tmp_path, subfolder):
    assert_is_the_gptj(read_model(fork_layouts.pieces(tmp_path, subfolder=subfolder)))


def test_pieces_that_were_moved_up_beside_their_config(read_model, pieces):
    fork_layouts.write_config(pieces, subfolder="chpt")
    assert_is_the_gptj(read_model(pieces))


def test_a_mistyped_subfolder_is_named(read_model, tmp_path):
    fork_layouts.write_config(fork_layouts.pieces(tmp_path, subfolder="chpt"), subfolder="ckpt")
    with pytest.raises(InputError, match=r"no weights.* or ckpt/m\.pt"):
        read_model(tmp_path)


def test_pieces_without_a_config_work_with_the_official_one(read_model, pieces, model_folder):
    (pieces / "config.json").unlink()
    with pytest.raises(InputError, match=r"no config\.json.*copy in the one of EleutherAI/gpt-j"):
        read_model(pieces)
    shutil.copy(model_folder("gptj") / "config.json", pieces)
    assert_is_the_gptj(read_model(pieces))


def test_the_folder_serves_as_a_tokenizer(pieces):
    assert open_model("tiny", tokenizer=str(pieces)).tokenizer.encode("ab") == [97, 98]


@pytest.mark.parametrize("layout", [fork_layouts.one_file, fork_layouts.pieces])
def test_a_folder_without_its_head(read_model, tmp_path, layout):
    tensors = fork_layouts.fork_tensors()
    del tensors["lm_head.weight"]
    with pytest.raises(InputError, match=r"lost its head, lm_head\.weight: save_pretrained"):
        read_model(layout(tmp_path, tensors))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"jax": False}, "only GPT-J"),
        ({"attention_types": [["local"], 2]}, "only GPT-J"),
        ({"hidden_size": 64}, r"wte\.weight with shape \(257, 32\).*implies \(257, 64\)"),
        ({"num_heads": 0, "rotary_dim": None}, r"config\.json"),
    ],
)
def test_a_config_that_does_not_suit(read_model, pieces, changes, message):
    fork_layouts.write_config(pieces, **changes)
    with pytest.raises(InputError, match=message):
        read_model(pieces)


@pytest.mark.parametrize("file", ["m.pt", "b0.pt", "b1.pt"])
def test_damaged_pieces(read_model, pieces, file):
    os.truncate(pieces / file, (pieces / file).stat().st_size // 2)
    with pytest.raises(InputError, match=f"{file} is truncated"):
        read_model(pieces)
    (pieces / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=f"{file} is a Git LFS pointer"):
        read_model(pieces)
    (pieces / file).unlink()
    with pytest.raises(InputError, match=f"has no .*{file}"):
        read_model(pieces)


@pytest.mark.parametrize("entry", [7, ("b0.pt",), ("b0.pt", 7), (7, (257, 32)), torch.ones(2)])
def test_a_malformed_entry(read_model, pieces, entry):
    edit_index(pieces, **{WTE: entry})
    with pytest.raises(InputError, match=r"m\.pt must hold a dictionary"):
        read_model(pieces)


@pytest.mark.parametrize("name", ["../outside.pt", "{}/outside.pt", "..", "a\0b", "x" * 5000])
def test_an_entry_cannot_lead_out_of_the_folder(read_model, pieces, tmp_path, name):
    torch.save(torch.zeros(257, 32), tmp_path / "outside.pt")
    edit_index(pieces, **{WTE: name.format(tmp_path)})
    with pytest.raises(InputError, match=r"has no .*m\.pt lists it"):
        read_model(pieces)


@pytest.mark.parametrize("subfolder", ["../other", "..\\other", "{}/other"])
def test_a_subfolder_cannot_lead_out_of_the_folder(read_model, pieces, tmp_path, subfolder):
    shutil.copytree(pieces, tmp_path / "other")
    fork_layouts.write_config(pieces, subfolder=subfolder.format(tmp_path))
    with pytest.raises(InputError, match="leads out of the model's folder"):
        read_model(pieces)


@pytest.mark.parametrize("file", ["m.pt", "b1.pt"])
def test_neither_the_index_nor_a_piece_can_run_code(read_model, pieces, tmp_path, file):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    torch.save(Toucher(), pieces / file)
    with pytest.raises(InputError, match=f"{file} .*Python objects"):
        read_model(pieces)
    assert not (tmp_path / "ran").exists()


def magma_tensors():
    tensors = {"image_prefix.proj.weight": torch.ones(32, 8)}
    for name, tensor in fork_layouts.fork_tensors().items():
        tensors["lm." + name.replace(".mlp.", ".mlp.0.")] = tensor.contiguous()
    tensors["lm.transformer.h.0.mlp.1.adapter.0.weight"] = torch.ones(8, 32)
    return tensors


def test_magma_as_it_was_released(read_model, tmp_path):
    path = tmp_path / "mp_rank_00_model_states.pt"
    torch.save({"module": magma_tensors(), "global_steps": 1}, path)
    for model in (tmp_path, path):
        with pytest.raises(InputError, match="MAGMA's, whose adapters are not implemented"):
            read_model(model)
    assert_is_the_gptj(read_model(fork_layouts.one_file(tmp_path)))


@pytest.mark.parametrize(
    "save",
    [
        lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
        lambda tensors, folder: torch.save({"module": tensors}, folder / "pytorch_model.bin"),
        lambda tensors, folder: save_file(tensors, folder / "model.safetensors"),
    ],
)
def test_magma_under_another_name(read_model, tmp_path, save):
    fork_layouts.write_config(tmp_path, vocab_size=258)
    save(magma_tensors(), tmp_path)
    with pytest.raises(InputError, match=r"MAGMA checkpoint with adapters, such as lm\..*\.mlp\.1"):
        read_model(tmp_path)
