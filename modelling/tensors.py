"""A model's tensors as files store them: unsplit, under Transformers' and PEFT's names."""

import functools
import zlib
from dataclasses import replace
from typing import Callable, Dict, Iterator, Mapping, Tuple

import numpy as np
import torch

from .config import ModelConfig
from .layers.projection import QuantizedPart
from .lora import is_adapter
from .model import GPTJLMHeadModelTP
from .parallel.parameter import Parameter
from .quantization import rounded
from .stages import stages_of

Shapes = Dict[str, Tuple[int, ...]]


def checkpoint_shapes(config: ModelConfig) -> Shapes:
    """Return the shape of every tensor that a checkpoint must hold, not counting LoRA's."""
    return _shapes(config, lambda name: not is_adapter(name))


def adapter_shapes(config: ModelConfig) -> Shapes:
    """Return the shapes of LoRA's tensors. PEFT's files prefix the names `base_model.model.`."""
    return _shapes(config, is_adapter)


def trained_shapes(config: ModelConfig) -> Shapes:
    """Return the shapes of the tensors that are trained."""
    return _shapes(config, config.trains)


def initial_tensors(config: ModelConfig, seed: int) -> Callable[[str], torch.Tensor]:
    """Return a function that draws a tensor's initial value from its name and the seed alone."""
    parameters = _unquantized_parameters(config)
    owners = {stored: name for name in parameters for stored in config.stored(name).names}

    @functools.lru_cache(maxsize=1)  # A fused parameter's tensors are asked for in a row.
    def draw(name: str) -> Dict[str, torch.Tensor]:
        parameter, state = parameters[name], np.random.get_state()
        np.random.seed([seed, zlib.crc32(name.encode())])
        try:
            whole = parameter.init(parameter.shape)
        finally:
            np.random.set_state(state)
        return config.stored(name).take_apart(torch.tensor(whole, dtype=torch.float32))

    return lambda stored: draw(owners[stored])[stored].contiguous()


def read_parameters(
    config: ModelConfig, parameters: Mapping[str, Parameter], read: Callable[[str], torch.Tensor]
) -> Iterator[Tuple[str, torch.Tensor]]:
    """Yield each parameter, unsplit, from a file's tensors, quantising it if the config says so.

    A tied head that the program holds separately is read from the embedding table.
    """
    owner = stages_of(replace(config, weight_bits=0))[-1].tied.get("weight", "head.weight")

    def whole(name: str) -> torch.Tensor:
        stored = config.stored(owner if name == "head.weight" else name)
        return stored.assemble([read(piece) for piece in stored.names])

    parts: Dict[str, torch.Tensor] = {}
    for name, parameter in parameters.items():
        if not (isinstance(parameter, QuantizedPart) and parameter.quantizer):
            yield name, whole(name)
            continue
        if name not in parts:
            module = name.rpartition(".")[0]
            weight = whole(f"{module}.weight")
            try:
                parts.update({f"{module}.{k}": v for k, v in parameter.quantizer(weight).items()})
            except ValueError as error:
                raise FloatingPointError(f"{module} cannot be quantised: {error}.") from None
            del weight
        yield name, parts.pop(name)


def block_rounding(config: ModelConfig, bits: int) -> Callable[[str, torch.Tensor], torch.Tensor]:
    """Return a function that gives a checkpoint's tensor the values that it has when quantised.

    It changes only the linears of the blocks.
    """
    linears = {}
    for name, parameter in (
        GPTJLMHeadModelTP(replace(config, weight_bits=bits)).parameters().items()
    ):
        if isinstance(parameter, QuantizedPart) and parameter.unit:
            stored = config.stored(f"{name.rpartition('.')[0]}.weight")
            linears.update(dict.fromkeys(stored.names, (stored.transposed, parameter.unit)))

    def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in linears:
            return tensor
        has_outputs_first, unit = linears[name]
        return rounded(tensor, bits, unit) if has_outputs_first else rounded(tensor.T, bits, unit).T

    return change


def _unquantized_parameters(config: ModelConfig) -> Dict[str, Parameter]:
    return GPTJLMHeadModelTP(replace(config, weight_bits=0)).parameters()


def _shapes(config: ModelConfig, is_wanted: Callable[[str], bool]) -> Shapes:
    shapes: Shapes = {}
    for name, parameter in _unquantized_parameters(config).items():
        if is_wanted(name):
            shapes.update(config.stored(name).shapes(parameter.shape))
    return shapes
