import json
from pathlib import Path

import numpy as np
import pytest

from podtune.training.plot import draw, save_plot


def lines(losses):
    return [{"step": n, "loss": loss, "skipped": loss is None} for n, loss in enumerate(losses, 1)]


def curves(metrics):
    (axes,) = draw(metrics).axes
    return axes, {line.get_label(): line for line in axes.lines}


def test_one_step_shows_as_points_with_the_validation_before_it_at_step_0():
    _, drawn = curves([{"step": 1, "loss": 3.0, "initial_eval_loss": 3.5, "eval_loss": 2.5}])
    assert {label: line.get_xydata().tolist() for label, line in drawn.items()} == {
        "Training": [[1, 3.0]],
        "Validation: 3.5 to 2.5": [[0, 3.5], [1, 2.5]],
    }
    assert all(line.get_marker() for line in drawn.values())


def test_a_long_run_is_thinned_but_keeps_its_trend_and_its_one_spike():
    steps = np.arange(1, 100_001)
    losses = 3 - steps / 100_000 + np.random.RandomState(0).normal(0, 0.1, len(steps))
    losses[54_321] = 9
    axes, drawn = curves(lines(losses.tolist()))
    x, y = drawn["Its running mean"].get_xydata()[1:].T
    assert len(x) < 2000 and np.abs(y - (3 - x / 100_000)).max() < 0.03
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 9


@pytest.mark.parametrize(
    ("losses", "scale"), [([5, 1], "linear"), ([5, 0.01], "log"), ([5, 0], "linear")]
)
def test_a_wide_range_is_logarithmic_unless_that_would_hide_a_point(losses, scale):
    assert curves(lines(losses))[0].get_yscale() == scale


def test_skipped_steps_are_marked_even_if_there_are_no_others():
    assert list(curves(lines([None, None]))[1]["Skipped: 2"].get_xdata()) == [1, 2]


def test_a_torn_last_line_is_passed_over_and_a_users_own_picture_stays(capsys):
    Path("metrics.jsonl").write_text(json.dumps(lines([1.0])[0]) + '\n{"step": 2, "lo')
    save_plot(Path())
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    Path("loss.png").write_bytes(b"mine")
    save_plot(Path())
    assert "Warning: Could not write loss.png" in capsys.readouterr().err
    assert Path("loss.png").read_bytes() == b"mine"
