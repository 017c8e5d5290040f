"""What a row of the table is made of."""

from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple

from .harness import Contender, Measurement
from .models import VOCABULARY, random_neox

OURS, OURS_SPLIT = "podtune", "podtune, tp 2"
EAGER, COMPILED = "Transformers", "Transformers, compiled"
GPT2, GPT_NEO = "openai-community/gpt2", "EleutherAI/gpt-neo-125m"
SMOLLM2, SMOLLM2_360M = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"


@dataclass(frozen=True)
class Setup:
    """The command line's options, with their defaults filled in."""

    device: str
    threads: int
    has_bfloat16: bool
    scratch: Path
    tiny: bool
    batch: Tuple[int, int]
    bfloat16_batch: Tuple[int, int]
    wide_batch: Tuple[int, int]
    new_tokens: int
    prompts: int
    slots: int
    data: Optional[str]
    fraction: float

    @property
    def fastest_precision(self) -> str:
        return "bfloat16" if self.has_bfloat16 else "float32"

    def pretrained(self, name: str) -> str:
        return self.wide(2) if self.tiny else name

    def wide(self, layers: int, vocabulary: int = VOCABULARY) -> str:
        return random_neox(self.scratch, layers, 128 if self.tiny else 4096, vocabulary)


class Entry(NamedTuple):
    #: Converts the model if it must, which a contender that is left out is spared.
    prepare: Callable[[], Contender]
    #: The operations or bytes that one call cannot do without.
    cost: float = 0.0
    #: Modules that may not be installed.
    needs: Sequence[str] = ()


def ready(contender: Contender, cost: float = 0.0, needs: Sequence[str] = ()) -> Entry:
    return Entry(lambda: contender, cost, needs)


class Target(NamedTuple):
    against: str
    speed: Optional[float]  # At least so many times its speed,
    memory: Optional[float] = None  # in at most this share of its memory.
    program: str = OURS


SPLIT_TARGET = Target(OURS, 0.9, program=OURS_SPLIT)


class Agreement(NamedTuple):
    holds: bool
    detail: str


class Row(NamedTuple):
    title: str
    entries: Dict[str, Entry]
    targets: Sequence[Target]
    check: Callable[[Mapping[str, Measurement]], Dict[str, Agreement]]
    rounds: int
    tokens: int = 0  # In one call, if that is known.
    #: Measures the most operations or bytes a second, and gives the unit's name.
    limit: Optional[Callable[[], Tuple[float, str]]] = None


class Unavailable(Exception):
    """Why a row cannot run with these options."""


def close_losses(losses: Mapping[str, Sequence[float]], tolerance: float) -> Dict[str, Agreement]:
    """Each program's losses against those of the first, by their relative difference."""
    expected = next(iter(losses.values()))
    return {
        name: Agreement(
            all(abs(a - b) <= tolerance * b for a, b in zip(own, expected)),
            "loss " + ", then ".join(f"{loss:.4f}" for loss in own),
        )
        for name, own in losses.items()
    }
