"""From chats to tokens: the template's ids, with only the answers supervised."""

import made_tokenizers
import numpy as np
import pytest
import tiny_models
import transformers
from made_tokenizers import KINDS, TEMPLATES

from podtune.data import report
from podtune.data.tally import Event
from podtune.errors import InputError


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def learnt(corpus, tokenizer, index=0):
    """The text of each supervised span, spelt token by token so that no space is dropped."""
    _, labels, mask, _ = corpus[index]
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    options = {"clean_up_tokenization_spaces": False}
    return [tokenizer.decode([1, *labels[a:b]], **options)[len("</s>") :] for a, b in edges]


def rendered(tokenizer, record, **options):
    return tokenizer.apply_chat_template(record["messages"], return_dict=True, **options)[
        "input_ids"
    ]


ANSWERS = {
    "chatml": ["Yes.<|im_end|>", "Why? <|im_end|>"],
    "mistral": [" Yes.</s>", " Why?</s>"],
    "llama2": [" Yes. </s>", " Why? </s>"],
    "gemma": ["Yes.<end_of_turn>", "Why?<end_of_turn>"],
    "phi3": ["Yes.<|end|>", "Why? <|end|>"],
    "qwen3": ["Yes.<|im_end|>", "<think>\n\n</think>\n\nWhy? <|im_end|>"],
    "opens_reasoning": ["Yes.</s>", "Why? </s>"],
    "closes_reasoning": ["</think>Yes.</s>", "</think>Why? </s>"],
}


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_the_answers_and_their_closing_tokens_are_all_that_is_supervised(prepared, name, kind):
    tokenizer = made_tokenizers.tokenizer(kind, "<s> $A", name)
    # The questions repeat the answers, which a search for their text would fall for.
    record = chat(
        "Why? Yes.\n", "Yes.", "Yes. Why?", "Why? ", system=None if name == "gemma" else "Yes."
    )
    corpus = prepared([record], 200, tokenizer)
    assert corpus[0].tokens.tolist() == rendered(tokenizer, record)
    assert learnt(corpus, tokenizer) == ANSWERS[name]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "reasoning" not in name])
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_given_is_the_prompt_that_generation_sends(prepared, name, kind):
    tokenizer = made_tokenizers.tokenizer(kind, "<s> $A", name)
    tokens, _, mask, _ = prepared([chat("Capital of Peru?", "\nLima")], 200, tokenizer)[0]
    prompt = rendered(tokenizer, chat("Capital of Peru?"), add_generation_prompt=True)
    assert tokens[: mask.argmax() + 1].tolist() == prompt
    assert tokens.tolist().count(0) == ("bos_token" in TEMPLATES[name])


def test_a_header_that_ends_in_a_blank_line(prepared):
    tokenizer = made_tokenizers.tokenizer("metaspace", "<s> $A", "llama3")
    record = chat("a", " Yes. ", "b", "No.", system="c")
    corpus = prepared([record], 200, tokenizer)
    assert corpus[0].tokens.tolist() == rendered(tokenizer, record)
    assert learnt(corpus, tokenizer) == ["Yes.<|eot_id|>", "No.<|eot_id|>"]


def test_the_next_marker_closes_each_answer_even_the_last(prepared):
    tokenizer, record = (
        made_tokenizers.tokenizer(template="markers"),
        chat("a", "b", "c", "d", system="e"),
    )
    corpus = prepared([record], 200, tokenizer)
    assert learnt(corpus, tokenizer) == ["b<|user|>", "d<|user|>"]
    assert corpus[0].tokens[:-1].tolist() == rendered(tokenizer, record)


@pytest.mark.parametrize(
    "name, answers",
    [("words", [" b\nUSER:", " d\nUSER:</s>"]), ("chatml", ["b<|im_end|>", "d<|im_end|></s>"])],
)
def test_where_no_token_closes_a_turn_the_last_gets_the_end_of_text(prepared, name, answers):
    tokenizer = made_tokenizers.tokenizer(template=name, markers=[])
    assert learnt(prepared([chat("a", "b", "c", "d")], 200, tokenizer), tokenizer) == answers


def test_rewritten_history_is_learnt_as_it_stands_in_the_whole_rendering(prepared):
    tokenizer = made_tokenizers.tokenizer(template="qwen3")
    record = chat("a", "<think>\none\n</think>\n\nb", "c", "<think>\ntwo\n</think>\n\nd")
    corpus = prepared([record], 200, tokenizer)
    assert corpus[0].tokens.tolist() == rendered(tokenizer, record)
    assert learnt(corpus, tokenizer) == ["b<|im_end|>", "<think>\ntwo\n</think>\n\nd<|im_end|>"]


def test_given_answers_and_a_last_question_are_not_learnt(prepared):
    tokenizer, messages = made_tokenizers.tokenizer(template="chatml"), chat(*"abcde")["messages"]
    data = [{"prompt": messages[:3], "completion": messages[3:4]}, {"messages": messages}]
    corpus = prepared(data, 200, tokenizer)
    assert learnt(corpus, tokenizer, 0) == ["d<|im_end|>"]
    assert learnt(corpus, tokenizer, 1) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("repeats", [1, 30_000])
