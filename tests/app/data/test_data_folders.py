"""Which of a folder's files are read. `samples/saved` is from `DatasetDict.save_to_disk`."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from podtune.cli import main
from podtune.data.files import find_files
from podtune.data.records import DataOptions, check_data, read_prompts
from podtune.data.splits import TESTING
from podtune.data.tally import Tally
from podtune.errors import InputError

SAVED = Path(__file__).parent / "samples/saved"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my [test] data"


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(folder, path=None, **options):
    files = find_files(path or str(folder), Tally(), **options)
    return " ".join(os.path.relpath(file.name, folder) for file in files)


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", ""),
        ("train.jsonl", "test.jsonl", "dev.jsonl all.jsonl"),
        ("en/train/0.csv fr/train/test.csv", "en/validation/0.csv", ""),
        ("wiki.train.txt", "wiki.valid.txt", ""),
        ("mnli_1.0_train.tsv.gz", "mnli_1.0_dev_matched.tsv.gz", ""),
        ("TrainData.csv", "testset.csv", "train_test.csv"),
        ("train-00000-of-00001.json", "test2.json", "unsupervised-00000-of-00001.json"),
    ],
)
def test_a_folder_with_splits_gives_one_and_says_so(folder, train, test, others, capsys):
    fill(folder, f"{train} {test} {others} README.md config.yaml")
    assert found(folder) == train
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Reading only the train split of {folder}")
    (pattern,) = shlex.split(line.partition("give ")[2].rstrip("."))
    assert found(folder, pattern).split() == sorted(f"{train} {test} {others}".split())
    assert capsys.readouterr().err == ""
    assert found(folder, splits=TESTING) == test


@pytest.mark.parametrize(
    "names",
    [
        "more.csv train.csv",
        "dev.csv test.csv",
        "contest.csv restraint.csv trainer.csv",
        "a.txt b.txt c.txt driving-test.txt night-train.txt",
        "en-00000-of-00001.json fr-00000-of-00001.json",
    ],
)
def test_other_folders_give_all_their_files(folder, names, capsys):
    fill(folder, names)
    assert (found(folder), capsys.readouterr().err) == (names, "")


def test_each_flag_takes_its_own_split(tmp_path, capsys):
    data = tmp_path / "data"
    data.mkdir()
    for split, count in {"train": 5, "dev": 3, "test": 2}.items():
        (data / f"{split}.jsonl").write_text('{"text": "Some words"}\n' * count)
    flags = ["--model", "tiny", "--data", str(data), "--scratch_dir", str(tmp_path)]
    run = ["--eval_data", str(data), "--output", str(tmp_path / "run"), "--dry_run"]
    main(["finetune", *flags, *run])
    plan = capsys.readouterr().out
    assert "Data   5 records" in plan and "Eval   3 records" in plan
    main(["evaluate", *flags])
    assert "Data   2 records" in capsys.readouterr().err


def test_the_train_split_never_stands_in_for_a_held_out_one(folder):
    fill(folder, "train/data-00000-of-00001.json spare/data-00000-of-00001.json")
    with pytest.raises(InputError, match="the splits spare, train, but none for test or valid"):
        found(folder, splits=TESTING)


def test_spreadsheets_and_yaml_count_only_in_a_folder_without_other_data(folder):
    fill(folder, "a.xlsx b.yaml")
    assert found(folder) == "a.xlsx b.yaml"
    fill(folder, "exported/a.csv")
    assert found(folder) == "exported/a.csv"


def test_a_saved_data_set_gives_its_shards_but_not_its_caches():
    for path in (SAVED, SAVED / "train"):
        assert [r.completion for r in check_data(str(path), DataOptions())] == ["a", "b", "c"]
    assert [prompt.text for prompt in read_prompts(str(SAVED))] == ["t"]


def test_a_saved_data_set_with_a_file_missing_or_damaged_is_refused(folder):
    shutil.copytree(SAVED / "train", folder)
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match="lacks data-00001-of-00002"):
        found(folder)
    (folder / "state.json").write_text("{")
    with pytest.raises(InputError, match="does not list the data set's files"):
        found(folder)
