"""Find lm-eval's tasks by name, run them, and collect their scores."""

import os
import random
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Sequence

import numpy as np
from lm_eval import evaluate  # type: ignore[import-untyped]
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED  # type: ignore[import-untyped]
from lm_eval.tasks import TaskManager  # type: ignore[import-untyped]

from podtune.console import warn
from podtune.errors import InputError
from podtune.harness.model import HarnessModel
from podtune.place import is_first_process
from podtune.results import TaskScores
from podtune.settings.suggestions import suggest

_NO_FORKS = "DISABLE_MULTIPROC"
_RESAMPLES = 1000  # For the standard error of a score that is not a mean.


@contextmanager
def running_lm_eval() -> Iterator[None]:
    """Seed the global generators as lm-eval's command does, and keep it off standard output."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        if _NO_FORKS not in os.environ:  # A fork would inherit our signal handlers.
            os.environ[_NO_FORKS] = "1"
            stack.callback(os.environ.pop, _NO_FORKS)
        if not is_first_process():
            stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def load_tasks(names: Sequence[str], folder: Optional[str], num_fewshot: Optional[int]) -> Any:
    """Return the tasks and groups that the names match, with their data."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    # Listing the thousands of built-in tasks takes seconds, and only a group can refer to them.
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    matches = [match for name in names for match in _match(name, manager)]
    try:
        loaded = manager.load(list(dict.fromkeys(matches)))
    except Exception as error:  # A task's own code runs here, and may raise anything.
        raise _task_error(f"--tasks {','.join(names)} cannot be loaded", error) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"The task {name} runs code that the model writes. podtune does not.")
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"The task {name} has images or sound, and podtune reads only text.")
        own = task.get_config("num_fewshot")
        if own == 0 and num_fewshot:
            warn(f"The task {name} allows no solved examples, so it ignores --num_fewshot.")
        task.set_config(
            "num_fewshot", (own or 0) if num_fewshot is None or own == 0 else num_fewshot
        )
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return loaded


def score_tasks(model: HarnessModel, tasks: Any, limit: Optional[int]) -> TaskScores:
    try:
        found = evaluate(model, tasks, limit, bootstrap_iters=_RESAMPLES, log_samples=False)
    except Exception as error:
        if model.is_running:  # Then the fault is not a task's.
            raise
        raise _task_error("lm-eval could not run the tasks", error) from error
    shots = found["n-shot"]
    return {
        name: {"examples": row["sample_len"], "num_fewshot": shots.get(name), **scores}
        for name, row in found["results"].items()
        if (scores := _scores(row))  # A group may only list its tasks.
    }


def _match(name: str, manager: TaskManager) -> List[str]:
    if name.endswith((".yaml", ".yml")) and Path(name).is_file():
        return [name]
    if matches := manager.match_tasks([name]):
        return matches
    advice = suggest(name, manager.all_tasks)
    if not advice.startswith("Did you mean"):
        advice = "`lm-eval ls tasks` lists the built-in ones, and --include_path adds yours."
    raise InputError(f"There is no task {name}. {advice}")


def _scores(row: Dict[str, Any]) -> Dict[str, float]:
    """lm-eval's keys are `metric,filter`, and the filter `none` says nothing."""
    return {
        key[: -len(",none")] if key.endswith(",none") else key: float(value)
        for key, value in row.items()
        if "," in key and isinstance(value, Real)
    }


def _task_error(what: str, error: Exception) -> InputError:
    reason = " ".join(str(error).split()).rstrip(".")
    return InputError(f"{what}: {type(error).__name__}: {reason}.")
