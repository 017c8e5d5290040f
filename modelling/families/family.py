"""`Family`, and `Stored`, which describes how its checkpoints store a parameter."""

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Tuple

import torch

from ..heads import Heads

#: Returns the checkpoint's row for each of our features, which go [part][head][channel].
Order = Callable[[Heads, str], torch.Tensor]

#: Our names for the *tables*: the parameters that have a row for each token.
ENCODER_EMBEDDING, EMBEDDING, HEAD = (
    "encoder.embeddings.word.weight",
    "embeddings.word.weight",
    "head.weight",
)
HEAD_BIAS = "head.bias"


@dataclass(frozen=True)
class Stored:
    """How a checkpoint stores one of our parameters: as one tensor, or as several."""

    names: Tuple[str, ...]
    #: Our linears are (in, out), and PyTorch's (out, in).
    transposed: bool = False
    order: Optional[Order] = None
    #: As in `Heads`: the heads that its rows are. Without them, several tensors are of equal size.
    parts: str = ""
    heads: Optional[Heads] = None  # set by `Family.stored`
    #: A vector that is stored as a matrix of one row.
    as_row: bool = False

    def assemble(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return our parameter, from the tensors of `names`."""
        whole = torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]
        if self.order:
            whole = whole[self._rows(self.order, whole)]
        if self.as_row:
            return whole.squeeze(0)
        return whole.T if self.transposed else whole

    def take_apart(self, parameter: torch.Tensor) -> Dict[str, torch.Tensor]:
        """Return the checkpoint's tensors: the inverse of `assemble`."""
        if self.as_row:
            parameter = parameter[None]
        whole = parameter.T if self.transposed else parameter
        if self.order:
            whole = whole[self._rows(self.order, whole).argsort()]
        return dict(zip(self.names, whole.split(self._sizes(len(whole)))))

    def shapes(self, parameter_shape: Sequence[int]) -> Dict[str, Tuple[int, ...]]:
        if self.as_row:
            parameter_shape = (1, *parameter_shape)
        rows, *rest = parameter_shape[::-1] if self.transposed else parameter_shape
        return {name: (size, *rest) for name, size in zip(self.names, self._sizes(rows))}

    def _sizes(self, rows: int) -> List[int]:
        if self.heads and len(self.parts) == len(self.names):
            return list(self.heads.widths(self.parts))
        return [rows // len(self.names)] * len(self.names)

    def _rows(self, order: Order, whole: torch.Tensor) -> torch.Tensor:
        assert self.heads
        rows = order(self.heads, self.parts)
        if len(rows) != len(whole):  # indexing would silently drop the others
            raise ValueError(f"{self.names[0]} should have {len(rows)} rows, not {len(whole)}.")
        return rows


def tensor(*names: str, order: Optional[Order] = None, parts: str = "") -> Stored:
    return Stored(names, order=order, parts=parts)


def linear(*names: str, order: Optional[Order] = None, parts: str = "") -> Stored:
    return Stored(tuple(f"{name}.weight" for name in names), True, order, parts)


def norm(ours: str, theirs: str) -> Dict[str, Stored]:
    return {f"{ours}.{part}": tensor(f"{theirs}.{part}") for part in ("weight", "bias")}


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str  # the class that Transformers loads it with
    #: Turns a Transformers config into the fields of a `ModelConfig`.
    translate: Callable[[Mapping[str, Any]], Dict[str, Any]] = field(repr=False)
    #: The checkpoint's path to each of our layers. A block's number is `#`.
    scopes: Mapping[str, str] = field(repr=False, hash=False)
    #: Each of those layers' parameters. Both our names and the checkpoint's are relative to it.
    tensors: Mapping[str, Mapping[str, Stored]] = field(repr=False, hash=False)
    #: Name suffixes of the unused buffers that old checkpoints hold.
    stale: Tuple[str, ...] = field(repr=False)
    #: Tensors that Transformers 5 renames on loading: the file's name, and the module's.
    live_names: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    #: Copies of a tied tensor that a checkpoint may hold, and that tensor's name.
    aliases: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    zero_if_missing: Tuple[str, ...] = field(default=(), repr=False)
    #: The same family, for a model whose encoder and decoder have embeddings of their own.
    unshared: Optional["Family"] = field(default=None, repr=False, compare=False)
    #: The same family, for a model with a gated feed-forward, if that changes the names.
    gated: Optional["Family"] = field(default=None, repr=False, compare=False)
    #: Which of the options that `options.py` refuses elsewhere `translate` follows.
    follows: Tuple[str, ...] = field(default=(), repr=False)
    #: Returns what an export must add to a config, for Transformers 4 to read it as 5 does.
    older_spelling: Callable[[Mapping[str, Any]], Dict[str, Any]] = field(
        default=lambda options: {}, repr=False, compare=False
    )
    #: Its trained models have activations beyond the range of float16.
    overflows_float16: bool = field(default=False, repr=False)
    #: Set by `ModelConfig`, through `with_heads`.
    heads: Optional[Heads] = field(default=None, repr=False, compare=False)

    @property
    def prefix(self) -> str:
        """The prefix, such as `transformer.`, that a checkpoint without a head omits."""
        return self.scopes["model"]

    @property
    def has_encoder(self) -> bool:
        return "encoder.embeddings" in self.scopes

    @property
    def head(self) -> str:
        """The name of the head's weight, which a checkpoint may lack if it is tied."""
        return self.stored(HEAD).names[0]

    @property
    def tables(self) -> Tuple[str, ...]:
        return (ENCODER_EMBEDDING, EMBEDDING, HEAD) if self.has_encoder else (EMBEDDING, HEAD)

    def module_using(self, table: str) -> str:
        """Return the module of Transformers 5 that computes with a table, tied or not."""
        (name,), side = (
            self.stored(table).names,
            "encoder" if table == ENCODER_EMBEDDING else "decoder",
        )
        aliases = (a for a, own in self.aliases.items() if own == name and side in a.split("."))
        return next(aliases, self.live_names.get(name, name)).rpartition(".")[0]

    def with_heads(self, heads: Heads) -> "Family":
        """Return a copy that knows the heads, or the family itself if no tensor needs them."""
        tensors = (stored for table in self.tensors.values() for stored in table.values())
        return replace(self, heads=heads) if any(s.order or s.parts for s in tensors) else self

    def is_stale(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.stale)

    def stored(self, parameter: str, within: str = "") -> Stored:
        """Look up a parameter by its path in the whole model. Names are relative to `within`."""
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
