"""`evaluate --metrics`, beside Transformers' own answers and the libraries' own scores."""

import csv
import json
import sys

import numpy as np
import pytest
import tiny_models
import torch

import podtune
from podtune.cli import main
from podtune.judging import metrics

sacrebleu = pytest.importorskip("sacrebleu")
rouge_scorer = pytest.importorskip("rouge_score.rouge_scorer")

NEW_TOKENS = 24
PROMPTS = ["ab c", "d", "cab ba", "b a d c", "dd"]
JOB = {"precision": "float32", "max_new_tokens": NEW_TOKENS, "no_repeat_ngram_size": 3}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def writer(family, folder):
    """A random model that can write only a few letters and spaces, and so has words to score."""
    model = tiny_models.build(family)
    model.generation_config.suppress_tokens = [n for n in range(257) if chr(n) not in "abcd ,."]
    return model, tiny_models.save(model, folder)


def written(model, ids, **options):
    """What Transformers writes after some bytes."""
    options = {"max_new_tokens": NEW_TOKENS, "no_repeat_ngram_size": 3, **options}
    inputs = torch.tensor([list(ids)])
    [output] = model.generate(inputs, attention_mask=torch.ones_like(inputs), **options).tolist()
    return bytes(output[1 if model.config.is_encoder_decoder else len(ids) :]).decode().strip()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return writer("gptj", tmp_path_factory.mktemp("writer"))


@pytest.fixture(scope="module")
def exam(decoder):
    """Answers, one to three references for each, and those as rows in no order."""
    answers = [written(decoder[0], prompt.encode()) for prompt in PROMPTS]
    references = [
        [f"{answer[cut:]} a b c d a b c d" for cut in range(1, 2 + number % 3)]
        for number, answer in enumerate(answers)
    ]
    references[2][1] = answers[2]
    rows = [
        {"prompt": prompt, "completion": f" {reference}"}
        for prompt, some in zip(PROMPTS, references)
        for reference in some
    ]
    return answers, references, [rows[at] for at in np.random.RandomState(0).permutation(len(rows))]


