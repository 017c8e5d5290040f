"""Reading prompts and decoding greedily, by a model that is already loaded."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Sequence

from . import limits
from .harness import Measurement
from .models import Shape
from .peers import ctranslate2, llama_cpp, transformers
from .rows import (
    COMPILED,
    EAGER,
    GPT2,
    OURS,
    OURS_SPLIT,
    SMOLLM2,
    SMOLLM2_360M,
    SPLIT_TARGET,
    Agreement,
    Entry,
    Row,
    Setup,
    Target,
    ready,
)

_CTRANSLATE2, _WITH_MKL, _LLAMA_CPP = "CTranslate2", "CTranslate2, MKL", "llama.cpp"
_WIDE_TARGETS = {
    "bfloat16": [Target(EAGER, 2), Target(COMPILED, 2), Target(_LLAMA_CPP, 1), SPLIT_TARGET],
    "int8": [Target(_CTRANSLATE2, 2), Target(_WITH_MKL, 2), Target(_LLAMA_CPP, 1)],
    "int4": [Target(_LLAMA_CPP, 1)],
}
#: For a weight of the blocks and one of the head, with their scales.
_OUR_BITS = {"float32": (32, 32), "bfloat16": (16, 16), "int8": (8.5, 8.5), "int4": (4.8, 8.5)}
#: Rounding changes close calls, but a wrong model picks from all over the vocabulary.
_WORST_RANKS = {"float32": 1, "bfloat16": 5, "int8": 25, "int4": 250}


class Work(NamedTuple):
    """What one call does."""

    words: str
    length: int = 0  # The prompt is repeated to so many tokens, if any.
    sequences: int = 1
    decodes: bool = True


#: After a long prompt only decoding is timed: all keep the prompt in their caches. It ends one
#: token after a page of podtune's, since that token is read again.
WORKS = {
    "decode": Work("batch 1"),
    "prompt": Work("a prompt of 512 tokens", 512, decodes=False),
    "after": Work("after 513 tokens", 513),
    "long": Work("after 2,001 tokens", 2001),
    "batch": Work("batch 8", sequences=8),
}


class Request(NamedTuple):
    model: str
    device: str
    threads: int
    precision: str  # A type of float, int8 or int4.
    prompt_ids: List[int]
    prompt_tokens: List[str]
    eos: int  # It is forbidden, so that all do the same work.
    new_tokens: int
    sequences: int
    keeps_prompt: bool

    def calls(self) -> Iterator[List[List[int]]]:
        """Yield each call's prompts. Another first token stops a cache from serving them."""
        first, *rest = self.prompt_ids
        for start in itertools.count(first, 0 if self.keeps_prompt else self.sequences):
            yield [[start + number, *rest] for number in range(self.sequences)]


def request_for(model: str, prompt: str, work: Work = WORKS["decode"], **rest: Any) -> Request:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.encode(prompt)
    ids = list(itertools.islice(itertools.cycle(ids), work.length or len(ids)))
    return Request(
        model,
        prompt_ids=ids,
        prompt_tokens=tokenizer.convert_ids_to_tokens(ids),
        eos=tokenizer.eos_token_id,
        sequences=work.sequences,
        keeps_prompt=work.decodes and work.length > 0,
        **rest,
    )


def ours(request: Request, tp: int) -> Callable[[], List[int]]:
    import podtune

    weights = {"quantize" if "int" in request.precision else "precision": request.precision}
    room = {"batch_size": request.sequences, "offload": "none"}
    room["max_context"] = len(request.prompt_ids) + request.new_tokens
    loaded = podtune.load(request.model, device=request.device, tp=tp, **room, **weights)
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], request.new_tokens)
    calls = request.calls()
    if request.keeps_prompt:
        return lambda: through_engine(loaded, next(calls)[0], reuses_cache=True, **lengths)
    return lambda: loaded.generate(next(calls), **lengths)[0].token_ids


def through_engine(loaded: Any, prompt: Any, reuses_cache: bool, **options: Any) -> List[int]:
    """Continue one prompt, with the choice of reusing the cache that only the server has."""
    [request] = loaded._builder.build([prompt], replace(loaded._options, **options))
    outputs = loaded._engine.stream([request._replace(reuses_cache=reuses_cache)], 1)
    return [token.id for _, tokens in outputs for token in tokens]


