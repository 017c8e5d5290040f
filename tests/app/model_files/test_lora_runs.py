"""What a LoRA run writes, and what other runs make of it."""

import functools
import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
from peft_reference import (
    assert_same_logits,
    load_base,
    make_adapter,
    our_logits,
    their_logits,
)
from safetensors.torch import load_file

import podtune
from modelling import adapter_shapes
from podtune.errors import InputError
from podtune.job import Job, lora_flags
from podtune.model_files.source import open_model
from podtune.settings import FinetuneSettings
from podtune.training.start import StartOptions, for_training
from podtune.training.state import write_model

SAMPLE = Path(__file__).parent / "lora_checkpoint"
ROWS = "question,answer\nPeru,Lima\nKenya,Nairobi\nFiji,-\n"
FORMATS = {"prompt_format": "{question} →", "completion_format": " {answer}"}
LORA = {"lora_rank": 2, "lora_alpha": 5}


def finetune(model, folder, **flags):
    (folder / "data.csv").write_text(ROWS)
    flags = {"steps": 2, "tp": 2, "learning_rate": 0.02, "schedule": "constant", **FORMATS, **flags}
    paths = {"data": folder / "data.csv", "output": folder / "run", "scratch_dir": folder}
    podtune.finetune(model=model, sequence_length=24, precision="float32", **{**paths, **flags})
    return flags.get("output", folder / "run")


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def run(family):
        folder = tmp_path_factory.mktemp("lora")
        return finetune(model_folder(family), folder, **LORA, skip_rows="answer=-")

    return run


@pytest.fixture
def start():
    def start(model, output="elsewhere", **flags):
        settings = FinetuneSettings(model=model, data="data.csv", output=output, **flags)
        job = Job.open(settings)
        options = StartOptions(*(getattr(settings, name) for name in StartOptions._fields))
        return for_training(job, options, lora_flags(settings), job.source.formats)

    return start


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[pytest.mark.slow] * (family not in ("gptj", "gpt2", "bart")))
        for family in tiny_models.ALL_FAMILIES + tiny_models.SEQ2SEQ_FAMILIES
    ],
)
def test_peft_the_merged_model_and_podtune_agree(trained, model_folder, family):
    run = trained(family)
    options = peft.PeftConfig.from_pretrained(run / "adapter")
    assert options.base_model_name_or_path == str(model_folder(family))
    base = load_base(options.base_model_name_or_path)
    before = their_logits(base)
    adapted = peft.PeftModel.from_pretrained(base, run / "adapter").eval()
    stored = load_file(run / "adapter" / "adapter_model.safetensors")
    assert peft.get_peft_model_state_dict(adapted).keys() == stored.keys()
    theirs = their_logits(adapted)
    assert (theirs - before).abs().max() > 0.01
    assert_same_logits(their_logits(load_base(run / "model")), theirs)
    assert_same_logits(our_logits(run / "adapter"), theirs)


def test_peft_loads_it_by_its_folder_alone(trained):
    run = trained("gptj")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter").eval()
    assert_same_logits(their_logits(adapted), our_logits(run / "checkpoints" / "step-2"))


def test_each_folder_records_the_formats(trained, tmp_path):
    run = trained("gptj")
    podtune.convert(model=run / "adapter", output=tmp_path / "merged")
    for folder in (run / "model", run / "adapter", run / "checkpoints/step-2", tmp_path / "merged"):
        assert open_model(str(folder)).formats == (*FORMATS.values(), ("answer=-",))


def test_a_checkpoint_holds_only_the_adapter_and_its_moments(trained):
    files = list((trained("gptj") / "checkpoints" / "step-2").rglob("*.safetensors"))
    assert len(files) == 3
    assert all(".lora_" in name for file in files for name in load_file(file))


def test_resuming_and_continuing_go_on_from_the_adapter(trained, model_folder, tmp_path, capsys):
    flags = {**LORA, "skip_rows": "answer=-", "steps": 4}
    whole = losses(finetune(model_folder("gptj"), tmp_path, **flags, output=tmp_path / "whole"))
    shutil.copytree(trained("gptj"), tmp_path / "run")
    resumed = finetune(model_folder("gptj"), tmp_path, **flags, resume=True, tp=1)
    assert losses(resumed) == pytest.approx(whole, rel=1e-4)

    adapter, flags = trained("gptj") / "adapter", {"skip_rows": "answer=-", "steps": 1}
    continued = finetune(adapter, tmp_path, **flags, lora_rank=2, output=tmp_path / "continued")
    assert "Continuing the adapter" in capsys.readouterr().err
    options = "adapter_config.json"
    assert (continued / "adapter" / options).read_text() == (adapter / options).read_text()
    merged = finetune(adapter, tmp_path, **flags, output=tmp_path / "merged")
    assert "add lora_rank=2" in capsys.readouterr().err
    assert not (merged / "adapter").exists()
    assert losses(continued) + losses(merged) == pytest.approx([whole[2]] * 2, rel=1e-4)


