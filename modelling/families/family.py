"""What a family declares."""

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch


class Heads(NamedTuple):
    """The sizes that a fused layout depends on."""

    number: int = 0
    size: int = 0
    rotary_dim: int = 0


#: For each of our features, which run [query, key, value][head][channel], the checkpoint's row.
Order = Callable[[Heads], torch.Tensor]


@dataclass(frozen=True)
class Stored:
    """Where a checkpoint keeps one of our parameters: in one tensor, or in equal sections."""

    names: Tuple[str, ...]
    #: Our linears are (in, out), and PyTorch's (out, in).
    transposed: bool = False
    order: Optional[Order] = None
    heads: Heads = field(default_factory=Heads)
    #: A vector that is kept as a matrix of one row.
    as_row: bool = False

    def assemble(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]
        if self.order:
            whole = whole[self._rows(self.order, whole)]
        if self.as_row:
            return whole.squeeze(0)
        return whole.T if self.transposed else whole

    def take_apart(self, parameter: torch.Tensor) -> Dict[str, torch.Tensor]:
        if self.as_row:
            parameter = parameter[None]
        whole = parameter.T if self.transposed else parameter
        if self.order:
            whole = whole[self._rows(self.order, whole).argsort()]
        return dict(zip(self.names, whole.chunk(len(self.names))))

    def shapes(self, parameter_shape: Sequence[int]) -> Dict[str, Tuple[int, ...]]:
        if self.as_row:
            parameter_shape = (1, *parameter_shape)
        rows, *rest = parameter_shape[::-1] if self.transposed else parameter_shape
        return dict.fromkeys(self.names, (rows // len(self.names), *rest))

    def _rows(self, order: Order, whole: torch.Tensor) -> torch.Tensor:
        rows = order(self.heads)
        if len(rows) != len(whole):  # indexing would drop the others in silence
            raise ValueError(f"{self.names[0]} should have {len(rows)} rows, not {len(whole)}.")
        return rows


def tensor(name: str, order: Optional[Order] = None) -> Stored:
    return Stored((name,), order=order)


def linear(*names: str, order: Optional[Order] = None) -> Stored:
    return Stored(tuple(f"{name}.weight" for name in names), transposed=True, order=order)


def norm(ours: str, theirs: str) -> Dict[str, Stored]:
    return {f"{ours}.{part}": tensor(f"{theirs}.{part}") for part in ("weight", "bias")}


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str  # the class that Transformers loads it with
    #: From a Transformers config to the fields of a `ModelConfig`.
    translate: Callable[[Mapping[str, Any]], Dict[str, Any]] = field(repr=False)
    #: The checkpoint's path to each of our layers. A block's number is `#`.
    scopes: Mapping[str, str] = field(repr=False, hash=False)
    #: For each of those layers, its own parameters, by names relative to both scopes.
    tensors: Mapping[str, Mapping[str, Stored]] = field(repr=False, hash=False)
    #: The ends of the names of buffers that old checkpoints hold, and nothing needs.
    stale: Tuple[str, ...] = field(repr=False)
    #: Tensors that the live modules of Transformers 5 call otherwise than its files do.
    live_names: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    #: Copies of a tied tensor that a checkpoint may hold, and that tensor's name.
    aliases: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    zero_if_missing: Tuple[str, ...] = field(default=(), repr=False)
    #: The same family, for a model whose encoder and decoder have embeddings of their own.
    unshared: Optional["Family"] = field(default=None, repr=False, compare=False)
    #: A `ModelConfig` fills in its own, through `with_heads`.
    heads: Heads = field(default_factory=Heads, repr=False, compare=False)

    @property
    def prefix(self) -> str:
        """What the names of a checkpoint without a head lack."""
        return self.scopes["model"]

    @property
    def has_encoder(self) -> bool:
        return "encoder.embeddings" in self.scopes

    @property
    def head(self) -> str:
        """The name of the head's weight, which a checkpoint may lack if it is tied."""
        return self.stored("head.weight").names[0]

    def with_heads(self, heads: Heads) -> "Family":
        """The family for a model of these sizes, which is itself unless it reorders a tensor."""
        reorders = any(stored.order for table in self.tensors.values() for stored in table.values())
        return replace(self, heads=heads) if reorders else self

    def is_stale(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.stale)

    def stored(self, parameter: str, within: str = "") -> Stored:
        """Where a parameter of the whole model lies, relative to the layer `within`."""
        parts = parameter.split(".")
        numbers: List[str] = [part for part in parts if part.isdigit()]
        pattern = ".".join("#" if part.isdigit() else part for part in parts)
        for layer, table in self.tensors.items():
            for own, stored in table.items():
                if pattern == f"{layer}.{own}":
                    skipped = len(self.scopes[within]) if within else 0
                    names = ((self.scopes[layer] + name)[skipped:] for name in stored.names)
                    numbered = (name.replace("#", "".join(numbers)) for name in names)
                    return replace(stored, names=tuple(numbered), heads=self.heads)
        raise ValueError(f"A {self.name} checkpoint has no place for {parameter}.")