def wide(setup: Setup, precision: str, work: str = "decode") -> Row:
    targets = _WIDE_TARGETS[precision] if work == "decode" else [Target(_LLAMA_CPP, 1.1, 1.35)]
    return _row(setup, "4 wide blocks", setup.wide(4), "Once", precision, targets, WORKS[work])


def gpt2(setup: Setup) -> Row:
    targets = [Target(_CTRANSLATE2, 1.5), Target(_WITH_MKL, 1.5), SPLIT_TARGET]
    return _row(setup, "GPT-2", setup.pretrained(GPT2), "Once upon a time", "int8", targets)


def llama(setup: Setup, precision: str) -> Row:
    model, prompt = setup.pretrained(SMOLLM2), "Once upon a time"
    return _row(setup, "SmolLM2-135M", model, prompt, precision, [Target(EAGER, 2)])


def larger_llama(setup: Setup, work: str) -> Row:
    model, prompt = setup.pretrained(SMOLLM2_360M), "Once upon a time"
    return _row(setup, "SmolLM2-360M", model, prompt, "int8", [Target(_LLAMA_CPP, 1)], WORKS[work])


def _row(
    setup: Setup,
    name: str,
    model: str,
    prompt: str,
    precision: str,
    targets: Sequence[Target],
    work: Work = WORKS["decode"],
) -> Row:
    """The contenders are those that the targets name."""
    shape, count = Shape.of(model), setup.new_tokens if work.decodes else 1
    machine = {"device": setup.device, "threads": setup.threads}
    request = request_for(model, prompt, work, precision=precision, new_tokens=count, **machine)

    def read(block_bits: float, head_bits: float) -> float:
        return count * (shape.block_weights * block_bits + shape.head_weights * head_bits) / 8

    own = read(*_OUR_BITS["bfloat16" if _stays_half(request) else precision])
    floats = read(*_OUR_BITS["float32" if precision == "float32" else "bfloat16"])
    converted = partial(ctranslate2.prepare, request, setup.scratch)
    entries = {
        EAGER: ready(partial(transformers.decoder, request, compiled=False), floats),
        COMPILED: ready(partial(transformers.decoder, request, compiled=True), floats),
        _CTRANSLATE2: Entry(converted, read(8, 8), ["ctranslate2"]),
        _WITH_MKL: Entry(partial(converted, mkl=True), read(8, 8), ["ctranslate2"]),
        _LLAMA_CPP: Entry(
            partial(llama_cpp.prepare, request, setup.scratch),
            read(*llama_cpp.BITS.get(precision, (0, 0))),
            ["llama_cpp", "gguf"],
        ),
        OURS: ready(partial(ours, request, 1), own),
        OURS_SPLIT: ready(partial(ours, request, 2), own),
    }
    named = {name for target in targets for name in (target.program, target.against)}
    what = f"Decode {count} tokens, {work.words}" if work.decodes else f"Read {work.words}"
    is_bound_by_weights = work == WORKS["decode"]
    return Row(
        f"{what}: {name}, {precision}",
        {name: entry for name, entry in entries.items() if name in named},
        targets,
        partial(_check, request),
        rounds=5,
        tokens=count * work.sequences if work.decodes else work.length,
        limit=partial(limits.memory, setup.device, setup.tiny) if is_bound_by_weights else None,
    )


def _stays_half(request: Request) -> bool:
    """Whether podtune computes in float32 from matrices that it keeps in half precision."""
    from podtune.job import is_stored_half
    from podtune.model_files.source import locate

    widens = (request.precision, request.device) == ("float32", "cpu")
    location = locate(request.model)
    return widens and is_stored_half(location.read_config(), location)


def _check(request: Request, found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
    """Texts part for good at the first close call, so float32 judges each token in its context."""
    ranks = transformers.ranks(request, [own.first_result for own in found.values()])
    return {
        name: Agreement(
            len(own) == request.new_tokens and max(own) <= _WORST_RANKS[request.precision],
            f"{own.count(1)} of {len(own)} tokens are float32's choice, worst rank {max(own)}",
        )
        for name, own in zip(found, ranks)
    }
