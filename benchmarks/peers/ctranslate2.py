"""CTranslate2, on a model from its own converter."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, List

from ..harness import Contender
from ..models import made_once

if TYPE_CHECKING:
    from ..decoding import Request


def prepare(request: "Request", scratch: Path, mkl: bool = False) -> Contender:
    """By itself it uses MKL only on Intel's processors, though it may be faster on others too."""

    def convert(path: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        stored = "int8_float32" if request.precision == "int8" else request.precision
        TransformersConverter(request.model).convert(str(path), quantization=stored)

    folder = made_once(scratch, f"{request.model}-{request.precision}.ct2", convert)
    return partial(_decoder, request, folder, mkl)


def _decoder(request: "Request", folder: str, mkl: bool) -> Callable[[], List[int]]:
    if mkl:
        os.environ["CT2_USE_MKL"] = "1"
    os.environ.setdefault("CT2_USE_EXPERIMENTAL_PACKED_GEMM", "1")
    # It imports these for its converters if it can, and they would count as its memory.
    for module in ("torch", "transformers"):
        sys.modules.setdefault(module, None)
    import ctranslate2

    is_mixed = request.precision == "int8" and request.device == "cuda"
    generator = ctranslate2.Generator(
        folder,
        request.device,
        compute_type="int8_float16" if is_mixed else request.precision,
        intra_threads=request.threads,
    )

    def generate() -> List[int]:
        (result,) = generator.generate_batch(
            [request.prompt_tokens],
            min_length=request.new_tokens,
            max_length=request.new_tokens,
            include_prompt_in_result=False,  # This also makes it read the prompt in one pass.
        )
        return result.sequences_ids[0]

    return generate
