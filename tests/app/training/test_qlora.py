"""LoRA beside quantised weights, against PEFT on the same rounded weights."""

import hashlib
import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file
from watched_runs import metrics

import podtune
from modelling.quantization import LinearScheme, Rounding

TEXTS = ["a quantised base", "keeps its bits", "and the adapter learns"]
EVERY_FAMILY = (*tiny_models.ALL_FAMILIES, *tiny_models.LLAMA_FAMILIES, "flan_t5", "bart")


def job(family="gptj", **changes):
    """A model with several groups in a row, and a last one that is not full."""
    if not Path("base").exists():
        tiny_models.save(tiny_models.build(family, hidden_size=80), "base")
    records = [{"prompt": text[:4], "completion": text[4:]} for text in TEXTS]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = {"model": "base", "data": "data.jsonl", "eval_data": "data.jsonl", "output": "run"}
    sizes = {"steps": 2, "lora_rank": 2, "quantize": "int4", "sequence_length": 32}
    steady = {"precision": "float32", "dropout": 0, "schedule": "constant"}
    return {**files, **sizes, **steady, "learning_rate": 0.03, **changes}


def loss_of(model, **flags):
    return podtune.evaluate(model=model, data="data.jsonl", precision="float32", **flags).loss


@pytest.mark.parametrize(
    ("family", "quantize", "layout"),
    [
        ("gptj", "int4", {"tp": 1}),
        ("llama", "int8", {"tp": 3, "dp": 2, "recompute": True, "sequence_parallel": True}),
        ("llama", "int4", {"tp": 2, "device": "ipu_model", "precision": "float16"}),
        ("gpt2", "int8", {"tp": 2, "device": "ipu_model"}),
    ],
)
def test_the_gradients_are_those_of_peft(family, quantize, layout):
    """After a step, the first moment with a decay of 0 is that step's gradient."""
    flags = job(family, quantize=quantize, adam_beta1=0, max_grad_norm=0, **layout)
    podtune.finetune(**flags, save_every=1)
    # The rounded base is the merged model less the adapter, as PEFT computes that.
    base = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tuned = peft.PeftModel.from_pretrained(base, "run/adapter")
    for module in tuned.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.base_layer.weight.data -= module.get_delta_weight("default").detach()
    model = peft.PeftModel.from_pretrained(
        tuned.unload(), "run/checkpoints/step-1", is_trainable=True
    )
    model.eval()
    total = count = 0
    for text in TEXTS:
        ids = torch.tensor([[*text.encode(), tiny_models.EOS]])
        logits = model(ids).logits[0, 3:-1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, 4:], reduction="sum")
        count += len(logits)
    (total / count).backward()

    error = 2e-2 if "precision" in layout else 1e-3  # The SDK's 4-bit layer is in float16.
    assert metrics()[1]["loss"] == pytest.approx(total.item() / count, abs=error / 5)
    ours = load_file("run/checkpoints/step-2/optimiser/first_moments.safetensors")
    theirs = {
        name.replace("base_model.model.", "").replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < error * gradient.norm(), name


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_merged_model_scores_what_the_run_validated(family):
    run = podtune.finetune(**job(family, tp=2, steps=1))
    assert loss_of("run/model") == pytest.approx(run.eval_loss, abs=2e-4)
    # One loss can be near by chance, so this compares with the adapter on the unrounded base too.
    record = Path("run/adapter/podtune.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "base_rounding": None}))
    changes = run.initial_eval_loss - loss_of("base"), run.eval_loss - loss_of("run/adapter")
    assert max(map(abs, changes)) > 1e-3


def test_every_way_to_run_the_adapter_gives_the_validated_model(capsys):
    run = podtune.finetune(**job("llama"))
    record = json.loads(Path("run/adapter/podtune.json").read_text())
    assert record["base_rounding"] == {"bits": 4, "group": 64, "rule": 2}
    assert json.loads(Path("run/model/config.json").read_text())["tie_word_embeddings"]
    podtune.convert(model="run/adapter", output="merged")
    capsys.readouterr()
    for model, flags in [
        ("run/adapter", {"quantize": "int4", "tp": 3}),
        ("run/adapter", {}),
        ("merged", {}),
    ]:
        assert loss_of(model, **flags) == pytest.approx(run.eval_loss, abs=2e-4)
    written = []
    for model, flags in [("run/adapter", {"quantize": "int4", "tp": 2}), ("run/model", {})]:
        with podtune.load(model, precision="float32", **flags) as loaded:
            written.append(loaded.generate("keep", max_new_tokens=12)[0].token_ids)
    assert written[0] == written[1]
    assert "another model" not in capsys.readouterr().err

    for model, bits in [("run/model", "int4"), ("run/adapter", "int8")]:
        assert loss_of(model, quantize=bits) != pytest.approx(run.eval_loss, abs=1e-5)
        assert "gives another model" in " ".join(capsys.readouterr().err.split())


def test_a_run_resumes_and_goes_on_from_its_adapter(capsys):
    whole = podtune.finetune(**job(output="whole", steps=3))
    podtune.finetune(**job())
    assert podtune.finetune(**job(steps=3, resume=True)).eval_loss == whole.eval_loss
    with pytest.raises(podtune.InputError, match="was int4 and is now int8"):
        podtune.finetune(**job(steps=4, resume=True, quantize="int8"))

    onwards = job(model="run/adapter", steps=1, overwrite=True, output="next")
    for changes in ({}, {"lora_rank": 0, "quantize": "none"}):
        further = podtune.finetune(**{**onwards, **changes})
        assert further.initial_eval_loss == pytest.approx(whole.eval_loss, abs=2e-4)
    assert "base_rounding" not in Path("next/model/podtune.json").read_text()
    assert "another model" not in capsys.readouterr().err
    podtune.finetune(**{**onwards, "quantize": "none"}, dry_run=True)
    assert "was trained beside int4 weights" in " ".join(capsys.readouterr().err.split())
    podtune.finetune(**{**onwards, "model": "run/model"}, dry_run=True)
    assert "gives another model" in " ".join(capsys.readouterr().err.split())


def test_only_an_adapter_trains_beside_quantised_weights():
    with pytest.raises(podtune.InputError, match="Quantised weights cannot be trained"):
        podtune.finetune(**job(lora_rank=0))
    Path("both.yaml").write_text("quantize: int4\n")  # For `generate`, say.
    flags = {name: value for name, value in job(lora_rank=0).items() if name != "quantize"}
    assert podtune.finetune("both.yaml", **flags, dry_run=True).settings.quantize == "none"


def test_a_rounding_from_a_later_podtune_is_refused():
    podtune.finetune(**job(steps=1))
    record = Path("run/adapter/podtune.json")
    record.write_text(record.read_text().replace('"rule": 2', '"rule": 3'))
    with pytest.raises(podtune.InputError, match="Upgrade podtune"):
        loss_of("run/adapter")


@pytest.mark.parametrize(
    ("bits", "rule", "checksum"),
    [(4, 1, "d717f58a0c19"), (8, 1, "a46ffa3d674b"), (4, 2, "cba5b7bc6cb2")],
)
def test_the_rounding_that_adapters_record_stays_as_it_is(bits, rule, checksum):
    weight = (torch.arange(4 * 100) ** 2 % 251 - 125).view(4, 100).float() ** 3 / 2**20
    codes = LinearScheme(Rounding(bits, rule), 100, 100).round(weight)["weight_compressed"]
    words = codes if bits == 8 else codes.int() & 0xFFFF
    assert hashlib.sha256(words.numpy().tobytes()).hexdigest()[:12] == checksum


def test_a_run_under_the_first_rule_resumes_and_runs_as_it_did():
    """The folder is step 1 of such a run, whose next loss was this one."""
    stored, expected = Path(__file__).with_name("rounding_rule_1"), pytest.approx(5.52037, abs=2e-5)
    flags = {"data": stored.with_name("token_rule_1") / "pairs.jsonl", "precision": "float32"}
    for quantize in ("none", "int4"):
        assert podtune.evaluate(model=stored, quantize=quantize, **flags).loss == expected
    flags.update(lora_rank=1, lora_targets=["v_proj"], quantize="int4", dropout=0)
    flags.update(schedule="constant", learning_rate=0.03)
    assert podtune.finetune(model=stored, output="next", steps=1, **flags).loss == expected
    shutil.copytree(stored, "run/checkpoints/step-1")
    assert (
        podtune.finetune(model="tiny", output="run", steps=2, resume=True, **flags).loss == expected
    )
    podtune.finetune(model="tiny", output="run", steps=3, resume=True, **flags)
    assert json.loads(Path("run/adapter/podtune.json").read_text())["base_rounding"]["rule"] == 1


def test_a_plan_counts_the_quantised_base():
    shape = Path(__file__).parents[3] / "config/gpt-j-6b.json"
    flags = {
        "model": "tiny",
        "shape": shape,
        "lora_rank": 8,
        "precision": "bfloat16",
        "offload": "none",
    }
    plans = [podtune.plan(**flags, device="cpu", quantize=bits) for bits in ("none", "int4")]
    whole, rounded = (plan.needs["host"]["parts"]["frozen weights"] for plan in plans)
    saved = 4096**2 * (11 * (2 - 4.5 / 8) + (2 - 8.5 / 8))  # The values keep 8 bits.
    assert whole - rounded == 28 * (saved - 2 * 7 * 4096)  # Each input has a bfloat16 spread.
