"""The families with fused projections, through podtune's own calls, beside Transformers."""

import json

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from harness import greedy_tokens

import podtune

TEXTS = ["the ferry left at six", "rain", "eleven sheep and a small boat"]
STEPS, RATE, EPS = 4, 3e-3, 1e-6


def train_in_transformers(model):
    """Every step takes all the texts, since they are less than one batch."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=RATE, eps=EPS, weight_decay=0)
    examples = [torch.tensor([[*text.encode(), tiny_models.EOS]]) for text in TEXTS]
    metrics = []
    for _ in range(STEPS):
        sums = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in examples]
        loss = sum(sums) / sum(map(len, TEXTS))
        optimiser.zero_grad()
        loss.backward()
        metrics.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()])
        optimiser.step()
    return metrics


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "codegen"])
@pytest.mark.parametrize("name, tp", [("cpu", 3), ("ipu_model", 2)])
def test_fine_tuning_exporting_and_generating(family, name, tp, model_folder, tmp_path):
    data, output = tmp_path / "data.jsonl", tmp_path / "run"
    data.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    layout = {"device": name, "tp": tp, "precision": "float32"}
    podtune.finetune(
        model=model_folder(family),
        data=data,
        output=output,
        steps=STEPS,
        batch_size=3,
        sequence_length=32,
        learning_rate=RATE,
        schedule="constant",
        warmup_steps=0,
        adam_epsilon=EPS,
        weight_decay=0,
        max_grad_norm=1,
        **layout,
    )
    model = tiny_models.build(family)
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    metrics = [[line["loss"], line["grad_norm"]] for line in lines]
    np.testing.assert_allclose(metrics, train_in_transformers(model), rtol=1e-4)

    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
        output / "model", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), atol=1e-4, rtol=0)

    with podtune.load(output / "model", batch_size=2, **layout) as loaded:
        results = loaded.generate(TEXTS, max_new_tokens=6)
    for text, result in zip(TEXTS, results):
        tokens, logprobs = greedy_tokens(tuned, list(text.encode()), 6)
        assert result.token_ids == tokens
        assert result.logprobs == pytest.approx(logprobs, abs=1e-4)
