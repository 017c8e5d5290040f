"""Records, tables and lists of paths as data and prompts, and `--max_examples`."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pytest

import podtune
from podtune.data.records import DataOptions, check_data
from podtune.settings import EvaluateSettings, FinetuneSettings, resolve
from podtune.usage import parse_flags

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

ROWS = [{"prompt": f"{n} é\r\n", "completion": f" {n * n}"} for n in range(12)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
RUN = {"model": "tiny", "sequence_length": 16, "batch_size": 2, "schedule": "constant"}
RUN["precision"] = "float32"  # Layouts round bfloat16 differently.


def source(data):
    return resolve(EvaluateSettings, model="tiny", data=data).data


def records(data, **options):
    return check_data(source(data), DataOptions(**options))


def save(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def losses(run):
    lines = (run.model.parent / "metrics.jsonl").read_text().splitlines()
    return [(line.get("loss"), line.get("eval_loss")) for line in map(json.loads, lines)]


def dataset():
    return datasets.Dataset.from_list(ROWS)


FORMS = {
    "tuple": lambda: tuple(ROWS),
    "DataFrame": lambda: pandas.DataFrame(ROWS, index=range(12, 0, -1)).assign(image=object()),
    "named index": lambda: pandas.DataFrame(ROWS).set_index("prompt"),
    "Dataset": lambda: dataset().with_format("torch"),
    "selection": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(11, -1, -1)),
    "transform": lambda: datasets.Dataset.from_dict({"n": range(12)}).with_transform(
        lambda batch: {name: [ROWS[n][name] for n in batch["n"]] for name in ROWS[0]}
    ),
    "slice": lambda: dataset()[:],
    "Arrow": lambda: pyarrow.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_examples_of_a_file(prepared, form):
    assert prepared(FORMS[form]()).digest == prepared(ROWS).digest


def test_cells_are_spelt_as_python_prints_them():
    frame = pandas.DataFrame({"n": [7], "x": np.float32([0.1]), "ok": [True], "s": ["007"]})
    frame = frame.assign(day=pandas.Timestamp("2024-02-01 09:30"), tags=[np.array(["a", "b"])])
    [record] = records(frame, completion_format="{n} {x} {ok} {s} {day} {tags.1}")
    assert record.completion == "7 0.1 true 007 2024-02-01 09:30:00 b"


def test_a_dataset_gives_mixed_values_as_it_shows_them_and_decodes_no_image():
    features = datasets.Features(any=datasets.Json(), photo=datasets.Image())
    columns = {"any": [{"a": "one"}, {"a": 2}], "photo": [{"bytes": b"no image", "path": None}] * 2}
    data = datasets.Dataset.from_dict(columns, features)
    assert [each.completion for each in records(data, completion_format="{any.a}")] == ["one", "2"]


def test_runs_on_the_same_records_do_not_differ_in_their_data(unbroken, tmp_path):
    runs = [podtune.finetune(data=ROWS, output=tmp_path / name, steps=1, **RUN) for name in "ab"]
    found = podtune.compare(*runs, unbroken, plot=tmp_path / "plot.png")
    first, second, third = (run["settings"]["data"] for run in found.runs)
    assert first == second and third == unbroken.settings.data and "b.jsonl" in found.table


def test_chats_come_bare_or_in_a_column():
    in_column = datasets.Dataset.from_list([{"messages": CHAT}])
    for data in ([CHAT], in_column, in_column.to_pandas(), in_column[:]):
        assert [list(record.chat.messages) for record in records(data)] == [CHAT]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([*ROWS[:2], {"prompt": "a", "completion": None}], r'data\[2\]: "completion" has no value'),
        (pandas.DataFrame([ROWS[0], {"prompt": "a"}]), r'data.iloc\[1\]: "completion" has no val'),
        (
            pandas.DataFrame({"text": "a", "x": [pandas.NaT]}).rename(
                columns={"text": "prompt", "x": "completion"}
            ),
            "has no value",
        ),
        ([ROWS[0], {"prompt": "\ud83d", "completion": "a"}], r"data\[1\]: .* half of a character"),
        ([ROWS[0], {"prompt": object(), "completion": "a"}], r"data\[1\]: .* an object, not text"),
        ([{"q": "a", "a": "b"}], r'data\[0\]: the columns are "q", "a"'),
        ([ROWS[0], 3], r"data\[1\] is no record"),
        ([], "data is empty"),
        (ROWS[0], "Put a record in a list"),
        (iter(ROWS), "has no length"),
        (dataset().to_iterable_dataset(), "has no length"),
        (datasets.DatasetDict(train=dataset()), r"Give one, as in data\['train'\]"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        (["Once upon a time."], r'give a text as a record: \{"text"'),
        (["a.csv", 3], "must be a path, not 3"),
        ({"a.csv"}, "whose order may change"),
    ],
)
def test_a_fault_is_named_as_python_would_find_it(data, message):
    with pytest.raises(podtune.InputError, match=message):
        records(data)


def test_the_cache_follows_the_content_and_names_the_row(prepared):
    rows = (ROWS[0], {"prompt": "a" * 30, "completion": "b"})
    prepared(rows)
    again, frame = prepared(rows), prepared(pandas.DataFrame(rows))
    assert again.from_cache and "(data[1])" in again.tally.warnings()[0]
    assert "(data.iloc[1])" in frame.tally.warnings()[0]
    assert not prepared((ROWS[1], rows[1])).from_cache


def test_paths_are_read_in_the_order_given_and_one_stays_a_string(prepared, tmp_path):
    paths = [str(save(tmp_path / "z.jsonl", ROWS[:5])), str(save(tmp_path / "a.jsonl", ROWS[5:]))]
    given = parse_flags("evaluate", [f"--data={path}" for path in paths])["data"]
    assert prepared(tuple(given)).digest == prepared(ROWS).digest
    assert source([Path(paths[0])]) == paths[0]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    data = [save(folder / "a.jsonl", ROWS[:5]), save(folder / "b.jsonl", ROWS[5:])]
    flags = {"eval_data": data[0], "max_examples": 4, "eval_every": 2}
    return podtune.finetune(data=data, output=folder / "run", steps=4, **flags, **RUN)


def test_several_paths_survive_the_settings_file(unbroken):
    saved = resolve(FinetuneSettings, unbroken.model.parent / "settings.yaml")
    assert saved.data == unbroken.settings.data and len(saved.data) == 2


def test_only_the_training_data_is_sampled(unbroken):
    config = unbroken.model.parent / "settings.yaml"
    assert resolve(EvaluateSettings, config).max_examples == 4
    assert resolve(EvaluateSettings, config, data=ROWS).max_examples is None
    whole = podtune.evaluate(
        model=unbroken.model, data=ROWS[:5], sequence_length=16, precision="float32"
    )
    assert unbroken.eval_loss == pytest.approx(whole.loss, abs=1e-5)


@pytest.mark.parametrize("instances", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_on_records_resumes_from_its_folder_alone(unbroken, tmp_path, instances):
    flags = {"output": tmp_path / "run", "max_examples": 4, "eval_every": 2, **RUN}
    data = {"data": pandas.DataFrame(ROWS), "eval_data": ROWS[:5]}
    layout = {"tp": 2, "instances": 2} if instances else {}
    first = podtune.finetune(steps=2, **data, **flags, **layout)
    assert Path(first.settings.data).parent == tmp_path / "run"
    with pytest.raises(podtune.InputError, match="<list of 11 rows> holds other examples"):
        podtune.finetune(steps=4, resume=True, **{**data, "data": ROWS[1:]}, **flags)
    run = podtune.finetune(tmp_path / "run/settings.yaml", steps=4, resume=True)
    for found, expected in zip(losses(run), losses(unbroken), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    assert podtune.finetune(steps=4, resume=True, **data, **flags).loss == run.loss
    assert len(list((tmp_path / "run").glob("*data-*.jsonl"))) == 2


def test_a_dry_run_keeps_no_copy(tmp_path):
    run = podtune.finetune(data=ROWS, output=tmp_path / "run", dry_run=True, **RUN)
    assert os.listdir(tmp_path) == [] and len(records(run.settings.data)) == len(ROWS)


def test_a_sample_is_seeded_even_and_in_order():
    from podtune.data.sampling import Sample
    from podtune.data.tally import Tally

    whole, tally = records(ROWS), Tally()

    def take(size, seed):
        return [whole.index(record) for record in Sample(size, seed).take(whole, tally)]

    samples = [take(3, seed) for seed in range(400)]
    assert all(len(each) == 3 and each == sorted(set(each)) for each in samples)
    assert all(70 < times < 130 for times in np.bincount(np.ravel(samples), minlength=12))
    assert set(samples[0]) < set(take(5, 0))
    assert tally.omissions() == "7 records that --max_examples leaves out"
    assert take(99, 0) == list(range(12))


def test_a_sample_takes_a_long_text_whole(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name} " * 50_000)
    flags = {"data": tmp_path, "output": tmp_path / "run", "dry_run": True, "epochs": 1}
    run = podtune.finetune(
        **{**RUN, "batch_size": 1, "sequence_length": 50}, **flags, max_examples=2
    )
    assert run.steps == 2 * 100_000 // 50


def test_a_model_takes_its_prompts_from_records(tmp_path):
    texts, rows = ["1 =", "22 ="], [{"q": 1}, {"q": 22}]
    table = datasets.Dataset.from_list(rows)
    with podtune.load("tiny", max_new_tokens=3) as model:
        expected, form = model.generate(texts), {"prompt_format": "{q} ="}
        for given in (rows, table, table[:], table.to_pandas(), save(tmp_path / "a.jsonl", rows)):
            assert model.generate(given, **form) == expected
        assert model.generate([{"prompt": text} for text in texts]) == expected
        assert model.generate(pandas.Series(texts)) == expected
        assert "".join(model.stream(rows[0], **form)) == expected[0].text
        assert model.score(rows[0], "a", **form) == model.score(texts[0], "a")
        for given, keywords, message in [
            ([{"q": 1}, {"q": ""}], form, r"prompts\[1\] has no prompt"),
            ([{"q": 1}, {"q": "a" * 600}], form, r"prompts\[1\]: the prompt has 602 tokens"),
            (texts, form, "Texts go in as they are"),
            ([tmp_path, "a"], {}, "Some prompts are paths"),
        ]:
            with pytest.raises(podtune.InputError, match=message):
                model.generate(given, **keywords)
