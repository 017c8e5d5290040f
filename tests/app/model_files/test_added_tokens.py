"""Runs that add tokens to a model, and what PEFT and Transformers make of their results."""

import functools
import json
import shutil
import warnings

import made_tokenizers
import peft
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from peft_reference import assert_same_logits, load_base, make_adapter, our_logits, their_logits
from safetensors.torch import load_file

import podtune
from modelling import ModelConfig
from podtune.data.columns import Formats
from podtune.errors import InputError
from podtune.job import Job, lora_flags
from podtune.model_files.adapter import with_lora
from podtune.model_files.source import open_model
from podtune.planning.workload import Shape
from podtune.settings import FinetuneSettings
from podtune.training.frozen_rows import warn_of_frozen_rows
from podtune.training.start import StartOptions, for_training, learning_tokens

PAIRS = [("yes", "<a>"), ("no", "<b><a>"), ("<b>", "<b>")]
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def new_tokens(count):
    return ["<a>", *(f"<unused{n}>" for n in range(count - 2)), "<b>"]


def finetune(model, folder, rows=None, **flags):
    folder.mkdir(exist_ok=True)
    data, rows = folder / "data.jsonl", rows or [{"prompt": p, "completion": c} for p, c in PAIRS]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = {"steps": 2, "learning_rate": 0.03, "schedule": "constant", "batch_size": 1}
    usual.update(sequence_length=16, precision="float32", eval_data=data, keep_best=False)
    return podtune.finetune(model=model, data=data, output=folder / "run", **{**usual, **flags})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Maps a family to a model with 264 rows, and a tokenizer of 257 tokens."""

    @functools.lru_cache(maxsize=None)
    def folder(family, **options):
        model = tiny_models.build(family, vocab_size=264, **options)
        return tiny_models.save(model, tmp_path_factory.mktemp(family))

    return folder


def in_peft(adapter):
    task = json.loads((adapter / "adapter_config.json").read_text())["task_type"]
    loader = (
        peft.AutoPeftModelForCausalLM if task == "CAUSAL_LM" else peft.AutoPeftModelForSeq2SeqLM
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        return loader.from_pretrained(adapter).eval()


def mean_loss(model, tokenizer):
    losses = []
    for prompt, completion in PAIRS:
        asked, answer = (tokenizer.encode(text) for text in (prompt, completion))
        answer = torch.tensor([*answer, tiny_models.EOS])
        with torch.no_grad():
            if model.config.is_encoder_decoder:
                logits = model(input_ids=torch.tensor([asked]), labels=answer[None]).logits[0]
            else:
                logits = model(torch.tensor([[*asked, *answer]])).logits[0, len(asked) - 1 : -1]
        losses.append(F.cross_entropy(logits, answer, reduction="none"))
    return torch.cat(losses).mean().item()


def assert_all_agree(run):
    """The program that trained, PEFT with the adapter, and Transformers with the merged model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.adapter)
    theirs, merged, prompt = in_peft(run.adapter), load_base(run.model), tokenizer.encode("x<b><a>")
    assert mean_loss(theirs, tokenizer) == pytest.approx(run.eval_loss, abs=1e-4)
    assert mean_loss(merged, tokenizer) == pytest.approx(run.eval_loss, abs=1e-4)
    assert_same_logits(our_logits(run.adapter, 1, prompt), their_logits(theirs, prompt))
    return theirs, merged, tokenizer


def tables(model):
    return [
        m.weight.detach() for m in (model.get_input_embeddings(), model.get_output_embeddings())
    ]


