"""llama.cpp's own server, on a model that podtune has written as Q8_0."""

import subprocess
import sys
from pathlib import Path
from typing import List

from ..models import made_once

PROGRAM = "llama-server"
#: End-of-text is forbidden, so that all do the same work. One candidate spares it a sort.
FIELDS = {"ignore_eos": True, "top_k": 1}


def command(model: str, scratch: Path, slots: int, context: int, threads: int) -> List[str]:
    """Its defaults stay: continuous batching, the prompt cache, repacking and flash attention."""

    def convert(path: Path) -> None:
        flags = ["--model", model, "--output", str(path), "--quantize", "int8"]
        subprocess.run([sys.executable, "-m", "podtune", "convert", *flags], check=True, stdout=2)

    return [
        *(PROGRAM, "--model", made_once(scratch, f"{model}-Q8_0.gguf", convert), "--offline"),
        *("--parallel", str(slots), "--ctx-size", str(slots * context)),
        *("--threads", str(threads), "--threads-batch", str(threads)),
    ]
