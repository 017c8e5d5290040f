"""`podtune compare`: how runs differ, and which did best."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Dict

from podtune.console import printable, warn
from podtune.place import is_first_process
from podtune.settings import CompareSettings, FinetuneSettings, PlanSettings, resolve
from podtune.training import comparison
from podtune.training.plot import save_comparison


def run(settings: CompareSettings) -> Dict[str, Any]:
    """Return the fields of a `Comparison`."""
    names = dict.fromkeys(str(Path(os.path.expanduser(name))) for name in settings.runs)
    runs = [comparison.read_run(name, _settings_of(name)) for name in names]
    if reason := comparison.why_incomparable(runs):
        warn(reason)
    curves = {each.name: each.metrics for each in runs if each.metrics}
    is_drawn = bool(curves) and is_first_process() and save_comparison(Path(settings.plot), curves)
    summaries = comparison.summarise(runs)
    return {
        "runs": summaries,
        "winner": comparison.find_winner(runs),
        "plot": settings.plot if is_drawn else None,
        "table": comparison.table(summaries),
    }


def _settings_of(name: str) -> Dict[str, Any]:
    """Defaults stand in for the settings that an older run lacks."""
    saved = resolve(PlanSettings, comparison.require_run(name))  # A plan needs no data.
    values = {setting.name: getattr(saved, setting.name) for setting in fields(FinetuneSettings)}
    for flag in ("data", "eval_data"):  # A copy of records from Python is named by its content.
        file = os.path.basename(str(values[flag]))
        values[flag] = file if Path(name, file).is_file() else values[flag]
    return values


def show(result: Dict[str, Any], settings: CompareSettings) -> None:
    if settings.json:
        print(json.dumps({name: result[name] for name in ("runs", "winner", "plot")}))
        return
    notes = []
    for each in result["runs"]:
        if each["run"] == result["winner"]:
            kept = f" It is in {each['best_folder']}." if each["best_folder"] else ""
            step = f"{each['best_step']:,}"
            notes += [f"{each['run']} had the lowest validation loss, at step {step}.{kept}"]
    if result["plot"]:
        notes += [f"The curves are in {result['plot']}."]
    print("\n\n".join(filter(None, [result["table"], printable("\n".join(notes))])))
