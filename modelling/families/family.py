"""What a family declares."""

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List, Mapping, Sequence, Tuple

import torch


@dataclass(frozen=True)
class Stored:
    """Where a checkpoint keeps one of our parameters: in one tensor, or in equal sections."""

    names: Tuple[str, ...]
    #: Our linears are (in, out), and PyTorch's (out, in).
    transposed: bool = False

    def assemble(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]
        return whole.T if self.transposed else whole

    def take_apart(self, parameter: torch.Tensor) -> Dict[str, torch.Tensor]:
        whole = parameter.T if self.transposed else parameter
        return dict(zip(self.names, whole.chunk(len(self.names))))

    def shapes(self, parameter_shape: Sequence[int]) -> Dict[str, Tuple[int, ...]]:
        rows, *rest = parameter_shape[::-1] if self.transposed else parameter_shape
        return dict.fromkeys(self.names, (rows // len(self.names), *rest))


def tensor(name: str) -> Stored:
    return Stored((name,))


def linear(*names: str) -> Stored:
    return Stored(tuple(f"{name}.weight" for name in names), transposed=True)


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

    @property
    def prefix(self) -> str:
        """What the names of a checkpoint without a head lack."""
        return self.scopes["model"]

    @property
    def head(self) -> str:
        """The name of the head's weight, which a checkpoint may lack if it is tied."""
        return self.stored("head.weight").names[0]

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
                    return replace(stored, names=tuple(numbered))
        raise ValueError(f"A {self.name} checkpoint has no place for {parameter}.")