def test_an_adapter_of_pefts_is_continued_with_its_own_options(model_folder, start, tmp_path):
    make_adapter(
        model_folder("gpt2"), tmp_path, r=4, use_rslora=True, target_modules=".*mlp.c_proj"
    )
    lora = start(tmp_path, lora_rank=4).config.lora
    assert (lora.rank, lora.alpha, lora.targets) == (4, 10, ("mlp.c_proj",))
    with pytest.raises(InputError, match="give --lora_rank 4 --lora_alpha 10 --lora_targets mlp"):
        start(tmp_path, lora_rank=8, lora_alpha=16, lora_targets="c_proj")


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"layers_to_transform": [0]}, {"rank_pattern": {"v_proj": 2}}]
)
def test_other_adapters_must_be_merged_first(model_folder, start, tmp_path, options):
    make_adapter(model_folder("gptj"), tmp_path, **options)
    with pytest.raises(InputError, match=r"not trained further.*podtune convert"):
        start(tmp_path, lora_rank=3)


def test_unknown_targets_and_a_base_that_the_run_would_replace(trained, start):
    with pytest.raises(InputError, match=r"--lora_targets.*gate_proj.*q_proj"):
        start("tiny", lora_rank=1, lora_targets="gate_proj")
    with pytest.raises(InputError, match="lies in --output"):
        start(trained("gptj") / "model", output=trained("gptj"), lora_rank=1)


def test_a_changed_base_is_noticed(copy_model, read_model, start, tmp_path, capsys):
    base = copy_model()
    run, begun = finetune(base, tmp_path, **LORA, steps=1), start(base, **LORA)
    assert begun.fingerprint
    tiny_models.save(tiny_models.build("gptj", seed=1), base)
    with pytest.raises(InputError, match="holds only an adapter"):
        finetune(base, tmp_path, **LORA, resume=True)
    with pytest.raises(InputError, match="Give the original as --base_model"):
        read_model(run / "adapter")
    stored = load_file(run / "adapter" / "adapter_model.safetensors")
    tensors = [(name.partition("base_model.model.")[2], t) for name, t in stored.items()]
    with pytest.raises(InputError, match="have changed since the run began"):
        write_model(tmp_path / "model", begun, tensors, "float32")
    our_logits(run / "adapter", base_model=str(base))
    assert "has other weights" in capsys.readouterr().err


def test_a_base_whose_pickled_tensors_overlap_is_merged(copy_model, start, tmp_path):
    base = copy_model()
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"]
    torch.save(tensors, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    begun = start(base, **LORA)
    zeros = [(name, torch.zeros(shape)) for name, shape in adapter_shapes(begun.config).items()]
    write_model(tmp_path / "model", begun, zeros, "float32")
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), tensors)


def test_the_stored_checkpoint_resumes_and_loads(tmp_path):
    """It is the first of two steps on `tiny`, with `finetune` above."""
    flags = {"lora_rank": 1, "lora_targets": "v_proj", "tp": 1}
    shutil.copytree(SAMPLE, tmp_path / "run" / "checkpoints" / "step-1")
    run = finetune("tiny", tmp_path, **flags, resume=True)
    # This finds the columns only through the formats that the checkpoint records.
    scored = podtune.evaluate(
        model=SAMPLE, data=tmp_path / "data.csv", precision="float32", scratch_dir=tmp_path
    )
    assert losses(run)[1] == pytest.approx(scored.loss, rel=1e-5) != losses(run)[0]
    moments = "optimiser/second_moments.safetensors"
    before, after = (load_file(step / moments) for step in (SAMPLE, run / "checkpoints/step-2"))
    assert all((after[name] >= 0.998 * before[name]).all() for name in before)


@pytest.mark.parametrize(
    "content, message",
    [
        ({"format_version": 2}, "format version 2"),
        ({"format_version": 1, "skip_rows": [1]}, "skip_rows of the wrong kind"),
    ],
)
def test_an_unusable_record(copy_model, content, message):
    folder = copy_model()
    (folder / "podtune.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        open_model(str(folder))


@pytest.mark.slow
def test_a_base_on_the_hub_is_recorded_with_its_commit(downloaded, tmp_path):
    name = downloaded("distilbert/distilgpt2")
    run = finetune(name, tmp_path, **LORA, learning_rate=1e-3)
    options = peft.PeftConfig.from_pretrained(run / "adapter")
    assert (options.base_model_name_or_path, len(options.revision)) == (name, 40)
    theirs = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter").eval())
    for ours in (our_logits(run / "adapter"), their_logits(load_base(run / "model"))):
        assert ours.numpy() == pytest.approx(theirs.numpy(), rel=1e-5)
