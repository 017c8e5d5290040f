"""Rename and rearrange our parameters into llama.cpp's tensors."""

from typing import Dict, Iterator, Tuple

import torch

from modelling import GPTJLMHeadModelTP, ModelConfig
from modelling.families.rotation import by_halves, channels_by_halves
from modelling.tensors import read_parameters
from podtune.model_files.gguf.architectures import Architecture
from podtune.model_files.weights import Reader

EMBEDDINGS, POSITIONS, HEAD = "token_embd.weight", "position_embd.weight", "output.weight"

_OUTSIDE_BLOCKS = {
    "embeddings.word.weight": EMBEDDINGS,
    "embeddings.positions": POSITIONS,
    "norm.weight": "output_norm.weight",
    "norm.bias": "output_norm.bias",
    "head.weight": HEAD,
    "head.bias": "output.bias",
}
_IN_A_BLOCK = {
    "norm": "attn_norm",
    "second_norm": "ffn_norm",
    "output_norm": "post_attention_norm",
    "second_output_norm": "post_ffw_norm",
    "attention.qkv": "attn_qkv",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.output": "attn_output",
    "attention": "attn_output",  # An output's bias belongs to the layer around it.
    "feed_forward.intermediate": "ffn_up",
    "feed_forward.output": "ffn_down",
    "feed_forward": "ffn_down",
}
_GEMMA_27B_LAYERS = 62

Tensors = Dict[str, torch.Tensor]


class Layout:
    def __init__(self, config: ModelConfig, architecture: Architecture) -> None:
        self._config, self._architecture = config, architecture
        self._parameters = GPTJLMHeadModelTP(config).parameters()
        if config.tied_head and not architecture.ties_head:
            self._parameters["head.weight"] = self._parameters["embeddings.word.weight"]

    def shapes(self) -> Dict[str, Tuple[int, ...]]:
        """Return the shapes of `tensors`, in the same order, without reading any."""
        return {
            name: tuple(tensor.shape)
            for ours, parameter in self._parameters.items()
            for name, tensor in self._convert(ours, _placeholder(parameter.shape)).items()
        }

    def tensors(self, read: Reader) -> Iterator[Tuple[str, torch.Tensor]]:
        for ours, parameter in read_parameters(self._config, self._parameters, read):
            yield from self._convert(ours, parameter).items()

    def _convert(self, ours: str, parameter: torch.Tensor) -> Tensors:
        config = self._config
        if "norm" in ours and config.norm_offset:
            parameter = parameter.float() + config.norm_offset
        if ours in _OUTSIDE_BLOCKS:
            return {_OUTSIDE_BLOCKS[ours]: parameter}
        _, block, path = ours.split(".", 2)
        layer, _, kind = (f"{path}.weight" if path.endswith("_norm") else path).rpartition(".")
        name, rows = _IN_A_BLOCK[layer], parameter.t()
        parts = self._rearranged(name, rows)
        tensors = {f"blk.{block}.{part}.{kind}": tensor for part, tensor in parts.items()}
        biases = {"attn_qkv": config.qkv_bias, "attn_output": config.attention_output_bias}
        if self._architecture.needs_biases and not biases.get(name, True):
            tensors[f"blk.{block}.{name}.bias"] = torch.zeros(len(rows))
        return tensors

    def _rearranged(self, name: str, rows: torch.Tensor) -> Tensors:
        architecture, heads = self._architecture, self._config.attention_heads
        if name in ("attn_q_norm", "attn_k_norm"):
            factor = self._query_factor() if name == "attn_q_norm" else 1
            return {name: rows[channels_by_halves(heads).argsort()].float() * factor}
        if name == "attn_qkv" and architecture.rotates_halves and heads.rotary_dim:
            rows = rows[by_halves(heads, "qkv").argsort()]
        if name == "attn_qkv" and not architecture.fused_qkv:
            return dict(zip(("attn_q", "attn_k", "attn_v"), rows.split(heads.widths("qkv"))))
        if name == "ffn_up" and self._config.gated and not architecture.fused_gate:
            return dict(zip(("ffn_gate", "ffn_up"), rows.chunk(2)))
        return {name: rows}

    def _query_factor(self) -> float:
        """llama.cpp guesses Gemma's query_pre_attn_scalar, so the queries make up for any error."""
        config = self._config
        if config.score_divisor is None:
            return 1
        is_27b = config.layers == _GEMMA_27B_LAYERS
        guess = config.hidden_size // config.heads if is_27b else config.head_size
        return (guess / config.score_divisor) ** 0.5


def _placeholder(shape: Tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")
