"""Read the folders of `convert --quantize`. docs/models.md describes the format."""

from dataclasses import replace
from functools import partial

import torch

from modelling import ModelConfig, checkpoint_shapes
from modelling.quantization import Rounding
from modelling.tensors import quantized_parts, restoring, rounded_tensors
from podtune.errors import InputError
from podtune.model_files.repository import Repository
from podtune.model_files.tensor_files import ComputedTensors, open_rounded_files
from podtune.model_files.weights import Weights, list_some


def open_rounded(repository: Repository, config: ModelConfig, rounding: Rounding) -> Weights:
    """Return the weights that the codes stand for, with the codes themselves beside them."""
    rounded = replace(config, lora=None).rounded(rounding)
    files = {name: file for file in open_rounded_files(repository) for name in file.shapes}
    parts = quantized_parts(rounded)
    faulty = [n for n, p in parts.items() if n not in files or files[n].shapes[n] != p.shape]
    if faulty:
        raise InputError(
            f"The int{rounding.bits} weights of {repository.name} do not fit its config.json and "
            f"podtune.json: {list_some(faulty)} missing or misshapen. Convert the model again."
        )

    def read(name: str) -> torch.Tensor:
        tensor = files[name].read(name)
        if name in parts and tensor.dtype != parts[name].dtype:
            raise InputError(
                f"{repository.name} stores {name} as {tensor.dtype}, not {parts[name].dtype}. "
                "Convert the model again."
            )
        return tensor

    shapes = {name: file.shapes[name] for name, file in files.items() if name not in parts}
    replaced = rounded_tensors(rounded)
    shapes.update({n: shape for n, shape in checkpoint_shapes(config).items() if n in replaced})
    restored = ComputedTensors(shapes, restoring(replace(rounded, reads_codes=True), read))
    codes = {name: partial(read, name) for name in parts}
    return Weights(repository.name, [restored], config).with_codes(codes)
