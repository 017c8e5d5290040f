"""A model's tensors as its files hold them: whole, and under Transformers' and PEFT's names."""

import functools
import zlib
from typing import Callable, Dict, Tuple

import numpy as np
import torch

from .config import ModelConfig
from .lora import is_adapter
from .model import GPTJLMHeadModelTP

Shapes = Dict[str, Tuple[int, ...]]


def checkpoint_shapes(config: ModelConfig) -> Shapes:
    """Every tensor that a checkpoint of this model must hold. An adapter is no part of it."""
    return _shapes(config, lambda name: not is_adapter(name))


def adapter_shapes(config: ModelConfig) -> Shapes:
    """LoRA's tensors. In a file of PEFT's, each name follows `base_model.model.`."""
    return _shapes(config, is_adapter)


def trained_shapes(config: ModelConfig) -> Shapes:
    """The tensors that have gradients and moments."""
    return _shapes(config, config.trains)


def initial_tensors(config: ModelConfig, seed: int) -> Callable[[str], torch.Tensor]:
    """Draws any of those tensors afresh. Each depends only on its name and the seed, not on tp."""
    parameters = GPTJLMHeadModelTP(config).parameters()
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


def _shapes(config: ModelConfig, is_wanted: Callable[[str], bool]) -> Shapes:
    shapes: Shapes = {}
    for name, parameter in GPTJLMHeadModelTP(config).parameters().items():
        if is_wanted(name):
            shapes.update(config.stored(name).shapes(parameter.shape))
    return shapes
