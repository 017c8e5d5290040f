"""What `podtune finetune` prints at its end: how the run did, and how to try its model."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Iterator, List

from podtune.console import printable
from podtune.finetuning.result import Run


def closing_summary(run: Run) -> str:
    command = [*_generate_command(), "--model", str(run.model)]
    if run.settings.tp > 1:
        command += ["--tp", str(run.settings.tp)]
    if run.settings.device != "cpu":
        command += ["--device", run.settings.device]
    command += ["--prompt", run.prompt]
    saved = f"the adapter in {run.adapter}, and the merged model" if run.adapter else "the model"
    lines = [*_validation(run), f"Saved {saved} in {run.model}. Try it:", shlex.join(command)]
    return printable("\n".join(lines))


def _validation(run: Run) -> Iterator[str]:
    if run.eval_loss is None:
        return
    if run.initial_eval_loss is None:
        yield f"Validation loss: {run.eval_loss:.4f}."
        return
    yield f"Validation loss: {run.initial_eval_loss:.4f} before, {run.eval_loss:.4f} after."
    before, after = run.initial_eval_exact_match, run.eval_exact_match
    if before or after:  # Free text hardly ever matches, and then this is noise.
        yield f"Exact match: {before:.1%} before, {after:.1%} after."


def _generate_command() -> List[str]:
    """How to start `generate` in the way that this process was started."""

    def shortest(program: str) -> str:
        name = os.path.basename(program)
        return name if shutil.which(name) == program else program

    script = Path(sys.argv[0])
    if script.name == "podtune":
        return [shortest(sys.argv[0]), "generate"]
    if script.name == "run_finetune.py":
        return [shortest(sys.executable), str(script.with_name("run_inference.py"))]
    return [shortest(sys.executable), "-m", "podtune", "generate"]
