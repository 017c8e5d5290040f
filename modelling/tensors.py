"""A model's tensors as files store them: unsplit, under Transformers' and PEFT's names."""

import functools
import zlib
from dataclasses import replace
from typing import Callable, Dict, Iterator, Mapping, Optional, Tuple

import numpy as np
import torch

from .config import ModelConfig
from .families.family import HEAD
from .layers.quantized import QuantizedPart, Scheme
from .lora import is_adapter
from .model import GPTJLMHeadModelTP
from .parallel.parameter import Parameter
from .quantization import LinearScheme, Parts

Shapes = Dict[str, Tuple[int, ...]]
Reader = Callable[[str], torch.Tensor]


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
    config: ModelConfig, parameters: Mapping[str, Parameter], read: Reader
) -> Iterator[Tuple[str, torch.Tensor]]:
    """Yield each parameter, unsplit, from a file's tensors, quantising it if the config says so."""
    parts: Parts = {}
    for name, parameter in parameters.items():
        if not isinstance(parameter, QuantizedPart):
            yield name, _whole(config, name, read)
        elif config.reads_codes:
            yield name, read(name)
        else:
            if name not in parts:
                parts.update(round_module(config, name.rpartition(".")[0], parameter.scheme, read))
            yield name, parts.pop(name)


def round_module(
    config: ModelConfig,
    module: str,
    scheme: Scheme,
    read: Reader,
    moments: Optional[torch.Tensor] = None,
) -> Parts:
    """Return the quantised tensors of a linear or of the head, by their names in the model."""
    weight = _whole(config, f"{module}.weight", read)
    try:
        if isinstance(scheme, LinearScheme):
            parts = scheme.round(weight.T, moments)
        else:
            parts = scheme.round(weight)
    except ValueError as error:
        raise FloatingPointError(f"{module} cannot be quantised: {error}.") from None
    return {f"{module}.{name}": part for name, part in parts.items()}


def quantized_parts(config: ModelConfig) -> Dict[str, QuantizedPart]:
    parameters = GPTJLMHeadModelTP(config).parameters()
    return {name: each for name, each in parameters.items() if isinstance(each, QuantizedPart)}


def schemes_of(config: ModelConfig) -> Dict[str, Scheme]:
    """Return the scheme of each quantised module, by its path."""
    return {name.rpartition(".")[0]: part.scheme for name, part in quantized_parts(config).items()}


def rounded_tensors(config: ModelConfig) -> Dict[str, str]:
    """Map each of a checkpoint's tensors that quantising replaces to its module.

    A tied head replaces none, since the embedding stays.
    """
    weights = {f"{module}.weight": module for module in schemes_of(config)}
    if config.tied_head:
        weights.pop(HEAD, None)
    return {name: weights[weight] for weight in weights for name in config.stored(weight).names}


def restoring(config: ModelConfig, read: Reader) -> Reader:
    """Return a reader that gives each of a checkpoint's tensors the values of its codes, if any."""
    modules, schemes, every = rounded_tensors(config), schemes_of(config), quantized_parts(config)

    @functools.lru_cache(maxsize=1)  # A fused parameter's tensors are asked for in a row.
    def restore(module: str) -> Dict[str, torch.Tensor]:
        own = {name: part for name, part in every.items() if name.rpartition(".")[0] == module}
        parts = {name[len(module) + 1 :]: t for name, t in read_parameters(config, own, read)}
        weight, is_linear = (
            schemes[module].restore(parts),
            isinstance(schemes[module], LinearScheme),
        )
        return config.stored(f"{module}.weight").take_apart(weight.T if is_linear else weight)

    return lambda name: restore(modules[name])[name] if name in modules else read(name)


def _whole(config: ModelConfig, name: str, read: Reader) -> torch.Tensor:
    """A tied head that a program holds separately is read from the embedding table."""
    stored = config.stored(config.tables[HEAD] if name == HEAD else name)
    return stored.assemble([read(piece) for piece in stored.names])


def _unquantized_parameters(config: ModelConfig) -> Dict[str, Parameter]:
    return GPTJLMHeadModelTP(replace(config, weight_bits=0)).parameters()


def _shapes(config: ModelConfig, is_wanted: Callable[[str], bool]) -> Shapes:
    shapes: Shapes = {}
    for name, parameter in _unquantized_parameters(config).items():
        if is_wanted(name):
            shapes.update(config.stored(name).shapes(parameter.shape))
    return shapes
