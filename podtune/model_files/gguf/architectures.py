"""Pick the llama.cpp architecture that computes a model, or say why none does."""

from dataclasses import dataclass, replace
from typing import Optional, Tuple

from modelling import ModelConfig
from podtune.errors import InputError

# llama.cpp has only the tanh form of GELU, which is within 0.0005 of the exact one.
_GELU = ("gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh")
_SILU = ("silu", "swish")


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's code for an architecture assumes."""

    name: str
    activations: Tuple[str, ...] = _SILU
    #: It rotates channel i with i + rotary_dim / 2. We rotate neighbours.
    rotates_halves: bool = True
    fused_qkv: bool = False
    fused_gate: bool = False
    #: It fails to load without biases in attention.
    needs_biases: bool = False
    has_output_bias: bool = False
    #: Without a head, it uses the embedding table.
    ties_head: bool = True
    #: The heads need not add up to the hidden size.
    has_head_size: bool = False
    has_windows: bool = False
    #: The tensors from which it reads a divisor for each rotary frequency.
    divisor_tensors: Tuple[str, ...] = ()


_GPT2 = Architecture("gpt2", _GELU, fused_qkv=True, needs_biases=True, has_output_bias=True)
# GGUF has the name gptj, but llama.cpp has no code for it. Phi-2 is the same network, with biases.
_PHI2 = replace(_GPT2, name="phi2", ties_head=False)
_LLAMA = Architecture(
    "llama",
    rotates_halves=False,
    has_output_bias=True,
    has_head_size=True,
    divisor_tensors=("rope_freqs",),
)
_BY_FAMILY = {
    "GPT-J": _PHI2,
    "CodeGen": _PHI2,
    "GPT-2": _GPT2,
    "GPT-NeoX": replace(_GPT2, name="gptneox", ties_head=False),
    "Llama": _LLAMA,
    "Mistral": _LLAMA,
    "Qwen2": Architecture("qwen2"),
    "Qwen3": Architecture("qwen3", has_head_size=True),
    "Phi-3": Architecture(
        "phi3",
        fused_qkv=True,
        fused_gate=True,
        divisor_tensors=("rope_factors_long", "rope_factors_short"),
    ),
    "Gemma 3": Architecture("gemma3", _GELU, has_head_size=True, has_windows=True),
}


def unexportable(reason: str) -> InputError:
    return InputError(f"The model cannot be written as GGUF: {reason}.")


def architecture_of(config: ModelConfig) -> Architecture:
    family = config.family.name
    if family not in _BY_FAMILY:
        raise unexportable(f"it is a {family}, and only these can: {', '.join(_BY_FAMILY)}")
    architecture = _BY_FAMILY[family]
    if fault := _fault(config, architecture):
        raise unexportable(f"llama.cpp's {architecture.name} {fault}")
    return architecture


def window_period(config: ModelConfig) -> int:
    """Return n, for a model in which every nth block is global and the others are local."""
    return min(set(range(config.layers + 1)) - set(config.local_blocks)) + 1


def _fault(config: ModelConfig, architecture: Architecture) -> Optional[str]:
    window, period = min(map(config.window, range(config.layers))), window_period(config)
    if config.activation not in architecture.activations:
        return f"lacks the activation function {config.activation}"
    if not config.scaled_scores:
        return "ignores that scale_attn_weights is false"
    if config.scores_shrink_with_depth:
        return "ignores scale_attn_by_inverse_layer_idx"
    if config.attention_output_bias and not architecture.has_output_bias:
        return "has no place for attention_bias"
    if config.heads * config.head_size != config.hidden_size and not architecture.has_head_size:
        return f"cannot take a head_dim of {config.head_size}, only hidden_size over the heads"
    if window < config.max_positions and not architecture.has_windows:
        return (
            f"ignores sliding_window, so it would be wrong after {window:,} tokens. To export the "
            f"model for texts up to that length, set max_position_embeddings to {window} in its "
            "config.json"
        )
    regular = tuple(block for block in range(config.layers) if (block + 1) % period)
    if config.local_blocks != regular or period > config.layers:
        return "needs layer_types in which full attention comes at regular intervals"
    return None
