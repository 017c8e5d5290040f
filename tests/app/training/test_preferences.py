"""DPO, step by step beside TRL, and the ways in which its data is written and cut."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
from watched_runs import metrics

import podtune
from podtune.data.corpus import prepare
from podtune.data.pieces import TokenSpec
from podtune.data.records import DataOptions
from podtune.data.tally import Event

LN_2 = math.log(2)


def make_pairs():
    random = np.random.RandomState(0)

    def letters(most):
        return "".join(random.choice(list("abcdefgh "), random.randint(1, most)))

    return [
        {"prompt": letters(12), "chosen": letters(n), "rejected": letters(20)}
        for n in (3, 30, 5, 9, 2, 4)
    ]


PAIRS = make_pairs()


def write(records, name="data.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def job(model, records=PAIRS, **changes):
    files = {"model": model, "data": write(records), "output": "run"}
    steady = {"precision": "float32", "schedule": "constant", "learning_rate": 2e-3}
    return {**files, **steady, "steps": 4, "batch_size": 6, "dpo_beta": 0.3, **changes}


def corpus_of(records, length=32, name="data.jsonl", **options):
    spec = TokenSpec("tiny", tiny_models.tokenizer(), 257, tiny_models.EOS, tiny_models.EOS)
    path = records if isinstance(records, str) else write(records, name)
    return prepare(path, DataOptions(**options), spec, length, Path("scratch"))


def texts(example):
    """What an example is given before its first answer, and all that it learns."""
    decode = tiny_models.tokenizer().decode
    return decode(example.tokens[: example.mask.argmax() + 1]), decode(example.labels[example.mask])


@pytest.fixture(scope="module")
def trl_lines(model_folder, tmp_path_factory):
    """Each step takes every pair, so that their order does not matter."""
    import datasets
    import trl

    options = trl.DPOConfig(
        str(tmp_path_factory.mktemp("trl")),
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        max_steps=4,
        per_device_train_batch_size=6,
        logging_steps=1,
        report_to=[],
        beta=0.3,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
    )
    data = datasets.Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(str(model_folder("llama")), args=options, train_dataset=data)
    trainer.train()
    return trainer.state.log_history[:4]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tp": 3, "dp": 2, "micro_batch_size": 1, "sequence_parallel": True, "recompute": True},
        {"tp": 2, "device": "ipu_model", "micro_batch_size": 1, "micro_batches_per_pass": 2},
    ],
    ids=["whole", "split", "ipu_model"],
)
def test_each_step_is_that_of_trl(model_folder, trl_lines, layout):
    podtune.finetune(**job(model_folder("llama"), **layout), eval_data="data.jsonl", eval_every=1)
    lines = metrics()
    assert lines[0]["loss"] == pytest.approx(LN_2, abs=1e-5)
    assert lines[-1]["loss"] < 0.2
    names = {"loss": "loss", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    for ours, theirs in names.items():
        expected = [line[theirs] for line in trl_lines]
        np.testing.assert_allclose([line[ours] for line in lines], expected, 1e-4, 1e-4)
        # A validation on the same pairs sees what the next step does.
        validated = [lines[0][f"initial_eval_{ours}"], *(line[f"eval_{ours}"] for line in lines)]
        np.testing.assert_allclose(validated[:-1], expected, 1e-4, 1e-4)
    norms = [[line["grad_norm"] for line in each] for each in (lines, trl_lines)]
    np.testing.assert_allclose(*norms, 1e-3)


def test_an_encoder_decoder_has_the_loss_and_gradient_of_the_formula(model_folder):
    podtune.finetune(**job(model_folder("flan_t5"), steps=2, tp=2, save_every=1))
    start = tiny_models.build("flan_t5")
    tuned = type(start).from_pretrained("run/checkpoints/step-1")

    def gap(model, pair):
        source = torch.tensor([[*pair["prompt"].encode()]])
        sides = [
            torch.tensor([[*pair[side].encode(), tiny_models.EOS]])
            for side in ("chosen", "rejected")
        ]
        chosen, rejected = (model(source, labels=ids).loss * ids.numel() for ids in sides)
        return rejected - chosen

    margins = 0.3 * torch.stack([gap(tuned, pair) - gap(start, pair).detach() for pair in PAIRS])
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(tuned.parameters(), 1.0)
    second = metrics()[1]
    assert [second["loss"], second["grad_norm"]] == pytest.approx([loss.item(), norm.item()], 1e-3)


def test_the_reference_is_the_model_at_the_start_with_its_adapter(model_folder):
    liked = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    tuning = job(
        model_folder("gptj"), liked, output="sft", lora_rank=2, learning_rate=0.05, steps=8
    )
    podtune.finetune(**tuning)
    for output, flags in [("merged", job("sft/model")), ("whole", job("sft/adapter", lora_rank=2))]:
        flags.update(batch_size=1, steps=8)
        podtune.finetune(**{**flags, "output": output})
        first = metrics(output)[0]
        assert [first["loss"], first["margin"], first["accuracy"]] == pytest.approx(
            [LN_2, 0, 0], abs=1e-5
        )

        # The first part scores only its own three pairs, and the last needs no starting model.
        for steps in (3, 6, 8):
            podtune.finetune(
                **{**flags, "output": f"{output}-parts", "steps": steps, "resume": True}
            )
        losses = [[line["loss"] for line in metrics(run)] for run in (output, f"{output}-parts")]
        np.testing.assert_allclose(*losses, atol=1e-5)
        assert abs(losses[0][-1] - LN_2) > 0.01


def test_pairs_are_never_scored_by_another_reference(model_folder):
    flags = job(tiny_models.save(tiny_models.build("gptj"), "base"), batch_size=1, steps=1)
    podtune.finetune(**flags)
    tiny_models.save(tiny_models.build("gptj", seed=1), "base")
    with pytest.raises(podtune.InputError, match="the model that it began with"):
        podtune.finetune(**{**flags, "steps": 2, "resume": True})


def test_a_starting_adapter_that_has_moved_on_is_another_reference(model_folder):
    first = job(model_folder("gptj"), lora_rank=2, batch_size=1, steps=1, overwrite=True)
    onwards = {**first, "model": "start/adapter", "eval_data": "data.jsonl"}
    for seed, output in enumerate(["run", "other"]):
        podtune.finetune(**{**first, "output": "start", "seed": seed})
        podtune.finetune(**{**onwards, "output": output})
    assert podtune.compare("run", "other").winner is None
    with pytest.raises(podtune.InputError, match="the model that it began with"):
        podtune.finetune("run/settings.yaml", steps=2, resume=True)
    plain = podtune.finetune(
        "run/settings.yaml", output="plain", completion_format="{chosen}", dry_run=True
    )
    assert plain.settings.dropout is None


def test_equal_answers_are_counted():
    assert (
        corpus_of([PAIRS[0], {**PAIRS[0], "rejected": PAIRS[0]["chosen"]}]).tally[
            Event.SAME_ANSWERS
        ]
        == 1
    )


def test_dropout_is_off_and_the_rate_low_unless_they_are_given(capsys):
    tiny_models.save(tiny_models.build("gpt2", resid_pdrop=0.5), "base")
    run = podtune.finetune(
        model="base",
        data=write(PAIRS),
        output="run",
        steps=1,
        lora_rank=1,
        quantize="int8",
        precision="float32",
    )
    assert (run.settings.dropout, run.settings.learning_rate) == (0, 1e-5)
    assert run.loss == pytest.approx(LN_2, abs=1e-5)
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("Avoids ", "6 preferences", "of 4 pairs", "margin"))


LONG = [
    {"prompt": "a prompt of 20 bytes", "chosen": "y", "rejected": "n" * 60},
    {"prompt": "0123456789" * 5, "chosen": "yes", "rejected": "no"},
]


def test_both_answers_keep_the_same_prompt_when_they_are_cut():
    corpus = corpus_of(LONG)
    end, kept = "<|endoftext|>", ("0123456789" * 5)[-28:]
    assert [texts(corpus[index]) for index in range(4)] == [
        ("ompt of 20 bytes", "y" + end),
        ("ompt of 20 bytes", "n" * 16),
        (kept, "yes" + end),
        (kept, "no" + end),
    ]
    assert (corpus.tally[Event.CUT_PROMPT], corpus.tally[Event.CUT_ANSWER]) == (2, 1)
    without_answer = corpus_of([*LONG, {**LONG[0], "chosen": ""}], append_eos=False)
    assert (len(without_answer), without_answer.tally[Event.NOTHING_TO_LEARN]) == (4, 1)


def test_the_loss_of_a_pair_does_not_depend_on_its_neighbours(model_folder):
    found = []
    for records in (LONG[:1], LONG[1:], LONG):
        flags = job(model_folder("gptj"), steps=1, sequence_length=32, overwrite=True)
        found.append(podtune.finetune(**flags, eval_data=write(records, "eval.jsonl")).eval_loss)
    assert found[2] == pytest.approx((found[0] + found[1]) / 2, abs=1e-5)
    assert abs(found[0] - found[1]) > 0.01


def turns(*contents):
    return [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)
    ]


ANSWERS = {"chosen": turns("", "Yes")[1:], "rejected": turns("", "No")[1:]}
WHOLE = {"chosen": turns("Tea?", "Yes"), "rejected": turns("Tea?", "No")}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": turns("Tea?"), **ANSWERS},
        {"prompt": "Tea?", **ANSWERS},
        {"prompt": turns("Tea?"), "chosen": "Yes", "rejected": "No"},
        WHOLE,
        {"prompt": "Tea?", **WHOLE, "messages": WHOLE["chosen"]},
    ],
)
def test_messages_may_be_written_in_any_usual_way(record):
    given = "User:\nTea?\n\nAssistant:\n"
    corpus = corpus_of([record], 64)
    assert [texts(corpus[n]) for n in (0, 1)] == [
        (given, f"{a}<|endoftext|>") for a in ("Yes", "No")
    ]


def test_answers_that_both_conversations_share_are_not_scored():
    record = {
        "chosen": turns("Hi", "Hello", "Tea?", "Yes"),
        "rejected": turns("Hi", "Hello", "Tea?", "No"),
    }
    given, learnt = texts(corpus_of([record], 128)[1])
    assert "Hello" in given and learnt == "No<|endoftext|>"


def test_a_prompt_may_come_from_a_format_or_from_the_answers_start():
    Path("data.csv").write_text("Question,Chosen,Rejected\nTea?,Yes,No\n")
    assert texts(corpus_of("data.csv", prompt_format="{question} ")[1]) == (
        "Tea? ",
        "No<|endoftext|>",
    )
    implicit = corpus_of([{"chosen": "Tea? Not now", "rejected": "Tea? Nope"}])
    assert texts(implicit[1]) == ("Tea?", " Nope<|endoftext|>")
    plain = corpus_of("data.csv", prompt_format="{question}", completion_format="{chosen}")
    assert not plain.is_paired and len(plain) == 1


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([PAIRS[0], {"text": "plain"}], "line 1 has .chosen.*line 2 is an ordinary example"),
        ([{"prompt": "a", "chosen": "b" * 40, "rejected": "b" * 50}], "same tokens in every pair"),
        ([{"prompt": "a", "chosen": "b"}], 'needs .*"prompt" and "chosen" and "rejected"'),
        ([{"question": "a", "chosen": "b", "rejected": "c"}], "line 1: there is no .prompt"),
        ([{"prompt": "a", "chosen": "b", "rejected": None}], '"rejected" has no value'),
        ([{**WHOLE, "rejected": turns("Coffee?", "No")}], "part at message 1"),
    ],
)
def test_unusable_pairs_are_refused_by_line(records, message):
    with pytest.raises(podtune.InputError, match=message):
        corpus_of(records)


def test_validation_is_on_pairs_too_and_keeps_them_whole(model_folder):
    with pytest.raises(podtune.InputError, match="but eval_data has not"):
        podtune.finetune(
            **job(model_folder("gptj")), eval_data=write([{"text": "a"}], "eval.jsonl")
        )
    for part in corpus_of(PAIRS, 64).hold_out(0.4, seed=1):
        assert part.is_paired and (part.record_numbers[::2] == part.record_numbers[1::2]).all()


def test_evaluate_scores_the_chosen_answers(model_folder):
    liked = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    scores = [
        podtune.evaluate(model=model_folder("gptj"), data=write(each)) for each in (PAIRS, liked)
    ]
    assert scores[0] == scores[1]
