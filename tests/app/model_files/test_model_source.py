import json
import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers

from podtune.errors import InputError
from podtune.model_files.source import open_model


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_tiny_is_a_gptj_with_fixed_weights(read_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = read_model("tiny")
    torch.testing.assert_close(read_model("tiny"), tensors, rtol=0, atol=0)
    config = transformers.GPTJConfig.from_dict(open_model("tiny").hf_config)
    assert (config.n_head, config.n_layer, config.n_embd, config.n_positions) == (4, 2, 64, 128)
    transformers.GPTJForCausalLM(config).load_state_dict(tensors, strict=True)
    query, key = (tensors[f"transformer.h.0.attn.{name}_proj.weight"] for name in "qk")
    assert not torch.equal(query, key)


def test_tiny_tokens_are_bytes():
    source = open_model("tiny")
    text = "".join(map(chr, range(300))) + "語🙂"
    assert source.tokenizer.encode(text) == list(text.encode())
    assert source.tokenizer.decode(list(text.encode())) == text
    assert source.eos_token_id == source.bos_token_id == 256


def test_a_folder_named_tiny_wins(copy_model, tmp_path, monkeypatch):
    copy_model("gpt_neo").rename(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    assert open_model("tiny").hf_config["model_type"] == "gpt_neo"


def test_missing_tokenizer_names_the_flag_that_cures_it(copy_model, model_folder):
    folder = copy_model()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"no tokenizer.*--tokenizer EleutherAI/"):
        open_model(str(folder))
    source = open_model(str(folder), tokenizer=str(model_folder("gpt_neo")))
    assert source.tokenizer.encode("ab") == [97, 98]


def test_tokenizer_from_vocabulary_and_merges(copy_model):
    folder = copy_model()
    for path in folder.glob("tokenizer*"):
        path.unlink()
    tiny_models.tokenizer().backend_tokenizer.model.save(str(folder))
    source = open_model(str(folder))
    assert (source.tokenizer.encode("a b"), source.eos_token_id) == ([97, 32, 98], 256)


def test_a_tokenizer_that_names_its_class_does_not_import_the_models(copy_model):
    code = (
        "import sys; from podtune.model_files.source import open_model; open_model(sys.argv[1]); "
        "sys.exit('transformers.models.llama.configuration_llama' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, copy_model("llama")], check=True)


def test_damaged_tokenizer(copy_model):
    folder = copy_model()
    (folder / "tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(InputError, match=r"tokenizer .* cannot be loaded.*--tokenizer"):
        open_model(str(folder))


@pytest.mark.parametrize("files", ["source.spm target.spm vocab.json", "tokenizer.model"])
def test_a_tokenizer_that_needs_sentencepiece_names_the_extra(copy_model, monkeypatch, files):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)  # As if it were not installed.
    folder = copy_model("marian")
    (folder / "tokenizer.json").unlink()
    for name in files.split():
        (folder / name).write_text("{}")
    with pytest.raises(InputError, match=r'pip install "\.\[sentencepiece\]"$'):
        open_model(str(folder))


def test_tokenizer_larger_than_the_embedding(read_model, tmp_path):
    folder = tiny_models.save(tiny_models.build("gptj", vocab_size=101), tmp_path)
    with pytest.raises(InputError, match=r"257 tokens.* only 101"):
        read_model(folder)


def test_code_in_a_model_folder_never_runs(copy_model, read_model, tmp_path):
    folder = copy_model()
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Fast"]})
    read_model(folder)
    assert not (tmp_path / "ran").exists()


def test_end_of_text_tokens_come_from_the_tokenizer_and_the_generation_config(copy_model):
    folder = copy_model()
    edit_json(folder / "generation_config.json", eos_token_id=[10, 50256])
    source = open_model(str(folder))
    assert (source.eos_token_id, source.eos_token_ids) == (256, [256, 10])


@pytest.mark.parametrize(
    "content, message", [(b'{\n"a": }', "line 2"), (b"[]", "object"), (b"\xff", "not valid JSON")]
)
def test_malformed_config(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"config\.json.*{message}"):
        open_model(str(tmp_path))


def test_paths_that_are_not_a_model(copy_model, tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        open_model(str(tmp_path))
    with pytest.raises(InputError, match="neither a folder nor a Hub name"):
        open_model(str(tmp_path / "absent"))
    folder = copy_model().rename(tmp_path / "model")
    with pytest.raises(InputError, match=f"Did you mean --model {folder}"):
        open_model(str(tmp_path))
    with pytest.raises(InputError, match="is a file"):
        open_model(str(folder / "model.safetensors"))
    with pytest.raises(InputError, match="--revision is for models on the Hub"):
        open_model(str(folder), "float16")