@pytest.mark.parametrize("count, rows", [(2, 264), (20, 277)])
@pytest.mark.parametrize("family", ["llama", "gptj"], ids=["tied", "untied"])
def test_lora_learns_to_write_them(base, tmp_path, family, count, rows):
    flags = {"add_tokens": new_tokens(count), "lora_rank": 4, "tp": 2, "save_every": 15}
    finetune(base(family), tmp_path, steps=15, **flags)
    run = finetune(base(family), tmp_path, steps=30, resume=True, **flags)
    theirs, merged, tokenizer = assert_all_agree(run)
    assert tokenizer.encode("".join(new_tokens(count))) == list(range(257, 257 + count))

    new = torch.isin(torch.arange(264), torch.arange(257, 257 + count))
    for before, after in zip(tables(load_base(base(family))), tables(merged)):
        assert after.shape == (rows, 32)
        assert torch.equal((before != after[:264]).any(1), new)
    config = json.loads((run.model / "config.json").read_text())
    assert config["tie_word_embeddings"] == torch.equal(*tables(merged)) == (family == "llama")

    checkpoint, asked = run.model.parent / "checkpoints" / "step-30", tokenizer.encode("no")
    for model in (theirs, merged, in_peft(checkpoint)):
        written = model.generate(input_ids=torch.tensor([asked]), max_new_tokens=4)[0, len(asked) :]
        assert tokenizer.decode(written, skip_special_tokens=True) == "<b><a>"
    for model in (run.adapter, run.model, checkpoint) if count == 20 else ():
        with podtune.load(model, precision="float32") as loaded:
            assert loaded.generate("no", max_new_tokens=4)[0].text == "<b><a>"


@pytest.mark.parametrize(
    "family, count, targets, options",
    [
        ("gpt2", 9, "c_attn,wte", {}),
        ("gpt_neox", 9, "lm_head", {}),
        ("flan_t5", 2, "", {}),
        ("flan_t5", 9, "", {}),
        ("marian", 9, "", {}),
        ("bart", 9, "embed_tokens", {}),
        ("bart", 2, "", {"tie_word_embeddings": False}),
    ],
)
def test_other_ties_and_whole_tables(base, tmp_path, family, count, targets, options):
    flags = {"add_tokens": new_tokens(count), "lora_rank": 2, "lora_targets": targets or None}
    run = finetune(base(family, **options), tmp_path, **flags)
    assert_all_agree(run)
    if "wte" in targets or "embed_tokens" in targets:  # The plan allows for the tied copies.
        stored = load_file(run.adapter / "adapter_model.safetensors").values()
        config = ModelConfig.from_hf(open_model(str(run.adapter)).hf_config)
        shape = Shape(with_lora(lora_flags(run.settings), config))
        assert shape.stored == sum(tensor.numel() for tensor in stored) > shape.trained


@pytest.mark.parametrize("family, flags", [("gptj", {}), ("flan_t5", {"lora_rank": 2})])
def test_neither_the_layout_nor_a_resume_changes_the_result(base, tmp_path, family, flags):
    flags = {"add_tokens": new_tokens(2 if flags else 9), "adam_epsilon": 1e-4, **flags}
    whole = finetune(base(family), tmp_path / "whole", **flags)
    finetune(base(family), tmp_path, steps=1, tp=2, **flags)
    resumed = finetune(base(family), tmp_path, resume=True, dp=2, **flags)
    expected = load_base(whole.model).state_dict()
    torch.testing.assert_close(load_base(resumed.model).state_dict(), expected, atol=1e-4, rtol=0)


def first_weights(model, texts, seed=0, tokenizer=None):
    """The tables with which a full run starts."""
    source = open_model(str(model), tokenizer=tokenizer and str(tokenizer))
    start = StartOptions(seed, False, None, None, False, None, texts, tokenizer)
    source, config = learning_tokens(source, ModelConfig.from_hf(source.hf_config), start)
    weights = source.weights(config)
    return source, [weights.read(name) for name in ("transformer.wte.weight", "lm_head.weight")]


def test_a_row_starts_near_the_tokens_that_spelt_it(base):
    texts = ("<ab>", "<ba>", "x", "<|endoftext|>", *new_tokens(9))
    source, first = first_weights(base("gptj"), texts)
    assert source.new_rows.known == (ord("x"), tiny_models.EOS)
    assert source.tokenizer.encode("x<ba>") == [ord("x"), 258]
    for table, old, again, other in zip(
        first,
        tables(load_base(base("gptj"))),
        first_weights(base("gptj"), texts)[1],
        first_weights(base("gptj"), texts, seed=1)[1],
    ):
        assert torch.equal(table[:257], old[:257]) and torch.equal(table, again)
        noise = table[257:259] - old[list(b"<ab>")].mean(0)
        assert noise.std().item() == pytest.approx(0.1 * old.std().item(), rel=0.3)
        assert not torch.equal(*noise) and (table != other)[257:].all()


