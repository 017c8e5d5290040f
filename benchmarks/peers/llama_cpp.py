"""llama.cpp, on a model written as GGUF and rounded by its own quantiser."""

import ctypes
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, List, Tuple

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
    write = partial(_convert, request.model, floats)
    path = made_once(scratch, f"{request.model}-{floats}.gguf", write)
    if kind:
        path = made_once(scratch, f"{request.model}-{kind}.gguf", partial(_quantise, path, kind))
    return partial(_decoder, request, path)


def _convert(model: str, precision: str, path: Path) -> None:
    import podtune

    podtune.convert(model=model, output=path, save_precision=precision)


def _quantise(source: str, kind: str, path: Path) -> None:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}.")


def _open(request: "Request", path: str) -> Tuple[Any, int]:
    """Return a context with llama.cpp's defaults, and the size of the vocabulary."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    placing = llama_cpp.llama_model_default_params()
    placing.n_gpu_layers = 999 if request.device == "cuda" else 0
    model = llama_cpp.llama_model_load_from_file(path.encode(), placing)
    options = llama_cpp.llama_context_default_params()
    options.n_seq_max = request.sequences
    options.n_ctx = request.sequences * (len(request.prompt_ids) + request.new_tokens)
    options.n_threads = options.n_threads_batch = request.threads
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return llama_cpp.llama_init_from_model(model, options), vocabulary


def _decoder(request: "Request", path: str) -> Callable[[], List[int]]:
    """Through its C interface, so that the Python wrapper's sampler costs it nothing."""
    import llama_cpp

    (context, vocabulary), calls, kept = _open(request, path), request.calls(), 0
    batch = llama_cpp.llama_batch_init(request.sequences * len(request.prompt_ids), 0, 1)

    def choose(row: int) -> int:
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, row), (vocabulary,))
        logits[request.eos] = -np.inf
        return int(logits.argmax())

    def extend(texts: List[List[int]], start: int) -> None:
        """Read each text from `start` on, and append its next token."""
        count = len(texts[0]) - start
        batch.n_tokens = len(texts) * count
        for row in range(batch.n_tokens):
            sequence, place = divmod(row, count)
            batch.token[row], batch.pos[row] = texts[sequence][start + place], start + place
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = place == count - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode.")
        for number, text in enumerate(texts, 1):
            text.append(choose(number * count - 1))

    def generate() -> List[int]:
        nonlocal kept
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), -1, kept, -1)
        texts = next(calls)
        extend(texts, kept)
        for _ in range(request.new_tokens - 1):
            extend(texts, len(texts[0]) - 1)
        kept = len(request.prompt_ids) - 1 if request.keeps_prompt else 0
        return texts[0][-request.new_tokens :]

    return generate
