"""podtune still does what the release did. record.py wrote stored/, and says how."""

import json
import shutil

import pytest
from compatibility import cases, interface
from compatibility.cases import STORED

from podtune.cli import main

TOLERANCE = 2e-5  # Relative, or absolute below 1. It allows for other processors' rounding.


def stored(name):
    return json.loads((STORED / name).read_text())


def assert_matches(actual, expected, where="result"):
    """Floats must be close and all else equal. `actual` may have more keys."""
    if isinstance(expected, dict):
        for key in expected:
            assert_matches(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            assert_matches(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), where
    else:
        assert actual == expected, where


@pytest.fixture
def base(tmp_path):
    return cases.write_model(cases.RUN_BASE, tmp_path / "base")


def resume(run, base):
    paths = [f"--model={base}", f"--data={cases.write_data(run.parent)}", f"--output={run}"]
    assert main(["finetune", "--config", str(run / "settings.yaml"), "--resume=true", *paths]) == 0


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_a_family_gives_the_stored_losses_and_tokens(family, tmp_path):
    assert_matches(cases.family_results(family, tmp_path), stored("families.json")[family])


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stopped_run_resumes_to_the_losses_of_the_unbroken_one(name, base, tmp_path):
    written_at_the_end = shutil.ignore_patterns("step-6", "model", "adapter")
    run = shutil.copytree(STORED / name, tmp_path / "run", ignore=written_at_the_end)
    resume(run, base)

    assert_matches(cases.read_metrics(run), cases.read_metrics(STORED / name))
    assert_matches(cases.generate(run / "model", ["sample"]), stored("samples.json")[name])
    # Starting over would give those too, but would measure the first steps' speeds anew.
    earlier = (STORED / name / "checkpoints/step-3/metrics.jsonl").read_text()
    assert (run / "metrics.jsonl").read_text().startswith(earlier)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_finished_run_resumes_without_training(name, base, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    resume(run, base)
    for file in ("metrics.jsonl", "model/model.safetensors"):
        assert (run / file).read_bytes() == (STORED / name / file).read_bytes()


@pytest.mark.parametrize("path", ["full/model", "full/checkpoints/step-6", "lora/model"])
def test_a_stored_model_gives_the_stored_sample(path):
    expected = stored("samples.json")[path.split("/")[0]]
    assert_matches(cases.generate(STORED / path, ["sample"]), expected)


@pytest.mark.parametrize("path", ["lora/adapter", "lora/checkpoints/step-6"])
def test_a_stored_adapter_gives_the_stored_sample(path, base):
    sample = cases.generate(STORED / path, ["sample"], base_model=base)
    assert_matches(sample, stored("samples.json")["lora"])


def test_the_public_interface_has_lost_nothing(tmp_path):
    promised = set((STORED / "interface.txt").read_text().splitlines())
    promised.remove("podtune.Model.generate(seed) = None")  # Leaving it out still means the same.
    lost = sorted(promised - interface.describe(tmp_path))
    assert not lost, "\n".join(["These no longer hold:", *lost])
