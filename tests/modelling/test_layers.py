"""Each layer's outputs, gradients and weight mappings against Transformers."""

import functools
from dataclasses import replace

import numpy as np
import popxl
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from harness import run_layer
from transformers import GPTNeoConfig
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoMLP

from modelling import (
    GPTJConfig,
    GPTJDecoderBlockTP,
    GPTJEmbeddingsTP,
    GPTJFeedForwardTP,
    GPTJLMHeadModelTP,
    GPTJModelTP,
    GPTJSelfAttentionTP,
    LoRA,
    adapter_shapes,
    checkpoint_shapes,
    initial_tensors,
)
from modelling.lora import TOKEN_ROWS

BATCH, LENGTH = 2, 13  # longer than GPT-Neo's window
IDS = np.random.default_rng(0).integers(257, size=(BATCH, LENGTH))
IDS[0, :2] = 0, 256
POSITIONS = np.tile(np.arange(LENGTH), (BATCH, 1))

each_family = pytest.mark.parametrize("family", tiny_models.FAMILIES)
each_tp = pytest.mark.parametrize("tp", [1, 2, 3, 4])


def config_for(model, tp, device):
    return GPTJConfig.from_hf(model.config, tensor_parallel=tp, fused=device != "ipu_model")


def call_in_place(model, module):
    """What Transformers passes to one of its modules, and a function that calls it so again."""
    seen = []
    hook = module.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True)
    model(torch.tensor(IDS), use_cache=False)
    hook.remove()
    args, kwargs = seen[0]
    x = args[0] if args else kwargs.pop("hidden_states")

    def call(x):
        y = module(x, *args[1:], **kwargs)
        return y[0] if isinstance(y, tuple) else y

    return x.detach(), call


def compare(layer, device, module, reference, x, **others):
    """`reference(x)` is Transformers' result, from the parameters of `module`."""
    config, kind = layer.config, type(layer)
    leaf = torch.as_tensor(x).clone().requires_grad_(isinstance(x, torch.Tensor))
    expected = reference(leaf)
    expected = expected.flatten(0, 1) if expected.dim() == 3 else expected
    upstream = (
        torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)) / BATCH / LENGTH
    )
    expected.backward(upstream)

    mapping = functools.partial(kind.hf_mapping, config, module=module)
    flat = x.flatten(0, 1) if leaf.requires_grad else x
    outcome = run_layer(layer, device, mapping, flat, upstream, **others)

    close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
    for replica, output in enumerate(outcome.outputs):
        close(output, expected.detach())
        if leaf.requires_grad:
            close(outcome.input_gradients[replica], leaf.grad.flatten(0, 1))
    used = {name: p for name, p in module.named_parameters() if p.grad is not None}
    gradients = {name: parameter.grad for name, parameter in used.items()}
    torch.testing.assert_close(kind.to_hf(config, outcome.gradients), gradients, atol=1e-4, rtol=0)
    torch.testing.assert_close(kind.to_hf(config, outcome.weights), used, atol=0, rtol=0)


@each_family
@each_tp
def test_feed_forward(family, tp, device):
    model = tiny_models.build(family)
    mlp = model.transformer.h[0].mlp
    x, call = call_in_place(model, mlp)
    compare(GPTJFeedForwardTP(config_for(model, tp, device)), device, mlp, call, x)


@each_family
@each_tp
def test_attention(family, tp, device):
    model = tiny_models.build(family)
    attention = model.transformer.h[0].attn
    x, call = call_in_place(model, attention)
    layer = GPTJSelfAttentionTP(config_for(model, tp, device))
    compare(layer, device, attention, call, x, positions=POSITIONS, window=64)


@each_family
@each_tp
def test_block(family, tp, device):
    model = tiny_models.build(family)
    config, block = config_for(model, tp, device), model.transformer.h[1]
    x, call = call_in_place(model, block)
    window = {"window": config.windows[1]} if config.windows else {}
    compare(GPTJDecoderBlockTP(config), device, block, call, x, positions=POSITIONS, **window)


@each_family
@each_tp
def test_embeddings(family, tp, device):
    model = tiny_models.build(family)
    body = model.transformer

    def reference(ids):
        return body.wte(ids) + (body.wpe(torch.tensor(POSITIONS)) if family == "gpt_neo" else 0)

    compare(GPTJEmbeddingsTP(config_for(model, tp, device)), device, body, reference, IDS)


@each_family
@each_tp
def test_model(family, tp, device):
    model = tiny_models.build(family)
    layer, body = GPTJModelTP(config_for(model, tp, device)), model.transformer
    compare(layer, device, body, lambda ids: body(ids).last_hidden_state, IDS)


@each_family
@each_tp
def test_logits(family, tp, device):
    model = tiny_models.build(family)
    layer = GPTJLMHeadModelTP(config_for(model, tp, device))
    compare(layer, device, model, lambda ids: model(ids).logits, IDS)


