"""`podtune convert`: any readable model in, a folder or a GGUF file out."""

import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Callable, Dict, List

from safetensors import SafetensorError

from modelling import ModelConfig
from podtune.atomic import DurableFolder
from podtune.console import printable, warn
from podtune.data import report
from podtune.data.batches import Batch
from podtune.data.corpus import prepare
from podtune.data.records import DataOptions
from podtune.device import QUANTIZED_BITS, Device, has_sdk, scratch_root
from podtune.errors import InputError, RunError, missing_extra
from podtune.model_files.export import export_weights
from podtune.model_files.source import ModelSource, open_model
from podtune.place import is_first_process
from podtune.rounding import quantized_tensors, sample_rows
from podtune.settings import ConvertSettings


def run(settings: ConvertSettings) -> Dict[str, str]:
    return {"output": settings.output, "summary": _convert(settings) if is_first_process() else ""}


def show(result: Dict[str, str], settings: ConvertSettings) -> None:
    print(printable(result["summary"]))


def _convert(settings: ConvertSettings) -> str:
    """Write the model, and return a sentence on what was saved."""
    output = Path(settings.output)
    is_gguf = settings._is_gguf
    _require_vacant(output, is_gguf)
    if is_gguf and not find_spec("gguf"):
        raise missing_extra("Writing GGUF", "gguf")
    if settings.precision != "auto" and settings.save_precision is None:
        warn(
            f"--precision does not change what convert writes. To store the weights in "
            f"{settings.precision}, give --save_precision {settings.precision}."
        )
    # Not an error, since a --config may be shared with finetune.
    if settings.calibration_data is None and (unused := _given_reading_flags(settings)):
        warn(f"convert uses {unused} only to read --calibration_data, which was not given.")
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    source.take_chat_template(settings.chat_template)
    # Only its config is used, and this device exists with the SDK and without it.
    config = Device("ipu_model", "float32").model_config(source.hf_config, 1)
    precision, target = settings.save_precision, output.resolve()
    bits = QUANTIZED_BITS[settings.quantize]
    source.warn_of_rounding(bits)
    write: Callable[[Path], None]
    if is_gguf:
        from podtune.model_files.gguf.export import prepare_gguf

        write = prepare_gguf(source, config, precision, settings.quantize)
    else:
        batches = _calibration_batches(settings, source, config)
        weights, rounded = source.weights(config), replace(config, weight_bits=bits)
        codes = quantized_tensors(rounded, weights, batches) if bits else None
        write = partial(
            export_weights,
            source=source,
            config=rounded,
            weights=weights,
            precision=precision,
            codes=codes,
        )
    # The parent is the user's, and other conversions may be writing there too.
    parent = DurableFolder(target.parent, hidden=f".{target.name}.partial")
    parent.recover()
    try:
        with parent.building(target.name, overwrite=False) as path:
            write(path)
            if is_gguf:  # The rename would replace a file that was made meanwhile.
                _require_vacant(output, is_gguf)
    except FloatingPointError as error:
        raise InputError(f"{error} Convert it without quantising.") from None
    except (OSError, SafetensorError) as error:
        raise RunError(f"The model could not be written to {output}: {error}") from error
    base, _, adapter = source.location
    merged = f", merged into {base}," if adapter else ""
    rounding = f" with int{bits} weights" if bits and not is_gguf else ""
    return f"Saved {settings.model}{merged} as {config.family.name}{rounding} in {output}."


def _given_reading_flags(settings: ConvertSettings) -> str:
    names = ("prompt_format", "completion_format", "skip_rows", "calibration_tokens")
    given = (name for name in names if getattr(settings, name) != getattr(ConvertSettings, name))
    return " and ".join(f"--{name}" for name in given)


def _calibration_batches(
    settings: ConvertSettings, source: ModelSource, config: ModelConfig
) -> List[Batch]:
    if settings.calibration_data is None:
        return []
    if has_sdk():
        raise InputError(
            "--calibration_data runs the model on the CPU, which the Poplar SDK hides. "
            "Start with `python -m popxl_torch -m podtune`. The result also runs on IPUs."
        )
    options, length = (
        DataOptions.from_flags(vars(settings)),
        settings.row_length(config.max_positions),
    )
    spec, scratch = source.token_spec(config), scratch_root(settings.scratch_dir)
    corpus = prepare(settings.calibration_data, options, spec, length, scratch, source.formats)
    for concern in report.concerns(corpus, config.max_positions):
        warn(concern)
    return sample_rows(corpus, settings.calibration_tokens, settings.seed)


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
