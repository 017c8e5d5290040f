"""The folders of `convert --quantize`: what they hold, and every command's use of them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file

import podtune
from modelling import tensors
from podtune import InputError
from podtune.model_files import export

SAMPLE = Path(__file__).with_name("rounded_version_1")
TEXTS = ["rounded once", "and then only read", "at any split"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [{"prompt": text[:4], "completion": text[4:]} for text in TEXTS]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))


def loss_of(model, **flags):
    return podtune.evaluate(model=model, data="data.jsonl", precision="float32", **flags).loss


def near(loss):
    return pytest.approx(loss, abs=2e-4)


def printed(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.fixture
def rounded(model_folder):
    return podtune.convert(model=model_folder("gptj"), output="rounded", quantize="int4")


@pytest.mark.parametrize(
    "family, quantize, layout",
    [
        ("gptj", "int4", {"tp": 3}),
        ("gpt2", "int8", {"tp": 2, "dp": 2}),
        ("gpt_neox", "int4", {"tp": 2, "device": "ipu_model"}),
        ("llama", "int4", {"tp": 4}),
        ("flan_t5", "int4", {"tp": 2}),
        ("t5", "int8", {}),
        ("bart", "int4", {"offload": "disk"}),
        ("marian", "int4", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*four-bit weights in float32")
def test_it_runs_as_the_model_rounded_on_loading(
    family, quantize, layout, model_folder, monkeypatch
):
    expected = loss_of(model_folder(family), quantize=quantize, **layout)
    assert expected != loss_of(model_folder(family))
    podtune.convert(model=model_folder(family), output="rounded", quantize=quantize)
    monkeypatch.delattr(tensors, "round_module")  # Nothing is rounded again.
    assert loss_of("rounded", **layout) == expected


def test_generate_and_plan_need_no_flag(rounded, model_folder, capsys):
    given = {"model": model_folder("gptj"), "quantize": "int4"}
    texts, plans = [], []
    for flags in (given, {"model": rounded}):
        with podtune.load(**flags) as loaded:
            texts.append(loaded.generate("and", max_new_tokens=8)[0].logprobs)
        plans.append(podtune.plan(**flags, job="generate").needs["host"]["parts"])
    assert texts[0] == texts[1] and plans[0] == plans[1]
    assert "Warning" not in printed(capsys)


def test_a_large_one_is_in_shards(model_folder, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_BYTES", 30000)
    podtune.convert(model=model_folder("gptj"), output="rounded", quantize="int8")
    assert len(list(Path("rounded").glob("rounded-*.safetensors"))) > 1
    assert loss_of("rounded") == loss_of(model_folder("gptj"), quantize="int8")


def test_save_precision_leaves_the_codes_alone(rounded, model_folder):
    flags = {"quantize": "int4", "save_precision": "bfloat16"}
    half = podtune.convert(model=model_folder("gptj"), output="half", **flags)
    whole, halved = (load_file(folder / "rounded.safetensors") for folder in (rounded, half))
    for name, tensor in whole.items():
        is_part = name.startswith(("blocks.", "head."))
        assert torch.equal(halved[name], tensor if is_part else tensor.bfloat16())
    assert json.loads((half / "config.json").read_text())["dtype"] == "bfloat16"


def test_transformers_refuses_it_but_takes_it_widened(rounded):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(rounded)
    widened = podtune.convert(model=rounded, output="widened")
    model, total = transformers.AutoModelForCausalLM.from_pretrained(widened), []
    for text in TEXTS:
        ids = torch.tensor([*text.encode(), tiny_models.EOS])
        logits = model(ids[None]).logits[0, 3:-1]
        total += torch.nn.functional.cross_entropy(logits, ids[4:], reduction="none").tolist()
    assert loss_of(rounded) == near(sum(total) / len(total))


@pytest.mark.parametrize(
    "flags", [{}, {"lora_rank": 2}, {"lora_rank": 2, "quantize": "int4", "tp": 2}], ids=str
)
def test_it_is_tuned_from_the_values_of_its_codes(rounded, flags, monkeypatch, capsys):
    monkeypatch.delattr(tensors, "round_module")
    files = {"model": rounded, "data": "data.jsonl", "eval_data": "data.jsonl", "output": "run"}
    steady = {"precision": "float32", "schedule": "constant", "learning_rate": 0.01}
    podtune.finetune(**files, **steady, **flags, steps=1)
    run = podtune.finetune(**files, **steady, **flags, steps=2, resume=True)
    assert run.initial_eval_loss == near(loss_of(rounded))
    for result in filter(None, (run.model, run.adapter)):
        assert loss_of(result) == near(run.eval_loss)
    assert "another model" not in printed(capsys)


def tuned_beside(model, quantize, output="run", **flags):
    files = {"data": "data.jsonl", "eval_data": "data.jsonl", "output": output}
    steady = {"precision": "float32", "learning_rate": 0.01, "lora_rank": 2, "steps": 2}
    return podtune.finetune(model=model, quantize=quantize, **files, **steady, **flags)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_an_adapter_that_cannot_stay_beside_the_codes_is_not_rounded(rounded, quantize):
    adapter = tuned_beside(rounded, quantize).adapter
    if quantize == "int4":  # Our layers have one alpha.
        options = json.loads((adapter / "adapter_config.json").read_text())
        options["alpha_pattern"] = {"fc_in": 1}
        (adapter / "adapter_config.json").write_text(json.dumps(options))
    merged = podtune.convert(model=adapter, output="merged")
    assert loss_of(adapter) == near(loss_of(merged))
    planned = (podtune.plan(model=each, job="evaluate").needs["host"] for each in (adapter, merged))
    assert next(planned)["parts"] == next(planned)["parts"]


@pytest.mark.parametrize("first, then", [("int4", "none"), ("none", "int4"), ("int8", "int4")])
def test_tuning_on_is_warned_of_only_if_the_base_differs(rounded, first, then, capsys):
    earlier = tuned_beside(rounded, first)
    capsys.readouterr()
    later = tuned_beside(earlier.adapter, then, output="later")
    assert ("another model" in printed(capsys)) == (first == "int8")
    assert first == "int8" or later.initial_eval_loss == near(earlier.eval_loss)


def test_a_draft_keeps_the_bits_of_its_folder(rounded, model_folder, monkeypatch):
    draft = podtune.convert(model=model_folder("gptj"), output="draft", quantize="int8")
    monkeypatch.delattr(tensors, "round_module")
    texts = []
    for flags in ({}, {"draft_model": draft}):
        with podtune.load(rounded, **flags) as loaded:
            texts.append(loaded.generate("and", max_new_tokens=8)[0].token_ids)
    assert texts[0] == texts[1]


def test_rounding_it_again_is_warned_of(rounded, capsys):
    assert loss_of(rounded, quantize="int8") == pytest.approx(loss_of(rounded), abs=0.02)
    assert "rounding them again loses more" in printed(capsys)
    podtune.convert(model=rounded, output="twice", quantize="int4")
    assert "rounding them again loses more" in printed(capsys)


@pytest.mark.parametrize("family", ["gptj", "llama", "flan_t5"])
def test_calibration_brings_the_answers_nearer(family, model_folder, capsys):
    prose = (Path(__file__).parents[2] / "modelling" / "prose.txt").read_text()
    pairs = [(prose[n : n + 20], prose[n + 20 : n + 50]) for n in range(0, 4000, 50)]
    flags = {"model": model_folder(family), "quantize": "int4"}
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    podtune.convert(**flags, output="plain")
    podtune.convert(**flags, output="calibrated", calibration_data=records, calibration_tokens=1000)
    assert "Calibrating on 1," in (text := printed(capsys)) and "under 4,096 tokens" in text

    def logits(folder):
        kind = "Seq2SeqLM" if family == "flan_t5" else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
        ids = torch.tensor(list(prose.encode()[:4000])).view(-1, 50)
        return model(ids, labels=ids).logits

    exact = logits(flags["model"])
    plain, calibrated = (
        (logits(podtune.convert(model=name, output=f"{name}-widened")) - exact).norm()
        for name in ("plain", "calibrated")
    )
    assert calibrated < 0.95 * plain


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"quantize": "int8", "calibration_data": "data.jsonl"}, "needs quantize='int4'"),
        ({"calibration_data": "data.jsonl"}, "needs quantize='int4'"),
        ({"quantize": "int4", "calibration_data": "absent.txt"}, "absent.txt"),
    ],
)
def test_mistakes_in_calibration_write_nothing(flags, message):
    with pytest.raises(InputError, match=message):
        podtune.convert(model="tiny", output="rounded", **flags)
    assert not Path("rounded").exists()


@pytest.mark.parametrize("flags", [{}, {"calibration_tokens": 9}, {"prompt_format": "{q}"}])
def test_calibration_flags_without_data_are_warned_of(flags, capsys):
    podtune.convert(model="tiny", output="rounded", quantize="int4", **flags)
    assert ("only to read" in printed(capsys)) == bool(flags)


def test_a_weight_that_cannot_be_rounded_is_named():
    model = tiny_models.build("gptj")
    model.transformer.h[1].mlp.fc_in.weight.data[3, 4] = torch.inf
    with pytest.raises(InputError, match=r"blocks.1.feed_forward.intermediate.*not finite"):
        podtune.convert(model=tiny_models.save(model, "base"), output="rounded", quantize="int4")
    assert not Path("rounded").exists()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: None, "missing or misshapen"),
        (lambda t: t[1:].clone(), "missing or misshapen"),
        (torch.Tensor.int, "torch.int32, not torch.int16"),
    ],
)
def test_wrong_codes_are_named(rounded, change, message):
    file, name = rounded / "rounded.safetensors", "blocks.1.attention.qkv.weight_compressed"
    held = {key: t.clone() for key, t in load_file(file).items()}
    held[name] = change(held[name])
    save_file({key: t for key, t in held.items() if t is not None}, file)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        loss_of(rounded)


@pytest.mark.parametrize("lost", ["podtune.json", "rounded.safetensors"])
def test_a_lost_file_is_named(rounded, lost):
    (rounded / lost).unlink()
    with pytest.raises(InputError, match=f"no {lost}"):
        loss_of(rounded)


def test_the_first_format_opens():
    assert loss_of(shutil.copytree(SAMPLE, "copy"), tp=2) == near(5.89999)