@pytest.mark.parametrize("text", ["café", "Ā"])
def test_a_token_that_could_not_be_written_is_refused(base, text):
    with pytest.raises(InputError, match=f"cannot take '{text}', which it would write as"):
        first_weights(base("gptj"), (text,))


def larger_tokenizer(folder, count):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(new_tokens(count))
    tokenizer.save_pretrained(folder)
    return folder


def test_which_tokens_of_a_tokenizer_are_new(base, model_folder, tmp_path):
    source, _ = first_weights(base("gptj"), (), tokenizer=larger_tokenizer(tmp_path / "two", 2))
    assert source.new_rows.fresh == {257: list(b"<a>"), 258: list(b"<b>")}
    own = larger_tokenizer(shutil.copytree(model_folder("gptj"), tmp_path / "own"), 3)
    source, (table, _) = first_weights(own, ())
    assert source.new_rows.ids == (257, 258, 259) and len(table) == 260
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(own)
    assert first_weights(own, ())[0].new_rows.ids == ()
    assert first_weights(own, ("<pad>",))[0].new_rows.ids == (257,)


def test_rows_that_an_adapter_learnt_without_its_tokenizer_are_kept(base, tmp_path):
    make_adapter(base("gptj"), tmp_path, modules_to_save=["wte", "lm_head"])
    assert first_weights(tmp_path, ("<a>",))[0].new_rows[:2] == ({}, (257,))
    tiny_models.tokenizer().save_pretrained(tmp_path)
    assert first_weights(tmp_path, ("<a>",))[0].new_rows[:2] == ({257: list(b"<a>")}, ())


def test_a_larger_tokenizer_and_then_more_tokens(base, tmp_path):
    flags = {"lora_rank": 2, "tokenizer": larger_tokenizer(tmp_path / "tokenizer", 9)}
    finetune(base("gptj"), tmp_path, steps=1, **flags)
    first = finetune(base("gptj"), tmp_path, resume=True, **flags)
    assert_all_agree(first)
    scored = podtune.evaluate(
        model=first.adapter, data=tmp_path / "data.jsonl", precision="float32"
    )
    assert scored.loss == pytest.approx(first.eval_loss, abs=1e-5)

    flags = {"add_tokens": "<c>,<a>", "learning_rate": 0, "steps": 1, "eval_data": None}
    for name, rank in (("further", 2), ("full", 0)):
        run = finetune(first.adapter, tmp_path / name, lora_rank=rank, **flags)
        for before, after in zip(tables(load_base(first.model)), tables(load_base(run.model))):
            assert len(after) == 267 and torch.equal(after[:266], before)


def test_a_run_that_left_a_tokenizers_rows_frozen_resumes_so(base, tmp_path):
    flags = {"lora_rank": 2, "tokenizer": larger_tokenizer(tmp_path / "tokenizer", 2)}
    with pytest.MonkeyPatch.context() as as_released:
        as_released.setattr("podtune.training.start.learning_tokens", lambda *given: given[:2])
        finetune(base("llama"), tmp_path, steps=1, eval_data=None, **flags)
    run = finetune(base("llama"), tmp_path, resume=True, eval_data=None, **flags)
    assert torch.equal(tables(load_base(run.model))[0], tables(load_base(base("llama")))[0])


