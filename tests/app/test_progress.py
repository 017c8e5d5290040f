import io
import sys
from types import SimpleNamespace

from rich.console import Console

from podtune import progress
from podtune.console import quietly


def shown(monkeypatch, seconds_a_step, lines, is_terminal=False):
    output, now = io.StringIO(), [0]
    console = Console(file=output, force_terminal=is_terminal, force_interactive=is_terminal)
    monkeypatch.setattr(progress, "stderr", console)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with progress.Progress("Step", 100, done=20, lines=lines) as bar:
        for step in range(21, 101):
            now[0] += seconds_a_step
            bar.show(step, "loss 1")
    return output.getvalue()


def test_a_log_gets_a_few_plain_lines_with_the_time_left(monkeypatch):
    assert shown(monkeypatch, 1, lines=2).splitlines() == [
        "Step 21/100  loss 1  0:01:19 left",
        "Step 50/100  loss 1  0:00:50 left",
        "Step 100/100  loss 1  took 0:01:20",
    ]


def test_a_log_is_never_silent_for_much_over_a_minute(monkeypatch):
    assert shown(monkeypatch, 0.1, lines=0) == ""
    assert len(shown(monkeypatch, 31, lines=0).splitlines()) == 40


def test_a_terminal_gets_one_bar(monkeypatch):
    output = shown(monkeypatch, 1, lines=2, is_terminal=True)
    assert "took 0:01:20" in output and output.count("\n") == 1


def test_a_notebook_gets_one_output_that_is_updated_twice_a_second(monkeypatch):
    sent = []

    def display(content, raw, display_id):
        sent.append(content)
        return SimpleNamespace(update=lambda content, raw: sent.append(content))

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr(progress, "IN_NOTEBOOK", True)
    assert shown(monkeypatch, 0.125, lines=2) == "" and len(sent) == 22
    assert sent[-1]["text/plain"] == "Step 100/100  loss 1  took 0:00:10"
    assert '<progress value="100" max="100">' in sent[-1]["text/html"]
    shown(monkeypatch, 0.001, lines=0)
    with quietly():
        shown(monkeypatch, 1, lines=2)
    assert len(sent) == 22
