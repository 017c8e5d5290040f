"""The layers of an encoder-decoder, used alone, against Transformers and PyTorch."""

import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import popxl
import pytest
import tiny_models
import torch
from harness import run_layer
from transformers import AutoConfig, AutoModelForSeq2SeqLM

import modelling
from modelling import (
    EncoderBlockTP,
    EncoderDecoderModelTP,
    GPTJDecoderBlockTP,
    GPTJLMHeadModelTP,
    ModelConfig,
    checkpoint_shapes,
    initial_tensors,
)


def config_for(model, tp, device="ipu_model", **changes):
    config = ModelConfig.from_hf(model.config, tp, fused=device != "ipu_model")
    return replace(config, **changes)


def assert_matches(layer_class, config, device, module, x, expected, **others):
    """In outputs, and in the gradients of the input and of each parameter."""
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(upstream)
    outcome = run_layer(
        layer_class(config),
        device,
        lambda variables: layer_class.hf_mapping(config, variables, module),
        x.detach().numpy(),
        upstream.numpy(),
        **others,
    )
    for output in outcome.outputs:
        np.testing.assert_allclose(output, expected.detach(), atol=1e-4)
    for gradient in outcome.input_gradients if x.is_floating_point() else ():
        np.testing.assert_allclose(gradient, x.grad, atol=1e-4)
    state, gradients = (layer_class.to_hf(config, t) for t in (outcome.weights, outcome.gradients))
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            assert torch.equal(state[name], parameter)
            torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-4, rtol=1e-4)


def hidden_states(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_()


def first(result):
    return (result[0] if isinstance(result, tuple) else result)[0]


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("family", ["bart", "pegasus"])  # norms after, and before
def test_blocks(family, tp, device):
    model = tiny_models.build(family)
    config, encoder, decoder = (
        config_for(model, tp, device),
        model.model.encoder,
        model.model.decoder,
    )
    x = hidden_states(7, 32)
    expected = first(encoder.layers[0](x[None], None))
    assert_matches(EncoderBlockTP, config, device, encoder.layers[0], x, expected)

    x, memory = hidden_states(7, 32), hidden_states(5, 32).detach()
    causal = torch.full((1, 1, 7, 7), -1e30).triu(1)
    block = decoder.layers[0]
    expected = first(block(x[None], causal, encoder_hidden_states=memory[None]))
    assert_matches(GPTJDecoderBlockTP, config, device, block, x, expected, memory=memory.numpy())


def test_each_row_of_a_lone_block_sees_only_its_own_source(device):
    model = tiny_models.build("bart")
    block, x, memory = model.model.decoder.layers[0], hidden_states(8, 32), hidden_states(6, 32)
    causal = torch.full((2, 1, 4, 4), -1e30).triu(1)
    y = block(x.view(2, 4, 32), causal, encoder_hidden_states=memory.view(2, 3, 32))
    expected = (y[0] if isinstance(y, tuple) else y).flatten(0, 1)
    others = {
        "positions": [range(4)] * 2,
        "memory": memory.detach(),
        "source_positions": [range(3)] * 2,
    }
    config = config_for(model, 3, device)
    assert_matches(GPTJDecoderBlockTP, config, device, block, x, expected, **others)


@pytest.mark.parametrize(
    "others, message",
    [
        ({"positions": [[0, 1]] * 2}, "make 2 rows, but the source makes 1"),
        ({"source_positions": [[0, 1, 2]]}, r"source_positions .* 6 tokens, not .* \(1, 3\)"),
        ({"source_segments": [[1] * 6]}, "both segments and source_segments"),
    ],
)
def test_a_memory_whose_rows_are_unclear_is_refused(others, message):
    block = GPTJDecoderBlockTP(config_for(tiny_models.build("bart"), 1))
    with pytest.raises(ValueError, match=message):
        run_layer(block, "ipu_model", None, np.zeros((4, 32)), memory=np.zeros((6, 32)), **others)


def test_a_mask_on_the_source_alone_is_refused():
    model = EncoderDecoderModelTP(config_for(tiny_models.build("bart"), 1))
    source = {"source_ids": [[5, 1]], "source_positions": [[0, 1]], "source_segments": [[1, 0]]}
    with pytest.raises(ValueError, match="both segments and source_segments"):
        run_layer(model, "ipu_model", None, [[2]], **source)


@pytest.mark.parametrize("family", ["bart", "pegasus"])
def test_a_decoder_block_without_cross_attention(family, device):
    model = tiny_models.build(family)
    x, block = hidden_states(7, 32), model.model.decoder.layers[0]
    expected = first(block(x[None], torch.full((1, 1, 7, 7), -1e30).triu(1)))
    config = config_for(model, 3, device, encoder=None)
    assert_matches(GPTJDecoderBlockTP, config, device, block, x, expected)


@pytest.mark.parametrize(
    "family, tp, tied",
    [("bart", 1, True), ("bart", 4, False), ("marian", 2, True), ("pegasus", 3, True)],
)
def test_the_whole_model(family, tp, tied, device):
    model = tiny_models.build(family)
    if not tied:  # with the embeddings still shared, which no config of Transformers' can say
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 0.5)
    ids, source = torch.tensor([[256, 1, 7, 200], [256, 9, 9, 3]]), torch.tensor([[5, 1, 6]] * 2)
    expected = model(source, decoder_input_ids=ids).logits.flatten(0, 1)
    config = config_for(model, tp, device, tied_head=tied)
    assert_matches(EncoderDecoderModelTP, config, device, model, ids, expected, source_ids=source)


