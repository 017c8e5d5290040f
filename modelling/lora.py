"""Low-rank adaptation: its settings, and where its tensors stand among a checkpoint's."""

from dataclasses import dataclass, replace
from typing import List, Sequence, Tuple

from .families.family import Family, Stored

#: The child of a linear layer that holds its two small matrices, `down` and `up`.
ADAPTER = "adapter"
_PEFT_NAMES = {"down": "lora_A", "up": "lora_B"}
_BLOCK = "blocks.#."


@dataclass(frozen=True)
class LoRA:
    """Adapters beside the linears of the blocks. With them, nothing else is trained."""

    rank: int
    #: An adapter's output counts `alpha / rank` times.
    alpha: float
    #: Ends of Transformers' names for linears, such as `q_proj`. Empty: all those of the blocks.
    targets: Tuple[str, ...] = ()
    dropout: float = 0.0

    def check(self, family: Family) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1:
            raise ValueError(
                f"LoRA needs a positive rank and alpha, and a dropout below 1, unlike {self}."
            )
        linears = _linears(family)
        for target in self.targets:
            if not any(_matches(target, linear) for linear in linears):
                choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
                raise ValueError(
                    f"The blocks of a {family.name} have no linear called {target!r}. "
                    f"LoRA can target these: {choices}."
                )

    def chosen(self, weight: Stored) -> List[int]:
        """Which of the tensors that make up a linear's weight are adapted."""
        return [
            index
            for index, name in enumerate(weight.names)
            if not self.targets or any(_matches(end, _module(name)) for end in self.targets)
        ]

    def stored(self, weight: Stored, matrix: str) -> Stored:
        """Where PEFT keeps the `down` or `up` matrices of the linear that has this weight."""
        modules = [_module(weight.names[index]) for index in self.chosen(weight)]
        return replace(
            weight,
            names=tuple(f"{module}.{_PEFT_NAMES[matrix]}.weight" for module in modules),
            transposed=True,
            order=weight.order if matrix == "up" else None,
        )


def is_adapter(parameter: str) -> bool:
    return ADAPTER in parameter.split(".")


def _linears(family: Family) -> Sequence[str]:
    """Their names within a block, which all blocks share."""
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
