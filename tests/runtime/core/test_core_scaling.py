"""The work of building and compiling, counted in calls, is proportional to the program's size."""

import cProfile
import pstats

import numpy as np
import popxl
import pytest
from core_programs import assert_close, evaluate, program
from popxl import ops

from benchmarks.compiling import BUILDERS, MODES, build


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BUILDERS)
def test_four_times_the_ops_take_four_times_the_calls(name, mode):
    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(lambda: popxl.Session(build(BUILDERS[name], count), MODES[mode]))
        return pstats.Stats(profile).total_calls

    _, few, many = map(calls, (12, 30, 120))
    assert many < 4.05 * few


def test_a_chain_of_views_and_writes_may_be_longer_than_pythons_stack(device):
    with program() as ir:
        view = x = popxl.variable(np.zeros((2, 2), np.float32))
        step = popxl.constant(np.float32([[0, 1], [2, 0]]))
        for _ in range(601):
            view = ops.add_(view.T_, step)
        assert_close(evaluate(ir, device, x)[0], [[0, 902], [901, 0]], tolerance=0)
