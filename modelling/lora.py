"""Low-rank adaptation: its settings, and the names of its tensors in PEFT's files."""

from dataclasses import dataclass, replace
from typing import List, Sequence, Tuple

from .families.family import HEAD, Family, Stored

#: The attribute of a `Projection` that holds its two small matrices, `down` and `up`.
ADAPTER = "adapter"
_PEFT_NAMES = {"down": "lora_A", "up": "lora_B"}
_BLOCK = "blocks.#."
#: The last part of the name of an embedding or a head, in any family.
_TABLES = ("embed_tokens", "wte", "embed_in", "shared", "lm_head", "embed_out")
#: What PEFT puts after a module's name, for the rows of its `trainable_token_indices`.
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class LoRA:
    """Adapters beside the linears of the blocks. Only they, and what is named here, are trained."""

    rank: int
    #: An adapter's output is scaled by `alpha / rank`.
    alpha: float
    #: Suffixes of Transformers' names for linears, such as `q_proj`. With none, all in the blocks.
    #: An embedding or a head that is named here, as by `embed_tokens`, is trained whole.
    targets: Tuple[str, ...] = ()
    dropout: float = 0.0
    #: Ids, in rising order, whose rows are trained in every table that is otherwise frozen.
    tokens: Tuple[int, ...] = ()

    @property
    def linears(self) -> Tuple[str, ...]:
        return tuple(name for name in self.targets if name.rpartition(".")[2] not in _TABLES)

    def check(self, family: Family, vocab_size: int) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1:
            raise ValueError(
                f"LoRA needs a positive rank and alpha, and a dropout below 1, unlike {self}."
            )
        edges = (-1, *self.tokens, vocab_size)
        if any(lower >= upper for lower, upper in zip(edges, edges[1:])):
            raise ValueError(f"LoRA's tokens must be ids below {vocab_size}, in rising order.")
        linears = _linear_names(family)
        tables = [name for table in family.tables for name in _table_names(family, table)]
        for target in self.targets:
            if not any(_matches(target, module) for module in (*linears, *tables)):
                choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
                raise ValueError(
                    f"The blocks of a {family.name} have no linear called {target!r}. "
                    f"LoRA can target these: {choices}, and also embed_tokens and lm_head."
                )

    def names_table(self, family: Family, table: str) -> bool:
        names = _table_names(family, table)
        return any(_matches(target, name) for target in self.targets for name in names)

    def targeted(self, weight: Stored) -> List[int]:
        """Return the indices in `weight.names` of the tensors that get an adapter."""
        return [
            index
            for index, name in enumerate(weight.names)
            if not self.linears or any(_matches(end, _module(name)) for end in self.linears)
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


def _table_names(family: Family, table: str) -> Sequence[str]:
    """Return the names that select a table. `embed_tokens` and `lm_head` do in every family."""
    usual = "lm_head" if table == HEAD else "embed_tokens"
    return usual, family.module_using(table), _module(family.stored(table).names[0])


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _matches(target: str, module: str) -> bool:
    return f".{module}".endswith(f".{target}")