def expected_scores(answers, references):
    streams = [[some[n] if n < len(some) else None for some in references] for n in range(3)]
    scores = {
        "bleu": sacrebleu.corpus_bleu(answers, streams).score,
        "chrf": sacrebleu.corpus_chrf(answers, streams).score,
    }
    for name in ("rouge1", "rouge2", "rougeL"):
        score = rouge_scorer.RougeScorer([name]).score
        pairs = zip(answers, references)
        scores[name] = np.mean([max(score(r, a)[name].fmeasure for r in rs) for a, rs in pairs])
    return {**scores, "exact": 1 / len(answers)}


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 3, "dp": 2},
        {"tp": 2, "device": "ipu_model"},
        pytest.param({"tp": 2, "instances": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_prompt_is_scored_against_all_its_references(decoder, exam, tmp_path, layout):
    answers, references, rows = exam
    file, flags = tmp_path / "new" / "out.jsonl", {"model": decoder[1], **JOB, **layout}
    found = podtune.evaluate(data=rows, metrics="bleu,chrf,rouge,exact", predictions=file, **flags)
    assert found.metrics == pytest.approx(expected_scores(answers, references))
    assert 10 < found.metrics["bleu"] < 90 and found.examples == len(rows)
    assert read_lines(file) == [
        {"reference": row["completion"][1:], "answer": answers[PROMPTS.index(row["prompt"])], **row}
        for row in rows
    ]


def test_a_missing_reference_does_not_excuse_a_short_answer():
    answers = ["one two three four", "one two three four"]
    references = [["one two three four 5 6 7 8 9 10"], ["one two three four", "five six"]]
    # Every n-gram matches, so only the penalty on 8 words in place of 14 is left.
    bleu = metrics.score(["bleu"], answers, references)["bleu"]
    assert bleu == pytest.approx(100 * np.exp(1 - 14 / 8))


def test_the_command_prints_the_scores_of_a_table_with_formats(decoder, exam, tmp_path, capsys):
    answers, references, rows = exam
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["q", "a"], *(row.values() for row in rows)])
    flags = {"model": decoder[1], "data": tmp_path / "in.csv", "metrics": "BLEU,exact", **JOB}
    flags.update(prompt_format="{q}", completion_format="{a}")
    assert main(["evaluate", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    out, err = capsys.readouterr()
    bleu = expected_scores(answers, references)["bleu"]
    assert out.endswith(f"BLEU         {bleu:.2f}\nExact answer 20.00%\n")
    assert "5 prompts, with 9 references" in err and "nrefs:var|case:mixed" in err
    assert "5 of 5 answers ran out of tokens" in err


def test_a_sample_keeps_all_references_and_measures_their_loss(decoder, exam, tmp_path):
    rows, flags = exam[2], {"model": decoder[1], **JOB}
    found = podtune.evaluate(data=rows, max_examples=3, predictions=tmp_path / "a.jsonl", **flags)
    lines = read_lines(tmp_path / "a.jsonl")
    prompts = {line["prompt"] for line in lines}
    kept = [row for row in rows if row["prompt"] in prompts]
    assert len(prompts) == 3 and len(lines) == len(kept) > 3
    assert found == podtune.evaluate(data=kept, **flags)


def test_a_chat_is_answered_at_its_last_answer(decoder, tmp_path):
    def chat(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]

    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    chats = [chat("a", "b", "c", "d"), chat("a", "b"), chat("a", "b", "c", "dd", "thanks")]
    flags = {"chat_template": tmp_path / "chat.jinja", "predictions": tmp_path / "out.jsonl"}
    podtune.evaluate(model=decoder[1], data=chats, **flags, **JOB)
    end = [tiny_models.EOS]
    short = [*b"u:a", *end, *b"a:"]
    long = [*short, *b"b", *end, *b"u:c", *end, *b"a:"]
    lines = read_lines(tmp_path / "out.jsonl")
    assert [line["answer"] for line in lines] == [
        written(decoder[0], ids) for ids in (long, short, long)
    ]
    assert [line["reference"] for line in lines] == ["d", "b", "dd"]
    assert lines[2]["prompt"] == chat("a", "b", "c")


@pytest.mark.parametrize(("family", "kept"), [("gptj", slice(-40, None)), ("bart", slice(64))])
def test_beams_and_a_prompt_that_is_too_long(family, kept, tmp_path, capsys):
    model, folder = writer(family, tmp_path / "model")
    prompts = ["ab c", "".join(np.random.RandomState(0).choice(list("abcd "), 90))]
    rows = [{"prompt": prompt, "completion": "a"} for prompt in prompts]
    flags = {"predictions": tmp_path / "out.jsonl", "tp": 2, **JOB}
    search = {"num_beams": 3, "no_repeat_ngram_size": 6}
    podtune.evaluate(model=folder, data=rows, **{**flags, **search})
    assert [line["answer"] for line in read_lines(tmp_path / "out.jsonl")] == [
        written(model, prompt.encode()[kept], **search) for prompt in prompts
    ]
    assert "1 prompt (first: data[1]) lost all but the" in capsys.readouterr().err


def test_choices_make_every_answer_a_label(decoder):
    rows = [{"prompt": prompt, "completion": label} for prompt in PROMPTS for label in ("ab", "cd")]
    flags = {"choices": ["ab", "cd"], "metrics": ["exact"], "max_new_tokens": 2}
    assert podtune.evaluate(model=decoder[1], data=rows, **flags).metrics == {"exact": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"metrics": "blue"}, "no metric blue. Give any of bleu, chrf, rouge, exact"),
        ({"data": None, "tasks": "sums"}, "tasks bring their own"),
        ({"data": [{"prompt": "a", "completion": "b"}, {"text": "ab"}]}, r"data\[1\]: .*no prompt"),
        ({"metrics": "exact,rouge"}, r"rouge needs an extra.*\[metrics\]"),
    ],
)
def test_refusals(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge_score", None)
    usual = {"model": "tiny", "data": [{"prompt": "a", "completion": "b"}], "metrics": "exact"}
    with pytest.raises(podtune.InputError, match=message):
        podtune.evaluate(**{**usual, **flags})


@pytest.mark.parametrize(
    ("reference", "blind"),
    [("A plain one.", []), ("Кошка спит.", ["ROUGE"]), ("猫在睡觉。", ["ROUGE", "BLEU"])],
)
def test_a_metric_that_cannot_see_the_words_says_so(reference, blind):
    warnings = metrics.concerns(["bleu", "chrf", "rouge"], [[reference]])
    assert [warning.split()[0] for warning in warnings] == blind
