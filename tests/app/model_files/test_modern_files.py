"""The Llama-style families and T5, from their files through a run to Transformers and PEFT."""

import json
import shutil

import peft
import pytest
import tiny_models
import torch
from peft_reference import assert_same_logits, load_base, make_adapter, our_logits, their_logits
from safetensors.torch import load_file, save_file

import podtune
from podtune.device import Device

FAMILIES = (*tiny_models.LLAMA_FAMILIES, *tiny_models.T5_FAMILIES)
each_family = pytest.mark.parametrize("family", FAMILIES)


def tune(base, output, **options):
    data = output.parent / "pairs.jsonl"
    data.write_text(json.dumps({"prompt": "The ferry left", "completion": " at six"}))
    sizes = {"steps": 2, "learning_rate": 1e-2, "sequence_length": 32, "precision": "float32"}
    return podtune.finetune(model=base, data=data, output=output, **{**sizes, **options})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, remove=(), **changes):
    kept = {key: value for key, value in config_of(folder).items() if key not in remove}
    (folder / "config.json").write_text(json.dumps({**kept, **changes}))


@each_family
def test_an_adapter_and_its_merged_model_load_in_peft_and_transformers(
    family, model_folder, tmp_path
):
    targets = {"llama": "q_proj,v_proj,up_proj", "qwen3": "k_proj,o_proj", "t5": "q,v"}
    base, run = model_folder(family), tmp_path / "run"
    tune(base, run, lora_rank=2, lora_targets=targets.get(family, ()), tp=4)
    ours = our_logits(run / "adapter")
    assert (ours - their_logits(load_base(base))).abs().max() > 0.01
    assert_same_logits(ours, their_logits(load_base(run / "model")))
    assert_same_logits(
        ours, their_logits(peft.PeftModel.from_pretrained(load_base(base), run / "adapter"))
    )


@pytest.mark.parametrize(
    "family, targets", [("llama", ["q_proj", "v_proj", "up_proj"]), ("phi3", None), ("t5", None)]
)
def test_an_adapter_of_pefts_has_its_loss_in_training(family, targets, model_folder, tmp_path):
    make_adapter(model_folder(family), tmp_path / "given", target_modules=targets or "all-linear")
    run = tmp_path / "run"
    tune(tmp_path / "given", run, lora_rank=3, tp=4, steps=1)
    merged = podtune.evaluate(
        model=tmp_path / "given", data=tmp_path / "pairs.jsonl", precision="float32"
    )
    assert json.loads((run / "metrics.jsonl").read_text())["loss"] == pytest.approx(
        merged.loss, abs=1e-4
    )


@each_family
def test_a_split_model_verifies(family, model_folder):
    report = podtune.verify(
        model=model_folder(family), tp=4, precision="float32", sequence_length=12
    )
    assert report.passed and {"generate", "finetune"} <= {check["part"] for check in report.checks}


def test_an_export_has_each_key_head_once(tmp_path):
    base = tiny_models.save(tiny_models.build("llama", num_attention_heads=8), tmp_path / "base")
    tune(base, tmp_path / "run", tp=8)
    tuned = load_base(tmp_path / "run/model")
    assert tuned.model.layers[0].self_attn.k_proj.weight.shape == (2 * 4, 32)
    assert_same_logits(our_logits(tmp_path / "run/model"), their_logits(tuned))


@pytest.mark.parametrize(
    "family, options, older",
    [
        ("gpt_neox", {"rotary_emb_base": 50}, {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
            {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}},
        ),
        ("phi3", {}, {"partial_rotary_factor": 0.5}),
        (
            "gemma3_text",
            {"rope_local_base_freq": 7.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"rope_local_base_freq": 7, "rope_scaling": {"type": "linear", "factor": 8}},
        ),
    ],
)
def test_an_export_spells_its_rotation_for_transformers_4_too(family, options, older, tmp_path):
    model = tiny_models.build(family, **options)
    copy = podtune.convert(
        model=tiny_models.save(model, tmp_path / "base"), output=tmp_path / "copy"
    )
    assert {key: config_of(copy).get(key) for key in older} == older
    assert_same_logits(their_logits(load_base(copy)), their_logits(model))
    edit_config(copy, remove=["rope_parameters"])
    assert_same_logits(our_logits(copy), their_logits(model))


