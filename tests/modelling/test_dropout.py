"""Which dropout masks shards share, and which they must not."""

import functools

import numpy as np
import pytest
import tiny_models
import torch
from harness import run_layer

from modelling import GPTJConfig, GPTJDecoderBlockTP, GPTJEmbeddingsTP, GPTJSelfAttentionTP

SEED = np.array([3, 4], np.uint32)
X = np.random.default_rng(0).normal(size=(64, 32))


def outputs(kind, model, module, device, x=X, tp=2, **seed):
    config = GPTJConfig.from_hf(model.config, tp, fused=device != "ipu_model")
    mapping = functools.partial(kind.hf_mapping, config, module=module)
    return run_layer(kind(config), device, mapping, x, **seed).outputs


def test_each_branch_of_a_parallel_block_has_its_own_mask_which_covers_its_bias(device):
    model = tiny_models.build("gptj", resid_pdrop=0.5)
    block = model.transformer.h[0]
    first, second = outputs(GPTJDecoderBlockTP, model, block, device, seed=SEED)
    np.testing.assert_array_equal(first, second)

    normed = block.ln_1(torch.tensor(X).float())
    fed = block.mlp(normed).detach().numpy()
    attended = outputs(GPTJDecoderBlockTP, model, block, device)[0] - X - fed
    choices = np.stack([X, X + 2 * fed, X + 2 * attended, X + 2 * (fed + attended)])
    errors = np.abs(choices - first)
    assert errors.min(axis=0).max() < 1e-4
    np.testing.assert_allclose(np.bincount(errors.argmin(axis=0).ravel()) / X.size, 0.25, atol=0.04)


@pytest.mark.filterwarnings("ignore:This model.s blocks differ")  # the first block is meant
def test_shards_drop_different_attention_weights(device):
    model = tiny_models.build("gpt_neo", attention_dropout=0.5)
    attention = model.transformer.h[0].attn.attention
    with torch.no_grad():  # the two shards get the same heads, and the output shows each
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight[16:] = projection.weight[:16]
        attention.out_proj.weight.copy_(torch.eye(32))
        attention.out_proj.bias.zero_()
    run = functools.partial(
        outputs, GPTJSelfAttentionTP, model, model.transformer.h[0].attn, device
    )
    np.testing.assert_allclose(*np.split(run()[0], 2, axis=1), atol=1e-5)
    left, right = np.split(run(seed=SEED)[0], 2, axis=1)
    assert (np.abs(left - right) > 1e-3).mean() > 0.5


def test_embeddings_drop_the_same_elements_on_every_shard(device):
    model = tiny_models.build("gptj", embd_pdrop=0.25)
    run = functools.partial(
        outputs, GPTJEmbeddingsTP, model, model.transformer, device, np.arange(64)
    )
    first, second = run(seed=SEED)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first[first != 0], run()[0][first != 0] / 0.75, rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.04
