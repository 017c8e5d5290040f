"""Fast mode, strict mode and NumPy agree on random programs. PODTUNE_PROGRAMS sets how many."""

import os

import core_random_programs as language
import numpy as np
import popxl
import pytest
from core_random_programs import GROUPS, REPLICAS, SHAPE, TRANSFERS, Statement
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from popxl_torch.fast import Device

RUNS = 3
#: Whole numbers up to these are exact, with room for the partial sums of a product.
EXACT = {"float32": 2**20, "int32": 2**20, "float16": 2**8}
PLAIN = [*language.LOCAL, *language.TRANSFER, *language.COLLECTIVE]
PLAIN += ["load", "store", "update", "move", "accumulate_", "observe"] * 3


def block(rng, depth):
    def statement():
        choices = [int(rng.geometric(0.4)) - 1, int(rng.integers(6)), int(rng.integers(12))]
        if depth and rng.random() < 0.15:
            bodies = block(rng, depth - 1), block(rng, depth - 1)
            return Statement(str(rng.choice(language.NESTED)), *choices, *bodies)
        return Statement(str(rng.choice(names)), *choices)

    # A block that keeps to a few kinds of statement makes them meet more often.
    names = rng.choice(PLAIN, rng.integers(3, 12))
    return tuple(statement() for _ in range(rng.integers(4 + 5 * depth)))


def initial_state(rng):
    # Few groupings in one program, so that some replicas stay equal.
    groupings = [list(GROUPS)[index] for index in rng.integers(len(GROUPS), size=2)]
    state = []
    for place in range(3 + (language.WEIGHTS + 1) * language.ENTRIES):
        group = groupings[rng.integers(2)]
        count = REPLICAS // group[1]
        rows = rng.integers(2, size=count) if place == 2 else rng.integers(-2, 3, (count, *SHAPE))
        state.append((group, rows))
    return state


@pytest.mark.filterwarnings("ignore:.*passes that by value", "ignore:Nothing uses the outputs")
@settings(max_examples=int(os.environ.get("PODTUNE_PROGRAMS", 200)))
@given(st.integers(0, 2**32), st.sampled_from(["float32", "float32", "int32", "float16"]))
def test_both_modes_agree_with_numpy(seed, dtype):
    rng = np.random.default_rng(seed)
    statements = (*block(rng, depth=2), Statement("observe"), Statement("observe", 2))
    state = initial_state(rng)
    data = rng.integers(-2, 3, (RUNS, TRANSFERS, REPLICAS, *SHAPE)).astype(dtype)
    flags = rng.random((RUNS, TRANSFERS, REPLICAS)) < 0.4
    reference = language.Reference(statements, state)
    expected = [reference.run(*inputs) for inputs in zip(data, flags)]
    assume(reference.largest < EXACT[dtype])

    recorded = language.Recorder(statements, state, popxl.dtype.from_name(dtype))
    for device in ("ipu_model", Device("cpu")):
        context = f"on {device}: {statements}"
        with popxl.Session(recorded.ir, device) as session:
            for run, observed in enumerate(expected):
                inputs = {recorded.data: data[run], recorded.flags: flags[run]}
                outputs = session.run({s: inputs[s] for s in session.expected_inputs()})
                for (statement, replica), values in observed.items():
                    rows = {index % TRANSFERS: value for index, value in enumerate(values)}
                    actual = outputs[recorded.observed[statement]][: len(rows), replica]
                    np.testing.assert_array_equal(actual, list(rows.values()), context)
        for variable, value in zip(recorded.variables, reference.variables):
            np.testing.assert_array_equal(session.get_tensor_data(variable), value, context)
