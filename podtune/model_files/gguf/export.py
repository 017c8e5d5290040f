"""Write a GGUF file: its keys, then one tensor at a time."""

import itertools
import math
from contextlib import closing
from pathlib import Path
from typing import Callable, Dict, Optional, Tuple

import gguf
import numpy as np

from modelling import ModelConfig
from podtune.console import warn
from podtune.errors import InputError
from podtune.model_files.gguf.architectures import architecture_of
from podtune.model_files.gguf.layout import EMBEDDINGS, HEAD, POSITIONS, Layout
from podtune.model_files.gguf.metadata import add_rotation, add_sizes
from podtune.model_files.gguf.rounding import BLOCK, TYPES, to_bytes
from podtune.model_files.gguf.vocabulary import add_tokenizer
from podtune.model_files.source import ModelSource
from podtune.model_files.weights import Weights, list_some


def prepare_gguf(
    source: ModelSource, config: ModelConfig, precision: Optional[str], quantize: str
) -> Callable[[Path], None]:
    """Return a function that writes the file, or raise if llama.cpp would get the model wrong.

    `precision` is that of the matrices that are not quantised, and by default the source's.
    """
    architecture = architecture_of(config)
    writer = gguf.GGUFWriter(None, architecture.name)
    add_sizes(writer, config)
    divisors = add_rotation(writer, config, architecture, source.hf_config)
    add_tokenizer(writer, source, config)

    weights, layout = source.weights(config), Layout(config, architecture)
    shapes = {**{name: tuple(each.shape) for name, each in divisors.items()}, **layout.shapes()}
    precision = precision or _stored_precision(weights, config)
    precisions = _choose_precisions(shapes, config, precision, quantize)
    main_type = TYPES[precision if quantize == "none" else quantize].name
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, shape in shapes.items():
        kind = TYPES[precisions[name]]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)

    def write(path: Path) -> None:
        with closing(writer), weights.reading("Writing the model") as read:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in itertools.chain(divisors.items(), layout.tensors(read)):
                is_by_head = "attn_output" in name and config.head_size % BLOCK == 0
                unit = config.head_size if is_by_head else tensor.shape[-1]
                writer.write_tensor_data(to_bytes(name, tensor, precisions[name], unit))

    return write


def _stored_precision(weights: Weights, config: ModelConfig) -> str:
    with weights.reading("Sampling weights") as read:
        dtype = read(config.stored("blocks.0.attention.output.weight").names[0]).dtype
    name = str(dtype).rpartition(".")[2]
    return name if name in TYPES else "float32"


def _choose_precisions(
    shapes: Dict[str, Tuple[int, ...]], config: ModelConfig, precision: str, quantize: str
) -> Dict[str, str]:
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and name != POSITIONS]
    chosen = {name: precision if name in matrices else "float32" for name in shapes}
    if quantize == "none":
        return chosen
    if config.hidden_size % BLOCK:
        raise InputError(
            f"--quantize needs a hidden size that is a multiple of {BLOCK} for GGUF, not "
            f"{config.hidden_size}. Leave it out."
        )
    ragged = [name for name in matrices if shapes[name][1] % BLOCK]
    if ragged:
        warn(f"These stay in {precision}, as {BLOCK} does not divide a row: {list_some(ragged)}.")
    chosen.update({name: quantize for name in matrices if name not in ragged})
    chosen.update({name: "int8" for name in (EMBEDDINGS, HEAD) if name in shapes})
    if config.offset_logits:  # Rounding the head's input would lose the logits' differences.
        chosen[HEAD if HEAD in shapes else EMBEDDINGS] = precision
    return chosen
