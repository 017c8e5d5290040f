"""Low-rank adaptation: its settings, and the names of its tensors in PEFT's files."""

from dataclasses import dataclass, replace
from typing import List, Sequence, Tuple

from .families.family import Family, Stored

#: The attribute of a `Projection` that holds its two small matrices, `down` and `up`.
ADAPTER = "adapter"
_PEFT_NAMES = {"down": "lora_A", "up": "lora_B"}
_BLOCK = "blocks.#."


@dataclass(frozen=True)
class LoRA:
    """Adapters beside the linears of the blocks. With them, nothing else is trained."""

    rank: int
    #: An adapter's output is scaled by `alpha / rank`.
    alpha: float
    #: Suffixes of Transformers' names for linears, such as `q_proj`. Empty: all in the blocks.
    targets: Tuple[str, ...] = ()
    dropout: float = 0.0

    def check(self, family: Family) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1:
            raise ValueError(
                f"LoRA needs a positive rank and alpha, and a dropout below 1, unlike {self}."
            )
        linears = _linear_names(family)
        for target in self.targets:
            if not any(_matches(target, linear) for linear in linears):
                choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
                raise ValueError(
                    f"The blocks of a {family.name} have no linear called {target!r}. "
                    f"LoRA can target these: {choices}."
                )

    def targeted(self, weight: Stored) -> List[int]:
        """Return the indices in `weight.names` of the tensors that get an adapter."""
        return [
            index
            for index, name in enumerate(weight.names)
            if not self.targets or any(_matches(end, _module(name)) for end in self.targets)
        ]

    def stored(self, weight: Stored, matrix: str) -> Stored:
        """Return where PEFT stores the `down` or `up` matrices that adapt this weight."""
        targeted = self.targeted(weight)
        modules = [_module(weight.names[index]) for index in targeted]
        names = tuple(f"{module}.{_PEFT_NAMES[matrix]}.weight" for module in modules)
        if matrix == "down":
            return Stored(names, transposed=True)
        parts = weight.parts
        if len(parts) == len(weight.names):
            parts = "".join(parts[index] for index in targeted)
        return replace(weight, names=names, transposed=True, parts=parts)


def is_adapter(parameter: str) -> bool:
    return ADAPTER in parameter.split(".")


def _linear_names(family: Family) -> Sequence[str]:
    """Return Transformers' names for a block's linears, relative to the block."""
    return [
        _module(family.scopes[layer].partition("#.")[2] + name)
        for layer, table in family.tensors.items()
        if layer.startswith(_BLOCK)
        for own, stored in table.items()
        if own.endswith(".weight")
        for name in stored.names
    ]


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _matches(target: str, module: str) -> bool:
    return f".{module}".endswith(f".{target}")
