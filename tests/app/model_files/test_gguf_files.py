"""What `convert` puts in a GGUF file, and what it refuses."""

import sys
import weakref

import made_tokenizers
import numpy as np
import pytest
import tiny_models
import torch
from tokenizers import models, normalizers, pre_tokenizers

import podtune
from modelling.quantization import CODES, OFFSETS, SCALES, quantize
from podtune import InputError, RunError
from podtune.model_files.weights import Weights

gguf = pytest.importorskip("gguf")

_WIDE = {"hidden_size": 96, "num_attention_heads": 2, "head_dim": 96, "intermediate_size": 160}
_QWEN = {"use_sliding_window": False}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny_models.build("llama", **_WIDE).bfloat16()
    return model, tiny_models.save(model, tmp_path_factory.mktemp("llama"))


def export(model, tmp_path, name="model.gguf", **flags):
    file = podtune.convert(model=model, output=tmp_path / name, **flags)
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(np.array(tensor.data), tensor.tensor_type))


def assert_refused(folder, tmp_path, message, **flags):
    with pytest.raises(InputError, match=message):
        export(folder, tmp_path / "out", **flags)
    assert not list((tmp_path / "out").glob("*"))


@pytest.mark.parametrize(
    ("flags", "matrix", "table"),
    [
        ({}, "BF16", "BF16"),
        ({"save_precision": "float16"}, "F16", "F16"),
        ({"save_precision": "float32"}, "F32", "F32"),
        ({"quantize": "int8"}, "Q8_0", "Q8_0"),
        ({"quantize": "int4"}, "Q4_1", "Q8_0"),
    ],
)
def test_the_flags_choose_the_types(llama, tmp_path, flags, matrix, table):
    model, folder = llama
    tensors = export(folder, tmp_path, **flags)
    names = ("blk.1.ffn_gate.weight", "token_embd.weight", "output_norm.weight")
    assert [tensors[name].tensor_type.name for name in names] == [matrix, table, "F32"]
    expected = model.model.layers[1].mlp.gate_proj.weight.float()
    error = (values(tensors[names[0]]) - expected).norm() / expected.norm()
    assert error < {"Q8_0": 0.01, "Q4_1": 0.1}.get(matrix, 1e-6)


