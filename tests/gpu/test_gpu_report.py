"""`make test-gpu`'s own code, at a tiny size on the CPU."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, gpu_rows
from podtune.device import Device


def test_the_report_has_every_row_and_agrees_with_transformers(capsys):
    assert gpu.main(["--tiny"]) == 0
    report = capsys.readouterr().out
    rows = [line for line in report.splitlines() if line.startswith(("Train 2", "Decode 2"))]
    differences = [float(text) for row in rows for text in re.findall(r"\S+e[-+]\d+", row)]
    assert (len(rows), len(differences)) == (4, 3)
    assert max(differences) < 1e-5
    assert "say nothing of a GPU" in report and "head_statistics" in report


def test_a_row_that_fails_or_differs_fails_the_run_and_spares_the_others(capsys, monkeypatch):
    def differing():
        yield gpu_rows.Result("Wrong", 1, 1.0, "B/s", 1.0, 1.0, float("nan"))

    small = gpu_rows.Bench.of(Device("cpu", "float32"), 12e9, tiny=False)
    rows = {"training": small.rows()["training"], "other": differing}
    monkeypatch.setattr(gpu_rows.Bench, "rows", lambda self: rows)
    assert gpu.main(["--tiny"]) == 1
    report = capsys.readouterr().out
    assert "training failed. MemoryError: not one block would fit" in report
    assert "Wrong: the results differ" in report


def test_the_tests_that_it_names_exist():
    for test in gpu.TESTS:
        file, _, name = test.partition("::")
        assert f"def {name}" in (Path(gpu.__file__).parents[1] / file).read_text()


def test_without_a_gpu_it_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        gpu.main([])
    assert "needs a GPU" in capsys.readouterr().err