def test_beside_quantised_weights(base, tmp_path):
    flags = {"add_tokens": new_tokens(9), "lora_rank": 2, "quantize": "int4", "tp": 2}
    run = finetune(base("llama"), tmp_path, **flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    assert mean_loss(load_base(run.model), tokenizer) == pytest.approx(run.eval_loss, abs=1e-3)
    flags = {"data": tmp_path / "data.jsonl", "precision": "float32", "quantize": "int4"}
    assert podtune.evaluate(model=run.adapter, **flags).loss == pytest.approx(
        run.eval_loss, abs=1e-3
    )


def test_the_markers_of_a_chat_template(base, tmp_path, capsys):
    template = tmp_path / "chat.jinja"
    template.write_text(CHAT_ML)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<a>"}]
    flags = {"chat_template": template, "sequence_length": 48, "lora_rank": 4, "eval_data": None}
    finetune(base("llama"), tmp_path, [{"messages": turns}], dry_run=True, **flags)
    assert "markers are not tokens" in capsys.readouterr().err

    flags.update(add_tokens="<|im_start|>,<|im_end|>,<a>", steps=12)
    run = finetune(base("llama"), tmp_path, [{"messages": turns}], **flags)
    assert "markers are not tokens" not in capsys.readouterr().err
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    inputs = tokenizer.apply_chat_template(
        turns[:1], add_generation_prompt=True, return_tensors="pt"
    )
    written = load_base(run.model).generate(**inputs, max_new_tokens=5)[
        0, inputs.input_ids.numel() :
    ]
    assert written.tolist() == [259, 258]
    assert tokenizer.decode(written, skip_special_tokens=True) == "<a>"


def frozen_rows_warning(model, capsys, data, **flags):
    settings = FinetuneSettings(model=str(model), data=str(data), output="unused", **flags)
    start = StartOptions(0, False, None, None, False, None, settings.add_tokens)
    job = for_training(Job.open(settings), start, lora_flags(settings), Formats())
    warn_of_frozen_rows(job, job.read_data(str(data)))
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("by_mean, state", [(True, "look"), (False, "may be")])
def test_a_model_that_was_resized_beforehand(tmp_path, capsys, by_mean, state):
    model = tiny_models.build("gptj", initializer_range=0.2)
    model.resize_token_embeddings(260, mean_resizing=by_mean)
    model.save_pretrained(tmp_path)
    larger_tokenizer(tmp_path, 3)
    (tmp_path / "data.txt").write_text("<a> and <b><|endoftext|>")
    warning = functools.partial(frozen_rows_warning, tmp_path, capsys, tmp_path / "data.txt")
    assert warning(lora_rank=2).endswith(
        f"rows {state} untrained, and LoRA leaves those frozen: '<a>', '<b>'. "
        "To train them, give --add_tokens '<a>' --add_tokens '<b>'"
    )
    assert "frozen" not in warning(lora_rank=2, add_tokens=("<a>", "<b>"))
    assert "frozen" not in warning(lora_rank=2, lora_targets=("wte", "lm_head"))
    assert "frozen" not in warning()


def test_a_chats_marker_that_hardly_differs_from_the_next(tmp_path, capsys):
    made = made_tokenizers.tokenizer(template=CHAT_ML)
    first, model = (
        made.convert_tokens_to_ids("<|im_start|>"),
        tiny_models.build("llama", vocab_size=len(made)),
    )
    made.save_pretrained(tmp_path)
    (tmp_path / "data.txt").write_text("<|im_start|>user")
    rows = model.get_input_embeddings().weight.data
    for distance, is_blank in ((0.2, False), (0.03, True)):
        rows[first] = rows[first + 1] + distance * rows[5]
        model.save_pretrained(tmp_path)
        warning = frozen_rows_warning(tmp_path, capsys, tmp_path / "data.txt", lora_rank=2)
        assert ("look untrained" in warning) == ("frozen" in warning) == is_blank


def test_a_plan_counts_what_is_trained(base):
    def plan(**flags):
        return podtune.plan(model=base("gptj"), lora_rank=2, precision="float32", **flags)

    plain, grown = plan(), plan(add_tokens=new_tokens(20))
    assert grown.parameters == plain.parameters + 13 * (32 + 32 + 1)
    assert grown.trained_parameters == plain.trained_parameters + 2 * 20 * 32
    assert grown.replica["moments"] == plain.replica["moments"] + 8 * 2 * 20 * 32
    shaped = plan(add_tokens=new_tokens(20), shape=base("gptj") / "config.json")
    assert shaped.trained_parameters == grown.trained_parameters
    head = plan(lora_targets="lm_head")
    assert head.trained_parameters == plain.trained_parameters + 264 * 33
