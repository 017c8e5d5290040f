"""Encoder-decoders as they are stored, and as a run or a conversion leaves them."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
from peft_reference import assert_same_logits, load_base, our_logits, their_logits
from safetensors.torch import load_file, save_file

import podtune
from podtune import cli
from podtune.data.batches import Batch
from podtune.device import choose_device
from podtune.errors import InputError
from podtune.model_files.source import open_model
from podtune.programs.training import AdamW, TrainingProgram

SHARED = "model.shared.weight"
COPIES = [f"model.{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
REVERSAL = Path(__file__).resolve().parents[3] / "config" / "reversal.csv"


def store(folder, tensors):
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("names", [COPIES, ["lm_head.weight"], [SHARED, *COPIES, "lm_head.weight"]])
def test_a_shared_table_under_any_of_its_names(copy_model, read_model, names):
    folder = copy_model("bart")
    expected = read_model(folder)
    tensors = {**expected, **dict.fromkeys(names, expected[SHARED])}
    store(folder, {name: t for name, t in tensors.items() if name != SHARED or name in names})
    torch.testing.assert_close(read_model(folder), expected, rtol=0, atol=0)


def test_copies_that_differ_are_refused(copy_model, read_model):
    folder = copy_model("bart")
    tensors = read_model(folder)
    store(folder, {**tensors, COPIES[0]: tensors[SHARED], COPIES[1]: -tensors[SHARED]})
    with pytest.raises(InputError, match=f"{COPIES[1]} differs from {SHARED}"):
        read_model(folder)


def test_a_model_without_head_or_prefix_keeps_its_old_generation_options(tmp_path):
    model = tiny_models.build("bart")
    folder = tiny_models.save(model.model, tmp_path / "old")
    model.final_logits_bias.zero_()
    old = {"num_beams": 3, "forced_bos_token_id": 0, "max_length": 20, "min_length": 4}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **old}))
    assert_same_logits(our_logits(folder), their_logits(model))

    assert cli.main(["convert", "--model", str(folder), "--output", str(tmp_path / "new")]) == 0
    converted = load_base(tmp_path / "new")
    assert_same_logits(their_logits(converted), their_logits(model))
    kept = converted.generation_config
    assert (kept.num_beams, kept.forced_bos_token_id, kept.min_length) == (3, 0, 4)
    assert kept.decoder_start_token_id == tiny_models.EOS


@pytest.mark.parametrize(
    "family, options",
    [
        ("bart", {"tie_word_embeddings": False}),
        ("marian", {}),
        ("marian", {"share_encoder_decoder_embeddings": False}),
        ("pegasus", {}),
    ],
)
def test_transformers_misses_nothing_in_a_conversion(tmp_path, family, options):
    model = tiny_models.build(family, **options)
    folder = tiny_models.save(model, tmp_path / "in")
    assert cli.main(["convert", "--model", str(folder), "--output", str(tmp_path / "out")]) == 0
    assert_same_logits(their_logits(load_base(tmp_path / "out")), their_logits(model))


def test_a_resumed_run_keeps_the_frozen_bias_without_its_source(copy_model, tmp_path):
    folder = copy_model("bart")
    bias = load_file(folder / "model.safetensors")["final_logits_bias"].clone()
    (tmp_path / "data.csv").write_text("prompt,completion\nabc,cba\n")
    flags = {"model": folder, "data": tmp_path / "data.csv", "output": tmp_path / "run"}
    flags.update(sequence_length=8, precision="bfloat16", scratch_dir=tmp_path, resume=True)
    podtune.finetune(**flags, steps=1)
    (folder / "model.safetensors").unlink()
    podtune.finetune(**flags, steps=2)
    assert torch.equal(load_base(tmp_path / "run" / "model").final_logits_bias, bias)


@pytest.mark.slow
def test_the_preset_learns_to_reverse_unseen_sequences(tmp_path, capsys):
    with REVERSAL.open() as file:
        seen = {row["prompt"] for row in csv.DictReader(file)}
    draw = random.Random(1)
    drawn = ("".join(draw.choices("0123456789", k=draw.randint(3, 8))) for _ in range(400))
    prompts = sorted(set(drawn) - seen)
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    common = ["--config", "tiny-seq2seq", "--tp", "2", "--scratch_dir", str(tmp_path)]
    assert cli.main(["finetune", *common, "--output", str(tmp_path / "run")]) == 0
    capsys.readouterr()
    files = ["--model", str(tmp_path / "run" / "model"), "--prompts", str(tmp_path / "prompts.txt")]
    assert cli.main(["generate", *common, *files, "--json"]) == 0
    answers = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert len(answers) == len(prompts) > 300
    share = np.mean([answer == prompt[::-1] for prompt, answer in zip(prompts, answers)])
    print(f"Reversed {share:.1%} of {len(prompts)}.")
    assert share > 0.95


@pytest.mark.slow
def test_bart_base_matches_in_loss_and_gradients(downloaded):
    name = downloaded("facebook/bart-base")
    model, source, device = load_base(name), open_model(name), choose_device("cpu", "float32")
    texts = ["The ferry left at six, while the harbour was <mask>.", "It left early, in the dark."]
    given, labels = (np.array([source.tokenizer.encode(text)]) for text in texts)
    loss = model(torch.tensor(given), labels=torch.tensor(labels)).loss
    loss.backward()

    length = given.size

    def fields(ids):
        rows = (ids, np.arange(ids.size)[None], np.ones_like(ids))
        return [np.pad(row, ((0, 0), (0, length - ids.size))) for row in rows]

    tokens, *others = fields(np.insert(labels[:, :-1], 0, model.config.decoder_start_token_id, 1))
    batch = Batch(tokens, fields(labels + 1)[0] - 1, *others, *fields(given))
    config = device.model_config(source.hf_config, tp=2, dropout=0.0)
    optimiser = AdamW(beta1=0, max_grad_norm=0)  # The first moment is then the gradient.
    with TrainingProgram(
        config, device, optimiser, micro_batch_size=1, sequence_length=length, seed=0
    ) as program:
        with source.weights(config).reading("Loading") as read:
            program.load(read, "frozen")
            program.load(read)
        assert program.step(batch, 1, 0.0).loss == pytest.approx(loss.item(), rel=1e-5)
        errors = {}
        for key, ours in program.tensors("first_moments"):
            theirs = model.get_parameter(key).grad
            # The keys' bias has no gradient but rounding, so the queries' gives the scale.
            scale = model.get_parameter(key.replace("k_proj.bias", "q_proj.bias")).grad.norm()
            errors[key] = float((ours - theirs).norm() / scale)
    assert errors.keys() == dict(model.named_parameters()).keys()
    print(f"The worst gradient differs by {max(errors.values()):.1e}.")
    assert max(errors.values()) < 1e-3


@pytest.mark.slow
def test_a_fine_tuned_bart_base_loads_in_transformers(downloaded, tmp_path):
    import transformers

    name, pair = downloaded("facebook/bart-base"), ("The ferry left at six.", "It left early.")
    (tmp_path / "data.jsonl").write_text(json.dumps(dict(zip(("prompt", "completion"), pair))))
    flags = {"data": tmp_path / "data.jsonl", "sequence_length": 16, "scratch_dir": tmp_path}
    flags.update(tp=2, precision="float32")
    run = podtune.finetune(model=name, output=tmp_path / "run", steps=2, dropout=0, **flags)
    model = load_base(run.model)
    inputs = transformers.AutoTokenizer.from_pretrained(run.model)(
        pair[0], text_target=pair[1], return_tensors="pt"
    )
    with torch.no_grad():
        loss = model(**inputs).loss.item()
    assert loss == pytest.approx(podtune.evaluate(model=run.model, **flags).loss, abs=1e-4)
    assert loss < run.loss
    kept = model.generation_config
    assert (kept.num_beams, kept.no_repeat_ngram_size, kept.forced_bos_token_id) == (4, 3, 0)


@pytest.mark.slow
def test_bart_large_cnn_lacks_a_row_for_its_last_token(downloaded, configure):
    source = open_model(downloaded("facebook/bart-large-cnn"))
    config = configure(source)
    assert len(source.tokenizer) - 1 == len(source.vocabulary) == config.vocab_size
    with source.weights(config).reading("Reading") as read:
        assert read(SHARED).shape == (50264, 1024) and not read("final_logits_bias").any()