def test_logits_with_the_rows_that_lora_trains(device):
    model, tokens = tiny_models.build("gptj"), sorted({0, 256, *IDS.ravel()[::2].tolist()})
    config = replace(config_for(model, 2, device), lora=LoRA(1, 1, ("fc_in",), 0, tuple(tokens)))
    first = initial_tensors(config, seed=0)
    state = {name: first(name) for name in adapter_shapes(config)}
    state.update({name: tensor.clone() for name, tensor in model.state_dict().items()})
    for table in ("transformer.wte", "lm_head"):
        state[f"{table}.{TOKEN_ROWS}"] = state[f"{table}.weight"][tokens]
        state[f"{table}.weight"][tokens] = 7.0
    layer = GPTJLMHeadModelTP(config)
    found = run_layer(layer, device, lambda variables: layer.import_weights(variables, state), IDS)
    expected = model(torch.tensor(IDS)).logits.flatten(0, 1).detach()
    np.testing.assert_allclose(found.outputs[1], expected, atol=1e-4)


def compare_losses(model, tp, device, ids):
    labels = np.where(ids % 3 == 1, -100, np.roll(ids, -1))

    def reference(ids):
        logits = model(ids).logits.flatten(0, 1)
        return F.cross_entropy(logits, torch.tensor(labels).flatten(), reduction="none")

    layer = GPTJLMHeadModelTP(config_for(model, tp, device))
    compare(layer, device, model, reference, ids, labels=labels)


@each_family
@each_tp
def test_losses(family, tp, device):
    compare_losses(tiny_models.build(family), tp, device, IDS)


def test_a_shard_may_hold_only_padding(device):
    model = tiny_models.build("gptj", vocab_size=5, n_inner=5, bos_token_id=0, eos_token_id=0)
    compare_losses(model, 4, device, IDS % 5)


@pytest.mark.parametrize(
    "family, options",
    [
        ("gptj", {"tie_word_embeddings": True, "activation_function": "gelu", "rotary_dim": 8}),
        ("gptj", {"activation_function": "silu", "layer_norm_epsilon": 0.1}),
        ("gpt_neo", {"tie_word_embeddings": False, "activation_function": "relu"}),
        ("gpt_neo", {"activation_function": "gelu_fast", "intermediate_size": 50}),
    ],
    ids=str,
)
def test_config_options_are_honoured(family, options, device):
    compare_losses(tiny_models.build(family, **options), 2, device, IDS)


@each_family
def test_checkpoint_shapes_are_those_of_transformers(family):
    model = tiny_models.build(family)
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert checkpoint_shapes(GPTJConfig.from_hf(model.config, 3)) == expected


@each_tp
def test_feed_forward_from_finetuneanon_with_a_size_of_its_own(tp, device):
    torch.manual_seed(0)
    mlp = GPTNeoMLP(50, GPTNeoConfig(hidden_size=32)).eval()
    config = config_for(tiny_models.build("gptj"), tp, device)
    x = torch.randn(7, 32)
    mapping = functools.partial(GPTJFeedForwardTP.finetuneanon_mapping, config, module=mlp)
    outcome = run_layer(GPTJFeedForwardTP(config, ff_size=50), device, mapping, x)
    assert set(outcome.weights) == {
        "intermediate.weight",
        "intermediate.bias",
        "output.weight",
        "bias",
    }
    np.testing.assert_allclose(outcome.outputs[-1], mlp(x).detach(), atol=1e-5)

    official = {
        k.replace("c_fc", "fc_in").replace("c_proj", "fc_out"): v
        for k, v in mlp.state_dict().items()
    }
    exported = GPTJFeedForwardTP.to_hf(config, outcome.weights, official)
    torch.testing.assert_close(exported, official, atol=0, rtol=0)


@pytest.mark.parametrize(
    "kind, prefix",
    [
        (GPTJSelfAttentionTP, "transformer.h.0.attn."),
        (GPTJDecoderBlockTP, "transformer.h.0."),
        (GPTJEmbeddingsTP, "transformer."),
        (GPTJModelTP, "transformer."),
        (GPTJLMHeadModelTP, ""),
    ],
)
def test_finetuneanon_names_give_the_same_weights(kind, prefix):
    model = tiny_models.build("gptj")
    official, fork = {}, {}
    for name, tensor in model.state_dict().items():
        renamed = name.replace("attn.", "attn.attention.").replace("fc_in", "c_fc")
        if name.startswith(prefix):
            official[name[len(prefix) :]] = tensor
            fork[renamed.replace("fc_out", "c_proj")[len(prefix) :]] = tensor
    config = GPTJConfig.from_hf(model.config, tensor_parallel=2)
    takes_ids = "h.0" not in prefix
    with popxl.Ir(2).main_graph:
        x = popxl.constant(IDS if takes_ids else np.zeros((4, 32)))
        variables = kind(config).create_graph(x)[0].init()
    expected = kind.hf_mapping(config, variables, official)
    found = kind.finetuneanon_mapping(config, variables, fork)
    assert found.keys() == expected.keys() == set(variables.values_flat())
    for variable, array in expected.items():
        np.testing.assert_array_equal(found[variable], array)


