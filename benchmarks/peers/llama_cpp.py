"""llama.cpp, on a GPT-NeoX written as GGUF and rounded by its own quantiser."""

import ctypes
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, List

import numpy as np

from ..harness import Contender
from ..models import made_once

if TYPE_CHECKING:
    from ..decoding import Request

#: For a weight of the blocks and one of the head. Q4_0 files keep their head in Q6_K.
BITS = {"bfloat16": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 6.5625)}
_QUANTISED = {"int8": "Q8_0", "int4": "Q4_0"}


def prepare(request: "Request", scratch: Path) -> Contender:
    kind = _QUANTISED.get(request.precision)
    floats = "bfloat16" if kind else request.precision
    write = partial(write_gguf, Path(request.model), floats)
    path = made_once(scratch, f"{request.model}-{floats}.gguf", write)
    if kind:
        path = made_once(scratch, f"{request.model}-{kind}.gguf", partial(_quantise, path, kind))
    return partial(_decoder, request, path)


def write_gguf(model: Path, precision: str, path: Path) -> None:
    """Without a tokenizer: llama.cpp is given token ids."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads((model / "config.json").read_text())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "gptneox")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_rope_dimension_count(int(width // heads * config["rotary_pct"]))
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_parallel_residual(True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPTNEOX, config["num_hidden_layers"])
    for file in sorted(model.glob("*.safetensors")):
        for stored, tensor in load_file(file).items():
            name = names.get_name(stored, try_suffixes=(".weight", ".bias"))
            if "query_key_value" in stored:  # From head by head to all queries, keys, values.
                tensor = tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)
            if tensor.dim() == 2 and precision == "bfloat16":
                raw = tensor.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantise(source: str, kind: str, path: Path) -> None:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}.")


def _decoder(request: "Request", path: str) -> Callable[[], List[int]]:
    import llama_cpp

    model = llama_cpp.Llama(
        path,
        n_ctx=len(request.prompt_ids) + request.new_tokens,
        n_threads=request.threads,
        n_threads_batch=request.threads,
        n_gpu_layers=-1 if request.device == "cuda" else 0,
        flash_attn=True,
        verbose=False,
    )

    def generate() -> List[int]:
        """Straight from the logits, so that the Python wrapper's sampler costs it nothing."""
        model.reset()
        new: List[int] = []
        for _ in range(request.new_tokens):
            model.eval(new[-1:] or request.prompt_ids)
            pointer = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            logits = np.ctypeslib.as_array(pointer, (model.n_vocab(),))
            logits[request.eos] = -np.inf
            new.append(int(logits.argmax()))
        return new

    return generate
