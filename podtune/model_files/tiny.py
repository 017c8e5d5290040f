"""`--model tiny` and `tiny-seq2seq`: untrained models, built in code, that need no network."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from podtune.model_files.tensor_files import ComputedTensors, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_END_OF_TEXT, _END_OF_TEXT_ID = "<|endoftext|>", 256
_PADDING, _PADDING_ID = "<|padding|>", 257

HF_CONFIG = {
    "model_type": "gptj",
    "vocab_size": 257,
    "n_positions": 128,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_inner": None,
    "rotary_dim": 8,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "embd_pdrop": 0.0,
    "attn_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "tie_word_embeddings": False,
    "bos_token_id": _END_OF_TEXT_ID,
    "eos_token_id": _END_OF_TEXT_ID,
}
_ENCODER_DECODER = {
    "model_type": "bart",
    "is_encoder_decoder": True,
    "vocab_size": 258,
    "max_position_embeddings": 128,
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "activation_function": "gelu",
    "scale_embedding": False,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "bos_token_id": _END_OF_TEXT_ID,
    "eos_token_id": _END_OF_TEXT_ID,
    "decoder_start_token_id": _END_OF_TEXT_ID,
    "pad_token_id": _PADDING_ID,
    "forced_eos_token_id": None,
}
CONFIGS: Dict[str, Dict[str, Any]] = {"tiny": HF_CONFIG, "tiny-seq2seq": _ENCODER_DECODER}


def is_built_in(name: str) -> bool:
    return name in CONFIGS and not Path(name).is_dir()


def tokenizer(name: str) -> "PreTrainedTokenizerBase":
    return byte_tokenizer(for_encoder=CONFIGS[name] is _ENCODER_DECODER)


def byte_tokenizer(for_encoder: bool = False) -> "PreTrainedTokenizerBase":
    """Build a tokenizer whose ids are the bytes of UTF-8, followed by the end-of-text token.

    For an encoder it also has a padding token, and ends every text with end-of-text.
    """
    from transformers import PreTrainedTokenizerFast

    # Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
    vocabulary = {
        chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)
    }
    backend = Tokenizer(models.BPE({**vocabulary, _END_OF_TEXT: _END_OF_TEXT_ID}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT}
    if for_encoder:
        special["pad_token"] = _PADDING
        backend.post_processor = processors.TemplateProcessing(
            single=f"$A {_END_OF_TEXT}", special_tokens=[(_END_OF_TEXT, _END_OF_TEXT_ID)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special
    )


def initial_tensors(shapes: Dict[str, Shape]) -> ComputedTensors:
    """Return a built-in model's random weights. Each depends on its name and shape alone."""

    def draw(name: str) -> torch.Tensor:
        shape = shapes[name]
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return 0.02 * torch.randn(shape, generator=generator)

    return ComputedTensors(shapes, draw)
