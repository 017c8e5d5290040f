"""What `--predictions` writes, and where it refuses to."""

import codecs
import csv
import errno
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

import podtune
from podtune import atomic
from podtune.data.files import find_files
from podtune.data.records import DataOptions
from podtune.judging.exam import read_exam
from podtune.judging.predictions import PredictionsFile

CHANGED = ["=1+1", " =A1", "+44 20", "-a", "@x", "\tx", "'tis", "007", "1e5", "1.50", "1/2", "3-4"]
CHANGED += ["1234567890123456", "12:30 PM", "Mar 5", "5%", "$5", "(5)", "1,000", "true", "#N/A"]
KEPT = ["42", "-1.5", "0", "", "Zoë, £5; 猫", 'a "b"\nc', "Room 101", "may", "x = 1", "#1 fan"]
PAIR = '{"prompt": "a", "completion": "b"}\n'


def write(data, output, answer="new", **formats):
    files, file = find_files(str(data)), PredictionsFile(str(output))
    file.check(str(data), files)
    exam = read_exam(str(data), DataOptions(**formats), keeps_rows=True)
    file.write(exam, [answer] * len(exam.prompts))
    return output.read_bytes()


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_marks_just_the_text_that_a_spreadsheet_would_change(tmp_path, name, separator):
    rows = [{"prompt": "p", "completion": "c", "=note": text} for text in CHANGED + KEPT]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    content = write(tmp_path / "in.json", tmp_path / name, answer="=B2")
    assert content.startswith(codecs.BOM_UTF8)
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        header, *found = csv.reader(file, delimiter=separator)
    assert header == ["prompt", "reference", "answer", "completion", "'=note"]
    assert [row[-1] for row in found] == [f"'{text}" for text in CHANGED] + KEPT
    assert {row[2] for row in found} == {"'=B2"}


@pytest.mark.parametrize("name", ["in.json", "in.parquet"])
def test_other_columns_keep_their_types_and_give_way_to_our_names(tmp_path, name):
    others = {"id": 7, "code": "007", "score": 0.5, "ok": True, "no": None, "m": {"tags": [1, 2]}}
    rows = [{"prompt": "p", "Answer": "gold", "input_Answer": "x", **others}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    formats = {"prompt_format": "Q: {prompt}", "completion_format": " {answer}"}
    assert json.loads(write(tmp_path / name, tmp_path / "out.jsonl", **formats)) == {
        "prompt": "Q: p",
        "reference": "gold",
        "answer": "new",
        "input_prompt": "p",
        "input_input_Answer": "gold",
        "input_Answer": "x",
        **others,
    }


def test_files_with_other_columns_or_repeated_ones_share_a_table(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("prompt,completion,x,x\na,b,1,2\n")
    (tmp_path / "in/b.jsonl").write_text('{"prompt": "c", "completion": "d", "y": [1]}')
    lines = write(tmp_path / "in", tmp_path / "out.csv").decode("utf-8-sig").splitlines()
    assert list(csv.reader(lines)) == [
        ["prompt", "reference", "answer", "completion", "x", "input_x", "y"],
        ["a", "b", "new", "b", "1", "2", ""],
        ["c", "d", "new", "d", "", "", "'[1]"],
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
def test_earlier_predictions_are_replaced_whole_or_not_at_all(tmp_path, monkeypatch, name):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "in.jsonl").write_text(PAIR)
    write(tmp_path / "in.jsonl", tmp_path / name, "first")
    second = write(tmp_path / "in.jsonl", tmp_path / name, "second")
    monkeypatch.setattr(atomic, "flush", fail)
    with pytest.raises(podtune.RunError, match=f"{name}: No space left"):
        write(tmp_path / "in.jsonl", tmp_path / name, "third")
    assert b"second" in second and (tmp_path / name).read_bytes() == second
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", name]


@pytest.mark.parametrize(
    ("data", "predictions", "message"),
    [
        ("in/a.jsonl", "in/../in/a.jsonl", "is among the data"),
        ("in", "link.jsonl", "is among the data"),
        ("in", "in/out.csv", "would be read as part of in"),
        ("in/*.jsonl", "in/out.jsonl", "would be read as part of"),
        ("in", "other.jsonl", "exists, and holds no predictions"),
        ("in", "other.jsonl/out.csv", "cannot be written: Not a directory"),
        ("in", "out.xlsx", r"must end in one of \.csv, \.tsv, \.jsonl"),
    ],
)
def test_a_bad_place_is_refused_before_the_model_is_sought(
    tmp_path, monkeypatch, data, predictions, message
):
    monkeypatch.chdir(tmp_path)
    for folder in ("in", "no_model"):
        os.mkdir(folder)
    for name in ("in/a.jsonl", "other.jsonl"):
        (tmp_path / name).write_text(PAIR)
    os.symlink("in/a.jsonl", "link.jsonl")
    with pytest.raises(podtune.InputError, match=message):
        podtune.evaluate(model="no_model", data=data, predictions=predictions)


def test_a_preference_has_its_chosen_answer_as_the_reference(tmp_path):
    row = {"prompt": "a", "chosen": " b", "rejected": " c"}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    written = json.loads(write(tmp_path / "in.jsonl", tmp_path / "out.jsonl"))
    assert written == {**row, "reference": "b", "answer": "new"}
