"""`--model tiny`: an untrained GPT-J that is built in code, so it needs no network."""

import zlib
from typing import TYPE_CHECKING, Dict

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from podtune.files.formats import Shape, TensorFile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAME = "tiny"
_END_OF_TEXT = "<|endoftext|>"
_END_OF_TEXT_ID = 256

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


def byte_tokenizer() -> "PreTrainedTokenizerBase":
    """A tokenizer whose ids are the bytes of UTF-8, followed by the end-of-text token."""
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
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_END_OF_TEXT,
        eos_token=_END_OF_TEXT,
        model_input_names=["input_ids", "attention_mask"],
    )


class InitialTensors(TensorFile):
    """The weights of a model before training. Each depends on its name and shape alone."""

    def __init__(self, shapes: Dict[str, Shape]) -> None:
        self.shapes = shapes

    def read(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return 0.02 * torch.randn(shape, generator=generator)
