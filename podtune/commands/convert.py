"""`podtune convert`: any readable model in, a Hugging Face folder or a GGUF file out."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Callable, Dict

from safetensors import SafetensorError

from podtune.atomic import DurableFolder
from podtune.console import printable, warn
from podtune.device import QUANTIZED_BITS, Device
from podtune.errors import InputError, RunError, missing_extra
from podtune.model_files.export import export_weights
from podtune.model_files.source import open_model
from podtune.place import is_first_process
from podtune.settings import ConvertSettings


def run(settings: ConvertSettings) -> Dict[str, str]:
    return {"output": settings.output, "summary": _convert(settings) if is_first_process() else ""}


def show(result: Dict[str, str], settings: ConvertSettings) -> None:
    print(printable(result["summary"]))


def _convert(settings: ConvertSettings) -> str:
    """Write the model, and return a sentence on what was saved."""
    output = Path(settings.output)
    is_gguf = output.suffix.lower() == ".gguf"
    _require_vacant(output, is_gguf)
    if is_gguf and not find_spec("gguf"):
        raise missing_extra("Writing GGUF", "gguf")
    if settings.quantize != "none" and not is_gguf:
        raise InputError(
            "convert quantises only GGUF files. Give an --output that ends in .gguf, or leave "
            "--quantize out and give it when you run the model."
        )
    if settings.precision != "auto" and settings.save_precision is None:
        warn(
            f"--precision does not change what convert writes. To store the weights in "
            f"{settings.precision}, give --save_precision {settings.precision}."
        )
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    source.take_chat_template(settings.chat_template)
    # Nothing is computed, and this device exists with the SDK and without it.
    config = Device("ipu_model", "float32").model_config(source.hf_config, 1)
    precision, target = settings.save_precision, output.resolve()
    write: Callable[[Path], None]
    if is_gguf:
        from podtune.model_files.gguf.export import prepare_gguf

        source.warn_of_rounding(QUANTIZED_BITS[settings.quantize])
        write = prepare_gguf(source, config, precision, settings.quantize)
    else:
        weights = source.weights(config)
        write = partial(
            export_weights, source=source, config=config, weights=weights, precision=precision
        )
    # The parent is the user's, and other conversions may be writing there too.
    parent = DurableFolder(target.parent, hidden=f".{target.name}.partial")
    parent.recover()
    try:
        with parent.building(target.name, overwrite=False) as path:
            write(path)
            if is_gguf:  # The rename would replace a file that was made meanwhile.
                _require_vacant(output, is_gguf)
    except (OSError, SafetensorError) as error:
        raise RunError(f"The model could not be written to {output}: {error}") from error
    base, _, adapter = source.location
    merged = f", merged into {base}," if adapter else ""
    return f"Saved {settings.model}{merged} as {config.family.name} in {output}."


def _require_vacant(output: Path, is_file: bool) -> None:
    if os.path.lexists(output) and (is_file or not output.is_dir() or any(output.iterdir())):
        raise InputError(
            f"--output {output} already exists, and convert overwrites nothing. "
            f"Give a new {'name' if is_file else 'or empty folder'}."
        )
    if output.is_dir() and (os.path.ismount(output) or output.samefile(".")):
        raise InputError(
            f"--output {output} is a mount point or the current folder, so the finished model "
            f"cannot be renamed to it. Give a new folder inside, such as {output / 'model'}."
        )
    parent = next(folder for folder in output.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"--output {output} cannot be made: {parent} is not a writable folder.")
