"""Whole runs beside Transformers and plain AdamW, which sees each example alone and unpacked."""

import functools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_models
import torch
import transformers
from watched_runs import flags, metrics, stop

import podtune
from podtune.data.batches import Batches, Example
from podtune.programs.training import TrainingProgram

SCRIPT = Path(__file__).resolve().parents[3] / "run_finetune.py"
STEPS, WARMUP, RATE, DECAY, CLIP = 10, 3, 3e-3, 0.3, 0.25
ROWS, LENGTH, SEED = 4, 48, 7


def make_records():
    random = np.random.RandomState(0)

    def letters(count):
        return "".join(random.choice(list("abcdefgh "), count))

    answers = [1, 38, 2, 1, 30, 3, 1, 17, 2, 35, 1, 1, 9, 24, 2, 40, 1, 5]
    pairs = [{"prompt": letters(random.randint(2, 8)), "completion": letters(n)} for n in answers]
    return [*pairs, {"text": letters(21)}, {"text": letters(4)}]


RECORDS = make_records()


def ids_and_labels(record):
    prompt = record.get("prompt", "")
    ids = [*(prompt + record.get("completion", record.get("text"))).encode(), tiny_models.EOS]
    unsupervised = max(len(prompt), 1)
    return torch.tensor([ids]), torch.tensor([[-100] * unsupervised + ids[unsupervised:]])


def records_of_step(step):
    """Only the order comes from podtune: it batches stand-ins made of each record's index."""
    stand_ins = [np.full(ids_and_labels(r)[0].numel(), index) for index, r in enumerate(RECORDS)]
    examples = [Example(tokens, tokens, np.ones(len(tokens), bool)) for tokens in stand_ins]
    batch = Batches(examples, batch_size=ROWS, sequence_length=LENGTH, seed=SEED).at(step)
    return [RECORDS[index] for index in np.unique(batch.tokens[batch.segments > 0])]


@functools.lru_cache(maxsize=None)
def reference(family):
    model = tiny_models.build(family)
    return train(model), model.state_dict()


def train(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, WARMUP, STEPS)
    lines = []
    for step in range(1, STEPS + 1):
        examples = [ids_and_labels(record) for record in records_of_step(step)]
        counts = [(labels != -100).sum() for _, labels in examples]
        means = [model(ids, labels=labels).loss for ids, labels in examples]
        loss = sum(mean * count for mean, count in zip(means, counts)) / sum(counts)
        optimiser.zero_grad()
        loss.backward()
        lines.append(
            {
                "step": step,
                "loss": loss.item(),
                "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item(),
                "learning_rate": schedule.get_last_lr()[0],
                "tokens": sum(ids.numel() for ids, _ in examples),
            }
        )
        optimiser.step()
        schedule.step()
    assert min(line["grad_norm"] for line in lines) > CLIP
    return lines


@pytest.fixture
def job(family, model_folder):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return {
        "model": model_folder(family),
        "data": "data.jsonl",
        "output": "run",
        "device": "cpu",
        "precision": "float32",
        "dropout": 0,
        "batch_size": ROWS,
        "sequence_length": LENGTH,
        "seed": SEED,
        "steps": STEPS,
        "warmup_steps": WARMUP,
        "learning_rate": RATE,
        "weight_decay": DECAY,
        "max_grad_norm": CLIP,
    }


@pytest.fixture
def script(monkeypatch):
    def script(**settings):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags(settings)[1:]])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        assert stopped.value.code == 0

    return script


def assert_follows(expected):
    for name in expected[0]:
        np.testing.assert_allclose(
            [line[name] for line in metrics()],
            [line[name] for line in expected],
            rtol=0,
            atol=1e-3 if name in ("loss", "grad_norm") else 1e-12,
            err_msg=name,
        )


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize(
    ("tp", "micro_batch_size", "device", "recompute"),
    [
        (1, 4, "cpu", "false"),
        (1, 1, "cpu", "false"),
        (2, 3, "cpu", "false"),
        (4, 2, "cpu", "true"),
        (4, 1, "cpu", "false"),
        (2, 3, "ipu_model", "false"),
    ],
)
def test_ten_steps_match(family, tp, micro_batch_size, device, recompute, job, script):
    script(
        **{**job, "device": device}, tp=tp, micro_batch_size=micro_batch_size, recompute=recompute
    )
    assert_matches_transformers(family)


@pytest.mark.parametrize("family", ["gptj"])
def test_sequence_parallelism_is_used_and_changes_nothing(family, job, script, monkeypatch):
    used, enter = [], TrainingProgram.__enter__
    monkeypatch.setattr(TrainingProgram, "__enter__", lambda it: used.append(it) or enter(it))
    script(**job, tp=4, micro_batch_size=1, sequence_parallel="true")
    assert used[0].config.execution.sequence_parallel
    assert_matches_transformers(family)


def assert_matches_transformers(family):
    expected_metrics, expected_weights = reference(family)
    assert_follows(expected_metrics)
    tuned = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(tuned.state_dict(), expected_weights, rtol=0, atol=1e-4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "device"),
    [("gpt2", "cpu"), slow("gptj", "ipu_model"), slow("gpt_neox", "cpu"), slow("codegen", "cpu")],
)
def test_lora_follows_peft_across_a_resume_at_another_layout(family, device, job, script):
    job = {**job, "device": device, "lora_rank": 3, "lora_alpha": 20}
    podtune.finetune(**{**job, "output": "start", "steps": 1})  # Its one step has a rate of 0.
    expected = peft.PeftModel.from_pretrained(
        tiny_models.build(family), "start/adapter", is_trainable=True
    )
    assert not any(p.any() for name, p in expected.named_parameters() if "lora_B" in name)
    stop({**job, "tp": 2, "dp": 2}, at=6)
    script(**job, tp=3, resume="true")
    assert_follows(train(expected))

    ids = ids_and_labels(RECORDS[1])[0]
    merged = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    adapted = peft.PeftModel.from_pretrained(tiny_models.build(family), "run/adapter")
    for model in (merged, adapted):
        torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=0, atol=1e-3)
    assert (merged(ids).logits - tiny_models.build(family)(ids).logits).abs().max() > 0.1
