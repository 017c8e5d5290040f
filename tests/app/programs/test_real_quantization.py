"""What quantising costs real models, whose outliers a random one does not imitate."""

import math
from pathlib import Path

import pytest

import podtune

PROSE = Path(__file__).parents[2] / "modelling" / "prose.txt"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, most_for_int4",
    [
        ("openai-community/gpt2", 0.1),
        ("EleutherAI/gpt-neo-125m", None),
        ("EleutherAI/pythia-160m", None),
    ],
)
def test_perplexity_stays_near_float32(name, most_for_int4, downloaded):
    def perplexity(quantize):
        options = {"data": str(PROSE), "precision": "float32", "sequence_length": 512, "tp": 2}
        return podtune.evaluate(model=downloaded(name), quantize=quantize, **options).perplexity

    exact, int8 = perplexity("none"), perplexity("int8")
    assert int8 != exact and math.isclose(int8, exact, rel_tol=0.02)
    if most_for_int4:
        assert int8 < perplexity("int4") <= (1 + most_for_int4) * exact
