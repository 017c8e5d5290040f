"""Write a model's sizes, windows and rotation under GGUF's keys."""

import math
from typing import Any, Dict, Mapping, Optional

import gguf
import numpy as np
import torch

from modelling import ModelConfig
from modelling.families.options import FULL
from modelling.families.rotation import BASE, ORIGINAL, read_rope, rotation_fields
from podtune.model_files.gguf.architectures import Architecture, unexportable, window_period


def add_sizes(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_positions)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.ff_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.attention_heads.key_value)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_parallel_residual(config.parallel_block)
    add_epsilon = writer.add_layer_norm_rms_eps if config.rms_norm else writer.add_layer_norm_eps
    add_epsilon(config.norm_eps)
    if config.local_blocks:
        writer.add_sliding_window(config.window(config.local_blocks[0]))
        writer.add_sliding_window_pattern(window_period(config))
        writer.add_rope_freq_base_swa(config.local_rotary_base)


def add_rotation(
    writer: gguf.GGUFWriter,
    config: ModelConfig,
    architecture: Architecture,
    hf_config: Mapping[str, Any],
) -> Dict[str, torch.Tensor]:
    """Return the tensors that hold whatever the keys cannot express."""
    if not config.rotary_dim:
        return {}
    writer.add_rope_dimension_count(config.rotary_dim)
    writer.add_rope_freq_base(config.rotary_base)
    divisors, magnitude, tensors = config.rotary_divisors, config.rotary_magnitude, {}
    if not divisors:
        return {}
    rope = read_rope(hf_config, FULL if architecture.has_windows else "")
    if len(set(divisors)) == 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(divisors[0])
    elif yarn := _plain_yarn(config, rope, hf_config):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn[ORIGINAL])
        magnitude /= yarn["rotary_magnitude"]  # llama.cpp applies that much by itself.
    elif architecture.divisor_tensors:
        tensors = {f"{n}.weight": torch.tensor(divisors) for n in architecture.divisor_tensors}
    else:
        raise unexportable(
            f"llama.cpp's {architecture.name} cannot follow its rope_scaling of type "
            f"{rope['rope_type']}, only linear, and yarn with the default betas and truncation"
        )
    if not math.isclose(magnitude, 1):
        if config.local_blocks:
            raise unexportable("llama.cpp would apply its attention_factor to local layers too")
        writer.add_rope_scaling_attn_factors(magnitude)
    return tensors


def _plain_yarn(
    config: ModelConfig, rope: Mapping[str, Any], hf_config: Mapping[str, Any]
) -> Optional[Dict[str, Any]]:
    """Return YaRN's options and fields, if its factor and length alone give these divisors."""
    if rope["rope_type"] != "yarn":
        return None
    positions = hf_config.get("max_position_embeddings", config.max_positions)
    original = rope.get(ORIGINAL, positions)
    plain = {"factor": rope.get("factor", positions / original), ORIGINAL: original}
    options = {**plain, "rope_type": "yarn", BASE: config.rotary_base}
    fields = rotation_fields(options, config.rotary_dim, positions)
    is_same = np.allclose(fields["rotary_divisors"], config.rotary_divisors)
    return {**plain, **fields} if is_same else None