def test_from_scratch():
    model = tiny_models.build("bart", vocab_size=1001)
    draws = {tp: initial_tensors(config_for(model, tp), seed=3) for tp in (1, 3)}
    for name, shape in checkpoint_shapes(config_for(model, 1)).items():
        assert draws[1](name).shape == shape
        assert torch.equal(draws[1](name), draws[3](name))
    table = draws[3]("model.shared.weight")
    assert table.std() == pytest.approx(1001**-0.5, rel=0.02)
    assert [row for row in range(1001) if not table[row].any()] == [model.config.pad_token_id]
    assert not torch.equal(table, initial_tensors(config_for(model, 3), 4)("model.shared.weight"))
    for tp in (1, 2, 3, 4):
        parameters = EncoderDecoderModelTP(config_for(model, tp)).parameters()
        rows = parameters["encoder.embeddings.word.weight"].shard_shape[0] * tp
        assert rows % (8 * tp) == 0 and 1001 <= rows < 1001 + 8 * tp


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"parallel_block": True}, "parallel block"),
        ({"rotary_dim": 4}, "Sinusoidal positions clash with a rotary_dim of 4"),
        ({"dtype": torch.float16}, "such as popxl.float16, not torch.float16"),
        ({"padding_id": 257}, "padding token, 257, is not among the model's 257"),
        ({"decoder_start_id": None}, "decoder_start_token_id"),
    ],
)
def test_clashing_options_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        config_for(tiny_models.build("pegasus"), 1, **changes)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"encoder_attention_heads": 5}, "5 heads do not divide a width of 1024"),
        ({"encoder_attention_heads": 2}, "2 attention heads cannot be split 4 ways"),
        ({"is_encoder_decoder": False}, "is_encoder_decoder to false"),
        ({"decoder_vocab_size": 7}, "decoder_vocab_size"),
        ({"share_encoder_decoder_embeddings": False}, "only in Marian"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig.from_hf({"model_type": "bart", **options}, 4)


def test_a_source_is_not_forgotten():
    config = config_for(tiny_models.build("bart"), 1)
    with pytest.raises(ValueError, match="EncoderDecoderModelTP"):
        run_layer(GPTJLMHeadModelTP(config), "ipu_model", None, [1, 2])
    with pytest.raises(ValueError, match="needs `memory`"):
        run_layer(GPTJDecoderBlockTP(config), "ipu_model", None, np.zeros((2, 32)))


def test_wrong_shapes_are_refused():
    config = config_for(tiny_models.build("bart"), 2)
    with pytest.raises(ValueError, match="2 rows of ids, but 1 of source_ids"):
        run_layer(EncoderDecoderModelTP(config), "ipu_model", None, [[1], [2]], source_ids=[1, 2])
    with pytest.raises(ValueError, match=r"takes \(tokens, 32\), not \(2, 3, 32\)"):
        run_layer(EncoderBlockTP(config), "ipu_model", None, np.zeros((2, 3, 32)))
    with pytest.raises(ValueError, match=r"takes \(tokens, 32\), not \(3, 8\)"):
        x, memory = np.zeros((2, 32)), np.zeros((3, 8))
        run_layer(GPTJDecoderBlockTP(config), "ipu_model", None, x, memory=memory)


def test_a_layer_has_the_methods_of_a_tp_module():
    model = tiny_models.build("bart")
    dense, layer = model.model.encoder.layers[0], EncoderBlockTP(config_for(model, 3))
    with popxl.Ir(3).main_graph:
        variables = layer.create_graph(popxl.constant(np.zeros((2, 32))))[0].init()
    arrays = layer.import_weights(variables, dense)
    state = layer.export_weights(variables, arrays)
    torch.testing.assert_close(state, dict(dense.state_dict()), rtol=0, atol=0)
    for name, shard in layer.import_shard(dense, 1).items():
        array = arrays[variables[name]]
        np.testing.assert_array_equal(shard, array if array.shape == shard.shape else array[1])
    with pytest.raises(ValueError, match="from a ModelConfig"):
        EncoderBlockTP.import_module(dense, 3)


def test_the_documented_mixture_of_options():
    """No family has it, so the reference is Pegasus without its final norms and tied head."""
    page = (Path(__file__).parents[2] / "docs" / "layers.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**names["options"])).eval()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.model.encoder.layer_norm = model.model.decoder.layer_norm = torch.nn.Identity()
    assert not model.load_state_dict(names["state"], strict=False).unexpected_keys
    source, ids = (torch.tensor(names[name]) for name in ("source", "target"))
    expected = model(source, decoder_input_ids=ids).logits.flatten(0, 1).detach()
    np.testing.assert_allclose(names["logits"][0], expected, atol=1e-4)


def test_every_public_name_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    for package, page in ((modelling, "layers.md"), (modelling.parallel, "parallel.md")):
        text = (docs / page).read_text()
        assert [name for name in package.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_every_field_of_the_config_is_documented_or_called_private():
    text = (Path(__file__).parents[2] / "docs" / "layers.md").read_text()
    assert [field.name for field in fields(ModelConfig) if f"`{field.name}`" not in text] == []
    for kind in (modelling.Dropout, modelling.Encoder, modelling.Execution, modelling.LoRA):
        documented = re.search(rf"`{kind.__name__}\((.*?)\)`", text)[1].split(", ")
        names = [argument.partition("=")[0] for argument in documented]
        assert names == [field.name for field in fields(kind)][: len(names)]
