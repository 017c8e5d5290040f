"""Chats: tuning on them, answering them, and typing them."""

import json
import sys

import made_tokenizers
import pytest
import transformers
from test_interactive_loop import Keyboard

import podtune
from podtune.cli import main


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


CHATS = [
    turns("Peru?", "Lima", "Why?", "The sea"),
    turns("Chile?", "Santiago", "Why?", "The hills"),
]


@pytest.fixture(scope="module")
def instructed(tmp_path_factory):
    """Random weights, and a template that writes the start token which the tokenizer also adds."""
    tokenizer = made_tokenizers.tokenizer("metaspace", "<s> $A", "llama3")
    folder = tmp_path_factory.mktemp("instructed")
    return made_tokenizers.save_model(folder, tokenizer, max_position_embeddings=96)


@pytest.fixture
def generate(instructed, monkeypatch, capsys):
    def run(*flags, typed=()):
        monkeypatch.setattr(sys, "stdin", Keyboard(*typed))
        fixed = ["--model", instructed, "--precision", "float32", "--max_new_tokens", "3"]
        assert main(["generate", *map(str, [*fixed, *flags])]) == 0
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()] if "--json" in flags else out, err

    return run


@pytest.fixture
def expected(instructed, greedy_reference):
    model = transformers.AutoModelForCausalLM.from_pretrained(instructed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(instructed)

    def logprobs(messages):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        assert ids["input_ids"].count(0) == 1
        return pytest.approx(
            greedy_reference(model, ids["input_ids"], max_new_tokens=3)[1], abs=1e-4
        )

    return logprobs


@pytest.mark.parametrize(
    "template, markers", [("gemma", True), ("markers", True), ("chatml", False), (None, False)]
)
def test_a_tuned_model_answers_and_stops_here_and_in_transformers(
    tmp_path, capsys, template, markers
):
    tokenizer = made_tokenizers.tokenizer(
        "metaspace", "<s> $A", template, made_tokenizers.MARKERS * markers
    )
    base = made_tokenizers.save_model(tmp_path / "base", tokenizer, max_position_embeddings=160)
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": each}) for each in CHATS))
    options = {"steps": 80, "learning_rate": 1e-2, "batch_size": 2, "precision": "float32"}
    run = podtune.finetune(
        model=base, data=data, output=tmp_path / "run", from_scratch=True, **options
    )
    assert ("has no chat template" in capsys.readouterr().err) == (template is None)
    assert podtune.evaluate(model=run.model, data=data).exact_match == 1
    with podtune.load(run.model) as model:
        for chat in CHATS:
            assert model.chat(chat[0]["content"]).text == chat[1]["content"]
            assert model.chat(chat[:3]).text == chat[3]["content"]
    assert "has no chat template" not in capsys.readouterr().err

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(CHATS[0][:3], **options)
    output = transformers.AutoModelForCausalLM.from_pretrained(run.model).generate(
        **inputs, max_new_tokens=40
    )
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answer == "The sea" + "<|im_end|>" * (template == "chatml")


def test_the_flags_make_a_prompt_a_turn(generate, expected):
    [answer], err = generate("--prompt", "Hi", "--chat", "true", "--json")
    assert (answer["prompt"], answer["logprobs"]) == ("Hi", expected(turns("Hi")))
    assert "--chat true" not in err
    [answer], _ = generate("--prompt", "Hi", "--system", "Be", "--json")
    assert answer["logprobs"] == expected([{"role": "system", "content": "Be"}, *turns("Hi")])


def test_a_file_of_chats_needs_no_flag(generate, expected, tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": each}) for each in CHATS))
    answers, _ = generate("--prompts", path, "--json")
    assert [(a["prompt"], a["logprobs"]) for a in answers] == [
        (c[:3], expected(c[:3])) for c in CHATS
    ]
    assert generate("--prompts", path)[0].count(">>> Why?\n") == 2


def test_a_bare_prompt_gets_one_notice_unless_it_has_the_markers(instructed, capsys):
    with podtune.load(instructed, max_new_tokens=1) as model:
        model.generate("<|start_header_id|>user")
        assert "has a chat template" not in capsys.readouterr().err
        model.generate(["a", "b"])
        assert capsys.readouterr().err.count("has a chat template") == 1


def test_a_typed_chat_remembers_until_the_context_is_full(generate, expected):
    typed = ["Peru?\n", "Why? " * 99 + "\n", *["Why?\n"] * 5]
    answers, err = generate("--system", "Be", "--json", typed=typed)
    assert len(answers) == 6 and "Error: The prompt has" in err and "forgetting 1 exchange" in err
    history = []
    for answer in answers:
        *earlier, question = answer["prompt"]
        assert earlier == history[len(history) - len(earlier) :]
        assert answer["logprobs"] == expected(
            [{"role": "system", "content": "Be"}, *answer["prompt"]]
        )
        history += [question, {"role": "assistant", "content": answer["text"].strip()}]
    assert [len(answer["prompt"]) for answer in answers[:2]] == [1, 3]
    assert 1 < len(answers[-1]["prompt"]) < 11


def test_bad_chats_are_refused_and_the_model_stays_usable(instructed):
    faults = {
        "unknown role": [{"role": "cat", "content": "a"}],
        "out of order": turns("a")[:1] * 2,
        "not a list of messages": {"role": "user", "content": "a"},
        "no message from the user": [],
        "too many tokens": turns("a " * 100_000),
    }
    with podtune.load(instructed, max_new_tokens=1) as model:
        for message, chat in faults.items():
            with pytest.raises(podtune.InputError, match=message):
                model.chat(chat)
        assert model.generate([turns("a")]) == [model.chat(turns("a"))]


def test_an_encoder_decoder_takes_no_chats(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Keyboard())
    for flags in ([], ["--prompt", "a"]):
        assert main(["generate", "--model", "tiny-seq2seq", "--chat", "true", *flags]) == 2
        assert "is an encoder-decoder, which takes no chats" in capsys.readouterr().err


def test_an_adapter_keeps_its_template_and_its_end_of_turn(instructed, tmp_path, capsys):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHATS[0]}))
    template = tmp_path / "own.jinja"
    template.write_text(made_tokenizers.TEMPLATES["gemma"])
    flags = [
        "--model",
        instructed,
        "--data",
        tmp_path / "chats.jsonl",
        "--output",
        tmp_path / "run",
    ]
    flags += ["--chat_template", template, "--lora_rank", 1, "--steps", 1, "--resume", "true"]
    assert main(["finetune", *map(str, flags)]) == 0
    assert capsys.readouterr().out.endswith("--chat true --prompt 'Peru?'\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    assert tokenizer.chat_template == template.read_text()
    ends = transformers.GenerationConfig.from_pretrained(tmp_path / "run/adapter").eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<end_of_turn>"]

    template.write_text(made_tokenizers.TEMPLATES["phi3"])
    assert main(["finetune", *map(str, flags)]) == 2
    assert "--chat_template, or the model's own, is another" in capsys.readouterr().err