def test_int4_holds_the_refitted_groups_exactly(llama, tmp_path):
    model, folder = llama
    tensors, block = export(folder, tmp_path, quantize="int4"), model.model.layers[0]
    for name, linear, unit in (
        ("attn_output", block.self_attn.o_proj, 96),
        ("ffn_down", block.mlp.down_proj, 160),
    ):
        parts = quantize(linear.weight.detach(), 4, unit)
        codes = torch.stack([parts[CODES] // 16**place % 16 for place in (3, 2, 1, 0)], -1)
        padded = codes.flatten(2) * parts[SCALES].float() + parts[OFFSETS].float()
        expected = padded.view(96, linear.in_features // unit, -1)[:, :, :unit].flatten(1)
        assert torch.equal(values(tensors[f"blk.0.{name}.weight"]), expected)


def test_rows_that_are_not_whole_blocks_keep_their_precision(model_folder, tmp_path, capsys):
    tensors = export(model_folder("llama"), tmp_path, quantize="int8", save_precision="float16")
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == "F16"
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == "Q8_0"
    assert "blk.0.ffn_down.weight" in capsys.readouterr().err


def test_an_adapter_is_merged(model_folder, tmp_path):
    from peft_reference import make_adapter

    tuned = make_adapter(model_folder("llama"), tmp_path / "adapter", target_modules=["v_proj"])
    expected = tuned.merge_and_unload().model.layers[1].self_attn.v_proj.weight
    written = export(tmp_path / "adapter", tmp_path)["blk.1.attn_v.weight"]
    torch.testing.assert_close(values(written), expected)


def test_tensors_are_dropped_once_written(llama, tmp_path, monkeypatch):
    read, held, counts = Weights.read, [], []

    def watched(self, name):
        counts.append(sum(each() is not None for each in held))
        tensor = read(self, name).clone()
        held.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(Weights, "read", watched)
    export(llama[1], tmp_path)
    assert len(counts) > 20
    assert max(counts) <= 3  # The last one written, and the queries and keys of the next.


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt_neo", {}, "it is a GPT-Neo, and only these can: GPT-J"),
        ("t5", {}, "it is a T5"),
        ("gptj", {"activation_function": "relu"}, "lacks the activation function relu"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("mistral", {}, "ignores sliding_window, so it would be wrong after 5 tokens"),
        ("qwen2", {}, "sliding_window"),
        ("phi3", {}, "sliding_window"),
        ("qwen2", {**_QWEN, "head_dim": 12}, "head_dim of 12"),
        ("qwen3", {**_QWEN, "attention_bias": True}, "attention_bias"),
        ("qwen3", {**_QWEN, "rope_scaling": {**_YARN, "beta_slow": 0.01}}, "rope_scaling of type"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"sliding_window_pattern": 6}, "layer_types"),
        ("gemma3_text", {"rope_scaling": {**_YARN, "attention_factor": 2.0}}, "attention_factor"),
    ],
)
def test_a_network_that_would_be_wrong_is_refused(family, options, message, tmp_path):
    folder = tiny_models.save(tiny_models.build(family, **options), tmp_path / "model")
    assert_refused(folder, tmp_path, message)


def _before_bytes(step):
    return pre_tokenizers.Sequence([step, pre_tokenizers.ByteLevel(add_prefix_space=False)])


@pytest.mark.parametrize(
    ("kind", "part", "value", "message"),
    [
        ("bytes", "pre_tokenizer", _before_bytes(pre_tokenizers.Punctuation()), "Punctuation"),
        ("bytes", "pre_tokenizer", _before_bytes(pre_tokenizers.Digits()), "Digits"),
        ("bytes", "pre_tokenizer", pre_tokenizers.ByteLevel(), '"add_prefix_space": true'),
        (
            "bytes",
            "pre_tokenizer",
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            '"use_regex": false',
        ),
        ("bytes", "normalizer", normalizers.Lowercase(), "normalizer.*Lowercase"),
        ("bytes", "pre_tokenizer", pre_tokenizers.Metaspace(), "byte_fallback"),
        ("bytes", "model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
        ("prepend", "pre_tokenizer", pre_tokenizers.Digits(), "Digits"),
        ("metaspace", "normalizer", normalizers.NFKC(), "NFKC"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_name_is_refused(kind, part, value, message, tmp_path):
    tokenizer = made_tokenizers.tokenizer(kind)
    setattr(tokenizer.backend_tokenizer, part, value)
    folder = made_tokenizers.save_model(tmp_path / "model", tokenizer, vocab_size=900)
    assert_refused(folder, tmp_path, message)


def test_two_start_tokens_are_refused(tmp_path):
    tokenizer = made_tokenizers.tokenizer(adds="</s> <s> $A")
    assert_refused(made_tokenizers.save_model(tmp_path / "model", tokenizer), tmp_path, "2 start")


@pytest.mark.parametrize(
    ("weight", "flags", "message"),
    [(1e6, {"save_precision": "float16"}, "float16 cannot"), (np.nan, {}, "damaged")],
)
def test_a_weight_that_cannot_be_stored_leaves_no_file(weight, flags, message, tmp_path):
    model = tiny_models.build("gptj")
    model.lm_head.weight.data[3, 3] = weight
    assert_refused(tiny_models.save(model, tmp_path / "model"), tmp_path, message, **flags)


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(RunError, match="No space left"):
        export("tiny", tmp_path)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        export("tiny", tmp_path)
    assert (tmp_path / "model.gguf").read_text() == "mine"


def test_a_gguf_file_is_not_calibrated(tmp_path):
    flags = {"quantize": "int4", "calibration_data": "text.txt"}
    assert_refused("tiny", tmp_path, "GGUF cannot hold", **flags)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused("tiny", tmp_path, r'pip install "\.\[gguf\]"')
