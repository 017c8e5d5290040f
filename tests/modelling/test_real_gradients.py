"""Why the gradients of Pythia's last blocks are so far from float32's in bfloat16."""

import copy
import functools
from pathlib import Path
from unittest import mock

import popxl
import pytest
import torch
import transformers
from harness import run_layer
from transformers.models.gpt_neox import modeling_gpt_neox

from modelling import GPTJConfig, GPTJDecoderBlockTP
from popxl_torch import fast

pytestmark = pytest.mark.slow

PROSE = Path(__file__).with_name("prose.txt").read_text()
QKV = "attention.query_key_value.weight"


class HalfBlock(GPTJDecoderBlockTP):
    def build(self, x):
        return popxl.ops.cast(super().build(popxl.ops.cast(x, fast.bfloat16)), popxl.float32)


def rounded(t):
    """The gradient passes through unchanged."""
    return t + (t.bfloat16().to(t.dtype) - t).detach()


def calls_of(model, ids):
    """Each block's input, rotary tables and output gradient."""
    calls = []

    def note(_, args, kwargs, y):
        y.retain_grad()
        calls.append((args[0].detach(), kwargs["position_embeddings"], y))

    hooks = [b.register_forward_hook(note, with_kwargs=True) for b in model.gpt_neox.layers]
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()
    for hook in hooks:
        hook.remove()
    return [(x, tables, y.grad) for x, tables, y in calls]


def gradients(block, x, tables, upstream, autocast=False):
    dtype = block.input_layernorm.weight.dtype
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = block(x.to(dtype), None, position_embeddings=[t.to(dtype) for t in tables])
    y.backward(upstream.to(y.dtype))
    return {name: parameter.grad for name, parameter in block.named_parameters()}


def gradients_with_rounded_queries_and_keys(block, config, x, tables, upstream):
    """In float64, but for the weights and each tensor on the way to the attention scores."""
    block, rotate = copy.deepcopy(block).bfloat16().double(), modeling_gpt_neox.apply_rotary_pos_emb
    projection = block.attention.query_key_value
    projection.bias.data.view(config.heads, 3, -1)[:, 1, config.rotary_dim :] = 0
    for module in (block.input_layernorm, projection):
        module.register_forward_hook(lambda _, args, y: rounded(y))
    with mock.patch.object(
        modeling_gpt_neox, "apply_rotary_pos_emb", lambda *args: map(rounded, rotate(*args))
    ):
        return gradients(block, rounded(x), map(rounded, tables), upstream)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_rounding_weights_queries_and_keys_explains_the_whole_error(downloaded):
    name = downloaded("EleutherAI/pythia-160m")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(PROSE)[:128]])
    config, calls = GPTJConfig.from_hf(model.config, 1, fast.bfloat16, True), calls_of(model, ids)
    for number in (9, 10, 11):
        block, call, layer = model.gpt_neox.layers[number], calls[number], HalfBlock(config)
        layer.skip_initialisation()
        mapping = functools.partial(layer.import_weights, module=block)
        outcome = run_layer(layer, fast.Device("cpu"), mapping, call[0][0], call[2][0])
        ours = layer.to_hf(config, outcome.gradients)
        exact = gradients(copy.deepcopy(block).double(), *call)
        imitated = gradients_with_rounded_queries_and_keys(block, config, *call)
        others = {
            "rounded weights": gradients(copy.deepcopy(block).bfloat16().double(), *call),
            "and queries and keys": imitated,
            "podtune": ours,
            "autocast": gradients(copy.deepcopy(block), *call, autocast=True),
        }
        errors = {way: error(found[QKV], exact[QKV]) for way, found in others.items()}
        left = max(error(ours[own], imitated[own]) for own in ours)
        print(number, *(f"{way} {e:.0%};" for way, e in errors.items()), f"unexplained {left:.1%}")
        assert left < 0.03
        assert errors["podtune"] < errors["autocast"] / 2
