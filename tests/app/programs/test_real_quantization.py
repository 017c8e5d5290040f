"""What quantising costs real models, whose outliers a random one does not imitate."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import podtune

PROSE = Path(__file__).parents[2] / "modelling" / "prose.txt"

pytestmark = pytest.mark.slow


def perplexity(model, **flags):
    options = {"data": str(PROSE), "precision": "float32", "sequence_length": 512, "tp": 2}
    return podtune.evaluate(model=model, **options, **flags).perplexity


@pytest.mark.parametrize(
    "name, most_for_int4",
    [
        ("openai-community/gpt2", 0.07),
        ("EleutherAI/gpt-neo-125m", 0.25),
        ("EleutherAI/pythia-160m", 0.2),
    ],
)
def test_perplexity_stays_near_float32(name, most_for_int4, downloaded):
    model = downloaded(name)
    exact, int8 = perplexity(model), perplexity(model, quantize="int8")
    assert int8 != exact and math.isclose(int8, exact, rel_tol=0.02)
    assert int8 < perplexity(model, quantize="int4") <= (1 + most_for_int4) * exact


def test_calibration_on_another_kind_of_text_keeps_int4_within_12_percent(downloaded, tmp_path):
    model, manual = downloaded("EleutherAI/gpt-neo-125m"), tmp_path / "manual.txt"
    manual.write_text(" ".join(" ".join(topics.values()).split()))
    flags = {"quantize": "int4", "calibration_data": manual, "calibration_tokens": 4096}
    rounded = podtune.convert(model=model, output=tmp_path / "rounded", **flags)
    assert perplexity(rounded) <= 1.12 * perplexity(model)