def test_the_half_of_an_answer_that_fits_is_learnt_and_the_cut_is_counted(prepared, repeats):
    tokenizer = made_tokenizers.tokenizer(template="chatml")
    record = chat("a", "b", "c", "We walked to the harbour" * repeats)
    length = len(rendered(tokenizer, chat(*"abc"), add_generation_prompt=True)) + 2
    corpus = prepared([record], length, tokenizer)
    assert corpus[0].tokens.tolist() == rendered(tokenizer, chat(*"abc", "We walked to"))[:length]
    assert learnt(corpus, tokenizer) == ["b<|im_end|>", "We walked"]
    (warning,) = report.concerns(corpus, 500)
    assert warning.startswith("The end of 1 chat was cut") and "1 chat" in report.describe(
        corpus, True
    )


def test_losing_only_the_line_break_after_the_last_answer_is_no_cut(prepared):
    tokenizer = made_tokenizers.tokenizer(template="chatml")
    corpus = prepared([chat("a", "b")], len(rendered(tokenizer, chat("a", "b"))) - 1, tokenizer)
    assert not report.concerns(corpus, 500)


@pytest.mark.parametrize("repeats", [30, 30_000])
def test_a_question_that_fills_the_row_loses_its_start(prepared, repeats):
    tokenizer = made_tokenizers.tokenizer(template="gemma")
    corpus = prepared([chat("We walked to the harbour. " * repeats, "b")], 20, tokenizer)
    assert (corpus[0].tokens[0], len(corpus[0].tokens)) == (0, 20)
    assert learnt(corpus, tokenizer) == ["b<end_of_turn>"]
    assert (corpus.tally[Event.CUT_PROMPT], corpus.tally[Event.CUT_CHAT]) == (1, 0)


@pytest.mark.parametrize(
    "template, message",
    [
        ("gemma", r"fails on it \(No system role here\)"),
        ("{% for m in messages %}", "fails on it"),
        ("{{ messages[-1].content }}", "drops or reworks"),
        ("{% for m in messages %}{{ m.content | length }}{% endfor %}", "drops or reworks"),
    ],
)
def test_a_template_in_which_no_answer_can_be_found_is_refused(prepared, template, message):
    with pytest.raises(InputError, match=f"line 1: the chat template for tiny {message}"):
        prepared([chat("a", "b", system="c")], 200, made_tokenizers.tokenizer(template=template))


@pytest.mark.parametrize("adds, start", [("$A", ""), ("<s> $A", "<s>")])
def test_the_default_template_has_the_start_token_of_the_tokenizer(prepared, adds, start):
    tokenizer = made_tokenizers.tokenizer(adds=adds)
    corpus = prepared([chat("a", "b", system="c")], 200, tokenizer)
    assert (
        tokenizer.decode(corpus[0].tokens)
        == f"{start}System:\nc\n\nUser:\na\n\nAssistant:\nb</s>\n"
    )
    assert learnt(corpus, tokenizer) == ["b</s>"]


def test_the_cache_does_not_mix_templates(prepared, tmp_path):
    path = prepared([chat("a", "b")], 200).files[0]
    first, second = (
        prepared(path, 200, made_tokenizers.tokenizer(template=name)) for name in ("chatml", "phi3")
    )
    assert first.digest != second.digest


def test_chats_that_open_alike_are_held_out_together(prepared):
    corpus = prepared([chat(f"q{n % 10}", f"a{n}", f"r{n}", "b") for n in range(50)], 100)
    sides = [{bytes(each.tokens[:8].tolist()) for each in side} for side in corpus.hold_out(0.2, 0)]
    assert [len(side) for side in sides] == [8, 2] and not sides[0] & sides[1]


def test_the_preview_goes_turn_by_turn(prepared):
    tokenizer = made_tokenizers.tokenizer(template="phi3")
    lines = report.show_examples(prepared([chat(*"abcd" * 5)], 200, tokenizer), tokenizer, False)
    lines = lines.plain.splitlines()
    assert lines[:4] == [
        r'Given  "<|user|>\na<|end|>\n<|assistant|>\n"',
        'Learns "b<|end|>"',
        r'Given  "\n<|user|>\nc<|end|>\n<|assistant|>\n"',
        'Learns "d<|end|>"',
    ]
    assert lines[-1].strip() == "and 2 more answers"


@pytest.mark.parametrize("kind", made_tokenizers.KINDS)
@pytest.mark.parametrize(
    "sides", [("We walked to the", " harbour"), ("We walked to the har", "bour")]
)
def test_the_preview_shows_whether_an_answer_starts_with_a_space(prepared, kind, sides):
    tokenizer = made_tokenizers.tokenizer(kind)
    corpus = prepared([dict(zip(("prompt", "completion"), sides))], 40, tokenizer)
    shown = report.show_examples(corpus, tokenizer, False).plain
    assert shown == 'Given  "{}"\nLearns "{}</s>"'.format(*sides)


def test_an_encoder_decoder_takes_no_chats(prepared):
    with pytest.raises(
        InputError, match="line 1: tiny is an encoder-decoder, which takes no chats"
    ):
        prepared([chat("a", "b")], hf_config=tiny_models.build("bart").config.to_dict())


@pytest.mark.slow
def test_a_real_template(prepared, downloaded):
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, record = (
        transformers.AutoTokenizer.from_pretrained(name),
        chat("Hi", "Hello.", "Bye", " So long"),
    )
    ((tokens, labels, mask, _),) = prepared([record], 200, tokenizer)
    assert tokens.tolist() == rendered(tokenizer, record)
    assert tokenizer.decode(labels[mask]) == "Hello.<|im_end|> So long<|im_end|>"
