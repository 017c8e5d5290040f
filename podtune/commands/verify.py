"""`podtune verify`: compare a model, as split, with Transformers."""

import json
from typing import Any, Dict

from podtune.console import printable
from podtune.errors import RunError
from podtune.settings import VerifySettings


def run(settings: VerifySettings) -> Dict[str, Any]:
    """Return the report as JSON and as text, and a sentence on the first mismatch, if any."""
    # Late, so that a launcher can show the report without importing Transformers.
    from podtune.job import Job
    from podtune.verification.comparison import compare
    from podtune.verification.sample import draw_sample

    # Offloading a whole model for one step is too slow and large to do unasked.
    job = Job.open(settings).offloaded("none" if settings.offload == "auto" else settings.offload)
    sample = job.cluster.on_all(
        lambda: draw_sample(job.source, job.config, settings.sequence_length, settings.seed)
    )
    report = compare(job, sample)
    return {"json": report.as_json(), "text": report.as_text(), "mismatch": report.mismatch()}


def show(result: Dict[str, Any], settings: VerifySettings) -> None:
    print(json.dumps(result["json"]) if settings.json else printable(result["text"]), flush=True)
    if result["mismatch"]:
        raise RunError(result["mismatch"])
