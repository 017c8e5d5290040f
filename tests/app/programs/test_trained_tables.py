"""LoRA with some tokens' rows, or with whole tables, in the training program, against PEFT."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from stepping import batch_for, program_for, reader_of, reference_logits, reference_steps, train

from modelling import LoRA, ModelConfig, trained_shapes

# Scattered over the shards, with the padding id 1, and so many that every batch has some.
TOKENS = (1, 2, *range(7, 257, 4), 256)
ROWS = "token_adapter.trainable_tokens_delta"


def with_peft(model, **options):
    """With every trained value random, so that no row equals the frozen one that it replaces."""
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2, generator=generator)
    return adapted


def our_names(parameters):
    def ours(name):
        name = name.replace("base_model.model.", "", 1).replace(".default", "")
        return name.replace(".modules_to_save", "")

    return {ours(name): p.detach() for name, p in parameters if p.requires_grad}


def assert_follows(model, adapted, lora, **options):
    expected, trained = reference_steps(adapted, 2)
    results, weights = train(model, 2, our_names(adapted.named_parameters()), lora=lora, **options)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    torch.testing.assert_close(weights, our_names(trained.items()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family, modules, tokens, options",
    [
        ("llama", ["embed_tokens"], TOKENS, {"tp": 2, "sequence_parallel": True}),
        ("gptj", ["wte", "lm_head"], TOKENS, {"tp": 3, "dp": 2}),
        ("gptj", ["wte", "lm_head"], TOKENS, {"device": "ipu_model", "dp": 2, "recompute": True}),
        ("gemma3_text", ["embed_tokens"], TOKENS[:1], {"tp": 2}),  # A shard has no row.
        ("pegasus", ["shared"], TOKENS, {"device": "ipu_model", "tp": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tokens_rows_follow_peft(family, modules, tokens, options):
    model = tiny_models.build(family)
    adapted = with_peft(model, trainable_token_indices={m: list(tokens) for m in modules})
    assert_follows(model, adapted, LoRA(3, 5.0, tokens=tokens), **options)


@pytest.mark.parametrize(
    "family, targets, theirs",
    [
        ("llama", ("lm_head",), {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            "gptj",
            ("lm_head",),
            {"modules_to_save": ["lm_head"], "trainable_token_indices": list(TOKENS)},
        ),
    ],
    ids=["tied", "only the head, with its bias"],
)
def test_whole_tables_follow_peft(family, targets, theirs):
    model = tiny_models.build(family)
    lora = LoRA(3, 5.0, targets, tokens=TOKENS)
    assert_follows(model, with_peft(model, **theirs), lora, dp=2)


@pytest.mark.parametrize(
    "family, device, precision, tolerance",
    [("gptj", "cpu", "float32", 1e-4), ("gpt2", "ipu_model", "float16", 2e-2)],
)
def test_validation_scores_the_trained_rows(family, device, precision, tolerance):
    model = tiny_models.build(family)
    modules = ["wte"] if model.config.tie_word_embeddings else ["wte", "lm_head"]
    adapted = with_peft(model, trainable_token_indices={m: list(TOKENS) for m in modules})
    batch, examples = batch_for(model, 1)
    with torch.no_grad():
        logits, _ = reference_logits(adapted, examples)
    top, second = logits.topk(2).values.T
    is_clear, choices = (top - second > 2 * tolerance).numpy(), logits.argmax(1)
    assert 0.1 < np.isin(choices, TOKENS).mean() < 0.9
    labels = torch.where(torch.arange(len(choices)) % 3 > 0, choices, (choices + 1) % 257)
    batch.labels[batch.segments > 0] = labels.numpy()
    lora = LoRA(3, 5.0, tokens=TOKENS)
    with program_for(model, device, precision, lora=lora, scores=True) as program:
        program.load(reader_of(model), "frozen")
        program.load(our_names(adapted.named_parameters()).__getitem__)
        losses, hits = (scores[batch.segments > 0] for scores in program.score(batch))
    expected = F.cross_entropy(logits, labels, reduction="none")
    np.testing.assert_allclose(losses, expected, atol=tolerance)
    np.testing.assert_array_equal(hits[is_clear], (labels == choices).numpy()[is_clear])


def test_only_the_rows_have_optimiser_state():
    config = ModelConfig.from_hf(tiny_models.build("gptj").config)
    shapes = trained_shapes(replace(config, lora=LoRA(3, 5.0, tokens=(3, 200))))
    tables = {name: shape for name, shape in shapes.items() if ".lora_" not in name}
    assert tables == {f"transformer.wte.{ROWS}": (2, 32), f"lm_head.{ROWS}": (2, 32)}
    for tokens in [(200, 3), (3, 3), (-1,), (257,)]:
        with pytest.raises(ValueError, match="ids below 257, in rising order"):
            replace(config, lora=LoRA(3, 5.0, tokens=tokens))