def t5_in_a_file(kind, folder):
    """Return the model, after saving it in one of the ways that T5s come."""
    model = tiny_models.build("t5" if kind.startswith("original") else "flan_t5")
    if kind == "tied but unscaled":
        model.lm_head.weight = model.shared.weight
    if kind == "original with a head of its own":
        model.lm_head.weight = torch.nn.Parameter(torch.randn(257, 32))
    tiny_models.save(model, folder)
    if kind in ("original, as published", "flan, as published", "without shared"):
        edit_config(folder, ["scale_decoder_outputs"], tie_word_embeddings="original" in kind)
    if kind == "without shared":
        tensors = load_file(folder / "model.safetensors")
        tensors = {name: t for name, t in tensors.items() if "embed_tokens" not in name}
        tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model


@pytest.mark.parametrize(
    "kind, tied_in_4",
    [
        ("original, as published", True),
        ("original, saved again", True),
        ("original with a head of its own", False),
        ("flan, as published", False),
        ("flan, saved again", False),
        ("without shared", False),
        ("tied but unscaled", False),
    ],
)
def test_a_t5s_head_and_its_scale(kind, tied_in_4, tmp_path):
    expected = their_logits(t5_in_a_file(kind, tmp_path / "base"))
    assert_same_logits(our_logits(tmp_path / "base"), expected)
    copy = podtune.convert(model=tmp_path / "base", output=tmp_path / "copy")
    assert_same_logits(their_logits(load_base(copy)), expected)
    assert_same_logits(our_logits(copy), expected)
    assert config_of(copy)["tie_word_embeddings"] is tied_in_4
    assert ("lm_head.weight" in load_file(copy / "model.safetensors")) is not tied_in_4


def test_a_t5_run_resumes(tmp_path):
    t5_in_a_file("tied but unscaled", tmp_path / "base")
    tune(tmp_path / "base", tmp_path / "run", save_every=1)
    before = load_file(tmp_path / "run/model/model.safetensors")
    shutil.rmtree(tmp_path / "run/checkpoints/step-2")
    shutil.rmtree(tmp_path / "run/model")
    tune(tmp_path / "base", tmp_path / "run", save_every=1, resume=True)
    torch.testing.assert_close(load_file(tmp_path / "run/model/model.safetensors"), before)


@pytest.mark.parametrize("family", ["flan_t5", "gemma3_text"])
def test_float16_is_refused_where_activations_overflow_it(family, model_folder, tmp_path):
    job = {"model": model_folder(family), "precision": "float16"}
    for call in (
        lambda: podtune.load(**job),
        lambda: podtune.evaluate(**job, data=__file__),
        lambda: tune(job["model"], tmp_path / "run", precision="float16"),
    ):
        with pytest.raises(podtune.InputError, match=r"overflow float16.*bfloat16"):
            call()
    on_a_pod = Device("ipu_hw", "float16").suited_to(config_of(job["model"]), is_auto=True)
    assert on_a_pod.precision == "float32"


def test_a_t5_whose_stream_passes_float16s_range_runs_by_default(tmp_path):
    model = tiny_models.build("flan_t5")
    for name, parameter in model.named_parameters():
        parameter.data *= 1e5 if name.endswith("wo.weight") else 1
    base = tiny_models.save(model, tmp_path / "base")
    tune(base, tmp_path / "run", precision="auto", steps=1)
    exact = podtune.evaluate(model=base, data=tmp_path / "pairs.jsonl", precision="float32")
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert first["loss"] == pytest.approx(exact.loss, rel=0.02)


def test_layerdrop_matters_only_in_training(tmp_path):
    model = tiny_models.build("bart", encoder_layerdrop=0.5)
    base = tiny_models.save(model, tmp_path / "base")
    with podtune.load(base, precision="float32") as loaded:
        [result] = loaded.generate([list(b"An adapter on a base")], max_new_tokens=1)
    assert result.token_ids == [their_logits(model).argmax()]
    with pytest.raises(podtune.InputError, match=r"encoder_layerdrop.*give dropout=0"):
        tune(base, tmp_path / "run")
    tune(base, tmp_path / "run", dropout=0)


def test_the_cache_is_sized_by_the_job(tmp_path):
    base = tiny_models.save(tiny_models.build("llama", max_position_embeddings=131072), tmp_path)
    with podtune.load(base) as model:
        assert model._engine._program.pages_per_copy * 16 == 16384 + 7 * 2048
    with podtune.load(base, max_context=40, batch_size=1) as model:
        assert model._engine._program.pages_per_copy == 3
        assert len(model.generate("a" * 30, min_new_tokens=20)[0].token_ids) == 10
        with pytest.raises(podtune.InputError, match=r"holds 40.*raise max_context.*131,072"):
            model.generate("a" * 40)
    with pytest.raises(podtune.InputError, match="at most 131072"):
        podtune.load(base, max_context=131073)
