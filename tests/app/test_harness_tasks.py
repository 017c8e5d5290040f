"""`evaluate --tasks` beside lm-eval's own Transformers back end, on tasks made from local files."""

import json
import random
import subprocess
import sys
from pathlib import Path

import made_tokenizers
import pytest
import tiny_models
import torch
import yaml

import podtune
from podtune import InputError, RunError
from podtune.cli import main
from podtune.programs.generation import GenerationProgram
from podtune.programs.scoring import ScoringProgram

lm_eval = pytest.importorskip("lm_eval")

CONTEXT = 48
TASKS = ["choose", "greedy", "read", "write"]
MODELS = {
    "no start token": ("gptj", "bytes", "$A"),
    "start token": ("llama", "metaspace", "<s> $A"),
    "T5": ("t5", "metaspace", "$A </s>"),
}
_WORDS = made_tokenizers.PROSE.read_text().split()
# Its scores change with any character of an answer, or any log-probability.
_METRICS = """
import zlib

def of_text(doc, results):
    return {"checksum": zlib.crc32(results[0].encode()) % 1000, "length": len(results[0])}

def of_choices(doc, results):
    return {"logprob": sum(number * each[0] for number, each in enumerate(results, 1))}
"""


def _means(*names):
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]


def write_task(folder, name, output_type, function=None, **options):
    data = {"data_files": {"test": str(folder / "rows.jsonl"), "train": str(folder / "rows.jsonl")}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task.update(training_split="train", output_type=output_type, doc_to_text="{{question}}")
    text = yaml.safe_dump({**task, "doc_to_target": "{{choices[0]}}", **options})
    ending = f"process_results: !function metrics.{function}\n" if function else ""
    (folder / f"{name}.yaml").write_text(text + ending)


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """`datasets` would report each load to its makers, and cache it in the user's folder."""
    import datasets

    cache = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(cache))
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def words(count):
        return " ".join(draw.choices(_WORDS, k=count))

    questions = ["", "<s>Begin", f"{words(3)} ", words(60), words(2), words(7)]
    rows = [
        {"question": question, "choices": [words(n) for n in (1, 2, 3)], "gold": number % 3}
        for number, question in enumerate(questions)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "metrics.py").write_text(_METRICS)
    choices = {"doc_to_choice": "choices", "doc_to_target": "gold"}
    write_task(folder, "choose", "multiple_choice", **choices)
    write_task(
        folder, "exact", "multiple_choice", "of_choices", metric_list=_means("logprob"), **choices
    )
    write_task(folder, "greedy", "loglikelihood")
    write_task(folder, "read", "loglikelihood_rolling", doc_to_target="{{question}}")
    asking = {"doc_to_text": "{{question[-50:]}}:", "metric_list": _means("checksum", "length")}
    for name, options in {
        "write": {"until": ["ed", "y"], "max_gen_toks": 12},
        "search": {"until": [], "max_gen_toks": 6, "num_beams": 2, "repetition_penalty": 1.5},
        "sample": {"max_gen_toks": 6, "do_sample": True, "temperature": 1.0},
        "endless": {"max_gen_toks": CONTEXT},
        "typical": {"max_gen_toks": 4, "typical_p": 0.5},
    }.items():
        write_task(folder, name, "generate_until", "of_text", generation_kwargs=options, **asking)
    asking.update(doc_to_text="{{question}}:", generation_kwargs={"max_gen_toks": 20})
    write_task(folder, "cut", "generate_until", "of_text", **asking)
    write_task(folder, "lost", "loglikelihood", dataset_kwargs={"data_files": str(folder / "no")})
    write_task(folder, "unsafe", "loglikelihood", unsafe_code=True)
    write_task(folder, "misspelt", "loglikelihood", doc_to_text="{{ choices[question|length].x }}")
    group = {
        "group": "both",
        "task": ["choose", "greedy"],
        "aggregate_metric_list": [{"metric": "acc"}],
    }
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def save(family, kind, adds):
        tokenizer = made_tokenizers.tokenizer(kind, adds, markers=[])
        tokenizer.pad_token = "</s>"
        # Transformers sizes the cache of a T5 by its encoder.
        options = {"num_decoder_layers": 2, "decoder_start_token_id": 1} if family == "t5" else {}
        return made_tokenizers.save_model(
            tmp_path_factory.mktemp(family), tokenizer, family, **options
        )

    return {name: save(*recipe) for name, recipe in MODELS.items()}


@pytest.fixture
def ours(folder, models):
    def evaluate(tasks, model="no start token", **flags):
        flags = {"precision": "float32", "max_context": CONTEXT, "sequence_length": 32, **flags}
        model = models.get(model, model)
        return podtune.evaluate(model=model, tasks=tasks, include_path=folder, **flags)

    return evaluate


