import json
import os
import pathlib
import tarfile
import zipfile

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from podtune.errors import InputError
from podtune.model_files.source import open_model

FILES = ["model.safetensors", "pytorch_model.bin"]
BIAS = "transformer.h.1.mlp.fc_out.bias"


def take_tensors(folder):
    """The folder's tensors, which it then no longer has."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def store(tensors, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def store_shards(tensors, folder, file):
    weight_map = {name: f"{number % 3}-{file}" for number, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        store(
            {name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard
        )
    (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("sharded", [False, True])
def test_every_format_gives_the_parameters(copy_model, read_model, family, file, sharded):
    folder = copy_model(family)
    tensors = take_tensors(folder)
    if sharded:
        store_shards(tensors, folder, file)
    else:
        store(tensors, folder / file)
    assert_same(read_model(folder), dict(tiny_models.build(family).named_parameters()))


def test_pickle_from_before_zip_files(copy_model, read_model):
    folder = copy_model()
    tensors = {name: tensor.half() for name, tensor in take_tensors(folder).items()}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same(read_model(folder), tensors)


def test_names_without_prefix_and_a_stored_tied_head(copy_model, read_model):
    folder = copy_model("gpt_neo")
    tensors = take_tensors(folder)
    stored = {name[len("transformer.") :]: tensor for name, tensor in tensors.items()}
    stored["lm_head.weight"] = stored["wte.weight"].clone()
    stored["h.0.attn.attention.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.bool)
    store(stored, folder / "model.safetensors")
    assert_same(read_model(folder), tensors)


def test_gpt2_as_the_hub_has_it(copy_model, read_model):
    folder = copy_model("gpt2")
    tensors = take_tensors(folder)
    stored = {name[len("transformer.") :]: tensor for name, tensor in tensors.items()}
    stored["h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
    store(stored, folder / "model.safetensors")
    assert_same(read_model(folder), tensors)
    del stored["h.0.attn.c_attn.bias"]
    store(stored, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"missing transformer\.h\.0\.attn\.c_attn\.bias"):
        read_model(folder)


@pytest.mark.parametrize("head", ["embed_out.weight", "lm_head.weight"])
def test_either_name_of_the_neox_head(copy_model, read_model, head):
    folder = copy_model("gpt_neox")
    tensors = take_tensors(folder)
    store({k.replace("embed_out.weight", head): t for k, t in tensors.items()}, folder / FILES[0])
    expected = tiny_models.build("gpt_neox").get_output_embeddings().weight
    assert_same(read_model(folder)["embed_out.weight"], expected)


def test_a_tied_head_stored_in_place_of_the_embedding(copy_model, read_model):
    folder = copy_model("gpt_neo")
    tensors = take_tensors(folder)
    stored = {name.replace("transformer.wte", "lm_head"): t for name, t in tensors.items()}
    store(stored, folder / "model.safetensors")
    assert_same(read_model(folder), tensors)


def test_a_head_that_is_said_to_be_tied_and_is_not(copy_model, read_model):
    folder = copy_model("gpt_neo")
    store({**take_tensors(folder), "lm_head.weight": torch.ones(257, 32)}, folder / FILES[0])
    with pytest.raises(InputError, match=r"lm_head\.weight differs.*tie_word_embeddings"):
        read_model(folder)


@pytest.mark.parametrize("sharded", [False, True])
def test_other_tensor_files_beside_the_model_are_passed_over(copy_model, read_model, sharded):
    folder = copy_model()
    tensors = take_tensors(folder)
    store_shards(tensors, folder, FILES[0]) if sharded else store(tensors, folder / FILES[0])
    moments = {name: tensor * 2 for name, tensor in tensors.items()}
    store(moments, folder / "first_moments.safetensors")
    store_shards(moments, folder, "second_moments.safetensors")
    assert_same(read_model(folder), tensors)


@pytest.mark.parametrize(
    "family, attention", [("gptj", "attn"), ("gpt_neo", "attn.attention"), ("gpt2", "attn")]
)
def test_stale_buffers_are_dropped(copy_model, read_model, family, attention):
    folder = copy_model(family)
    tensors = take_tensors(folder)
    stale = {}
    for layer in range(2):
        stale[f"transformer.h.{layer}.{attention}.bias"] = torch.ones(1, 1, 64, 64).tril().bool()
        stale[f"transformer.h.{layer}.{attention}.masked_bias"] = torch.tensor(-1e9)
    store({**tensors, **stale}, folder / "pytorch_model.bin")
    assert_same(read_model(folder), tensors)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors: tensors.pop(BIAS), f"missing {BIAS}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "missing lm_head.weight"),
        (lambda tensors: tensors.update({"v_head.bias": torch.ones(1)}), "unexpected v_head.bias"),
        (lambda tensors: tensors.update({BIAS: torch.ones(5)}), rf"{BIAS} .*\(5,\).*\(32,\)"),
        (lambda tensors: tensors.update({"ln_f.bias": torch.ones(32)}), "ln_f.bias twice"),
        (lambda tensors: tensors.update({BIAS: tensors[BIAS].char()}), f"{BIAS} as torch.int8"),
        (lambda tensors: [tensors.popitem() for _ in range(10)], "missing .* and 7 more"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(copy_model, read_model, change, message):
    folder = copy_model()
    tensors = take_tensors(folder)
    change(tensors)
    store(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        read_model(folder)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.999])
def test_truncated_file(copy_model, read_model, file, share):
    folder = copy_model()
    store(take_tensors(folder), folder / file)
    os.truncate(folder / file, int(share * (folder / file).stat().st_size))
    with pytest.raises(InputError, match=f"{file} is truncated"):
        read_model(folder)


@pytest.mark.parametrize("file", FILES)
def test_lfs_pointer(copy_model, read_model, file):
    folder = copy_model()
    take_tensors(folder)
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        read_model(folder)


def test_no_weights(copy_model, read_model):
    folder = copy_model()
    take_tensors(folder)
    with pytest.raises(InputError, match=r"no weights.*model\.safetensors or pytorch_model\.bin"):
        read_model(folder)


def test_missing_shard(copy_model, read_model):
    folder = copy_model()
    store_shards(take_tensors(folder), folder, "model.safetensors")
    (folder / "1-model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no 1-model\.safetensors"):
        read_model(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_lead_out_of_its_folder(copy_model, read_model, tmp_path, absolute):
    folder = copy_model()
    tensors = take_tensors(folder)
    store(tensors, tmp_path / "outside.safetensors")
    shard = str(tmp_path / "outside.safetensors") if absolute else "../outside.safetensors"
    index = {"weight_map": dict.fromkeys(tensors, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="beside its index"):
        read_model(folder)


@pytest.mark.parametrize("index", ["{", "[]", "{}", '{"weight_map": [1]}'])
def test_malformed_index(copy_model, read_model, index):
    folder = copy_model()
    take_tensors(folder)
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(InputError, match=r"model\.safetensors\.index\.json"):
        read_model(folder)


def test_a_pickle_cannot_run_code(copy_model, read_model, tmp_path):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    folder = copy_model()
    torch.save({**take_tensors(folder), "extra": Toucher()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Python objects"):
        read_model(folder)
    assert not (tmp_path / "ran").exists()


def test_archives_that_old_pytorch_would_trust_are_never_opened(
    copy_model, read_model, monkeypatch
):
    folder = copy_model()
    take_tensors(folder)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("It was loaded."))
    with tarfile.open(folder / FILES[1], "w") as archive:
        archive.add(folder / "config.json", "pickle")
    with pytest.raises(InputError, match="Python objects"):
        read_model(folder)
    with zipfile.ZipFile(folder / FILES[1], "w") as archive:
        archive.writestr("archive/constants.pkl", "")
    with pytest.raises(InputError, match="Python objects"):
        read_model(folder)


def test_a_training_checkpoint_is_not_weights(copy_model, read_model):
    folder = copy_model()
    torch.save({"model": take_tensors(folder), "step": 3}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="dictionary from names to tensors"):
        read_model(folder)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's memory counters")
@pytest.mark.parametrize("file", FILES)
def test_reading_leaves_the_file_out_of_memory(copy_model, configure, file):
    from modelling import checkpoint_shapes

    def resident_bytes():
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    class Reader:
        def load(self, read):
            start = resident_bytes()
            self.growth = 0
            for name in shapes:
                read(name).sum()
                self.growth = max(self.growth, resident_bytes() - start)

    folder = copy_model()
    take_tensors(folder)
    source = open_model(str(folder))
    source.hf_config.update(n_embd=512, n_layer=12)
    shapes = checkpoint_shapes(configure(source))
    store({name: torch.ones(shape) for name, shape in shapes.items()}, folder / file)
    size, reader = (folder / file).stat().st_size, Reader()
    source.weights(configure(source)).load_into(reader)
    (folder / file).unlink()
    assert reader.growth < size / 2