def test_a_missing_or_misshapen_tensor_is_named():
    model = tiny_models.build("gptj")
    config, state = GPTJConfig.from_hf(model.config, 2), model.transformer.h[0].mlp.state_dict()
    with popxl.Ir(2).main_graph:
        variables = (
            GPTJFeedForwardTP(config).create_graph(popxl.constant(np.zeros((4, 32))))[0].init()
        )
    with pytest.raises(ValueError, match=r"no c_fc\.weight"):
        GPTJFeedForwardTP.finetuneanon_mapping(config, variables, state)
    with pytest.raises(ValueError, match=r"fc_out\.weight does not fit"):
        GPTJFeedForwardTP.hf_mapping(
            config, variables, {**state, "fc_out.weight": torch.zeros(3, 3)}
        )


@pytest.mark.parametrize("family, pairs", [("gptj", 1), ("gpt_neo", 2)])
def test_a_block_reduces_once_for_each_split_region(family, pairs):
    config = GPTJConfig.from_hf(tiny_models.build(family).config, 2)
    with popxl.Ir(2).main_graph:
        _, graph = GPTJDecoderBlockTP(config).create_graph(popxl.constant(np.zeros((4, 32))))
    names = [node.op.name for node in graph.graph._core.nodes if "reduce" in node.op.name]
    assert names == pairs * [
        "replicated_all_reduce_identical_inputs",
        "replicated_all_reduce_identical_grad_inputs",
    ]


def variables_of(layer, x, prefix=None):
    with popxl.Ir(layer.group.size).main_graph:
        factories, _ = layer.create_graph(popxl.constant(x))
        factories.init(prefix)  # so that the names of the second set clash
        return factories.init(prefix)


@pytest.mark.parametrize("prefix", [None, "mlp"])
def test_to_hf_takes_the_result_of_a_mapping(prefix):
    model = tiny_models.build("gptj")
    config, mlp = GPTJConfig.from_hf(model.config, 2), model.transformer.h[0].mlp
    variables = variables_of(GPTJFeedForwardTP(config), np.zeros((4, 32)), prefix)
    state = GPTJFeedForwardTP.to_hf(config, GPTJFeedForwardTP.hf_mapping(config, variables, mlp))
    torch.testing.assert_close(state, dict(mlp.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options, message",
    [({"vocab_size": 258}, r"wte\.weight does not fit"), ({"n_layer": 3}, r"h\.2\.ln_1\.weight")],
)
def test_a_module_of_another_config_is_refused_even_if_padding_would_hide_it(options, message):
    config = GPTJConfig.from_hf(tiny_models.build("gptj").config, 4)
    variables = variables_of(GPTJLMHeadModelTP(config), IDS)
    with pytest.raises(ValueError, match=message):
        GPTJLMHeadModelTP.hf_mapping(config, variables, tiny_models.build("gptj", **options))


def test_a_block_alone_warns_when_it_has_to_assume_its_window():
    config = GPTJConfig.from_hf(tiny_models.build("gpt_neo").config)
    with pytest.warns(UserWarning, match="first block's"):
        variables_of(GPTJDecoderBlockTP(config), np.zeros((9, 32)))


@pytest.mark.parametrize(
    "kind, x, others, message",
    [
        # Transformers would repeat one row of positions for the whole batch.
        (GPTJModelTP, IDS, {"positions": POSITIONS[:1]}, r"26 tokens, not .* \(1, 13\)"),
        (GPTJModelTP, IDS, {"positions": POSITIONS.T}, r"that shape, not \(13, 2\)"),
        (GPTJModelTP, IDS, {"positions": POSITIONS / 2}, "must be integers"),
        (GPTJModelTP, IDS, {"positions": POSITIONS, "segments": IDS.T}, r"shape \(13, 2\), but"),
        (GPTJModelTP, IDS, {"segments": IDS}, "Segments need positions"),
        (GPTJDecoderBlockTP, np.zeros((26, 32)), {"positions": POSITIONS[:1]}, "26 tokens"),
        (GPTJSelfAttentionTP, np.zeros((13, 32)), {"positions": POSITIONS[0]}, "batch, length"),
        (GPTJLMHeadModelTP, IDS, {"labels": IDS[:, 1:]}, r"labels .* \(2, 12\)"),
    ],
)
def test_inputs_that_do_not_fit_the_tokens_are_refused(kind, x, others, message):
    layer = kind(GPTJConfig.from_hf(tiny_models.build("gptj").config))
    with pytest.raises(ValueError, match=message):
        run_layer(layer, "ipu_model", None, x, **others)


def test_a_label_beyond_the_vocabulary_has_an_infinite_loss(device):
    model = tiny_models.build("gptj")
    layer = GPTJLMHeadModelTP(config_for(model, 2, device))
    mapping = functools.partial(layer.import_weights, module=model)
    losses = run_layer(layer, device, mapping, IDS[0, :4], labels=[256, 257, 999, -1]).outputs[0]
    first = -model(torch.tensor(IDS[:1, :1])).logits.log_softmax(2)[0, 0, 256].item()
    assert losses.tolist() == pytest.approx([first, np.inf, np.inf, 0], abs=1e-4)