def theirs(model, folder, tasks, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    backend = HFLM(str(model), device="cpu", dtype="float32", max_length=CONTEXT)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
        found = lm_eval.simple_evaluate(
            backend, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
    return {
        task: {k.partition(",")[0]: v for k, v in row.items() if "," in k and "stderr" not in k}
        for task, row in found["results"].items()
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for task, scores in expected.items():
        assert {key: found[task][key] for key in scores} == pytest.approx(scores, rel=1e-4), task


@pytest.mark.parametrize(
    ("model", "layout"), [("no start token", {"dp": 2}), ("start token", {"tp": 2}), ("T5", {})]
)
def test_scores_equal_those_of_lm_evals_own_back_end(model, layout, ours, models, folder):
    # lm-eval would let a T5's answer to a prompt that was cut run on beyond the context.
    tasks = [*TASKS, "exact", "search", *(["cut"] if model != "T5" else [])]
    found = ours(tasks, model, **layout)
    assert found["write"]["length"] > 1
    assert_same(found, theirs(models[model], folder, tasks))


def test_solved_examples_and_a_limit_are_lm_evals(ours, models, folder, monkeypatch):
    monkeypatch.delattr(GenerationProgram, "load")
    state = random.getstate()
    found = ours(["exact"], num_fewshot=2, limit=3)
    assert random.getstate() == state
    assert (found["exact"]["examples"], found["exact"]["num_fewshot"]) == (3, 2)
    assert_same(found, theirs(models["no start token"], folder, ["exact"], num_fewshot=2, limit=3))


def test_a_continuation_is_greedy_only_if_every_token_is(tmp_path):
    model = tiny_models.build("gptj")
    model.lm_head.bias.data[ord("a")] += 50
    rows = [{"question": "Say", "choices": [text]} for text in ("aaa", "aab", "baa", "a")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_task(tmp_path, "greedy", "loglikelihood", target_delimiter="")
    saved = tiny_models.save(model, tmp_path / "model")
    found = podtune.evaluate(model=saved, tasks="greedy", include_path=tmp_path)
    assert found["greedy"]["acc"] == 0.5


def test_samples_follow_the_seed_and_need_no_scoring_program(ours, monkeypatch):
    monkeypatch.delattr(ScoringProgram, "load")
    first, again, other = (ours(["sample"], seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_table_and_the_json(ours, models, folder, capsys):
    command = f"evaluate --model {models['no start token']} --tasks choose,greedy"
    command += f" --include_path {folder} --precision float32"
    assert not main([*command.split(), "--json"])
    scores = json.loads(capsys.readouterr().out)["choose"]
    assert not main(command.split())
    heading, first, *rest = (line.split() for line in capsys.readouterr().out.splitlines())
    assert heading[:5] == ["Task", "Examples", "Shots", "Metric", "Value"]
    assert first == [
        "choose",
        "6",
        "0",
        "acc",
        f"{scores['acc']:.4f}",
        f"{scores['acc_stderr']:.4f}",
    ]
    assert len(rest) == 3


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("lost", {}, "lost cannot be loaded: FileNotFoundError"),
        ("unsafe", {}, "runs code that the model writes"),
        ("misspelt", {}, "UndefinedError"),
        ("endless", {}, "no room for a prompt"),
        ("typical", {}, "has typical_p, which podtune does not follow"),
        ("choose", {"max_context": 2}, "must have from 1 to 2"),
    ],
)
def test_a_task_that_cannot_run_gets_one_message(task, flags, message, ours):
    with pytest.raises(InputError, match=message):
        ours([task], **flags)


def test_damaged_weights_give_no_score(ours, tmp_path):
    model = tiny_models.build("gptj")
    model.lm_head.bias.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        ours(["choose"], tiny_models.save(model, tmp_path))


def test_a_missing_folder_or_extra_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is not a folder"):
        podtune.evaluate(model="tiny", tasks="piqa", include_path=tmp_path / "none")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match=r'pip install "\.\[harness\]"'):
        podtune.evaluate(model="tiny", tasks="piqa")


@pytest.mark.slow
def test_an_unknown_task_is_named(ours):
    with pytest.raises(InputError, match=r"There is no task helaswag\. Did you mean hellaswag\?"):
        ours(["choose", "helaswag"])


@pytest.mark.slow
def test_a_group_and_a_pattern(ours, models, folder):
    expected = theirs(models["no start token"], folder, ["both", "exact"])
    assert_same(ours(["both", "exac[t]"]), expected)


@pytest.mark.slow
def test_processes_score_as_one_does_with_quantised_weights(ours, models, folder):
    flags = f"--model {models['start token']} --tasks {','.join(TASKS)} --include_path {folder}"
    flags += f" --max_context {CONTEXT} --precision float32 --quantize int8 --tp 2 --instances 2"
    command = [sys.executable, "-m", "podtune", "evaluate", *flags.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    expected = ours(TASKS, "start token", quantize="int8", tp=2)
    assert_same(json.loads(done.stdout), expected)
    assert expected["read"] != ours(["read"], "start token")["read"]
