"""llama.cpp, on a model written as GGUF and rounded by its own quantiser."""

import ctypes
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, List

import numpy as np

import podtune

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
    write = partial(_convert, request.model, floats)
    path = made_once(scratch, f"{request.model}-{floats}.gguf", write)
    if kind:
        path = made_once(scratch, f"{request.model}-{kind}.gguf", partial(_quantise, path, kind))
    return partial(_decoder, request, path)


def _convert(model: str, precision: str, path: Path) -> None:
    podtune.convert(model=model, output=path, save_precision=precision)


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
