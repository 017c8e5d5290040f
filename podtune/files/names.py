"""From the names under which files store a model's tensors to those of `checkpoint_shapes`."""

from typing import List, Optional

from modelling import ModelConfig, checkpoint_shapes
from modelling.families import FINETUNEANON
from modelling.families.finetuneanon import official_name
from modelling.families.gptj import GPTJ

#: What Transformers 5 calls the head's weight in every family, whatever older files say.
LM_HEAD = "lm_head.weight"
_NAMES_SHOWN = 3


class Names:
    def __init__(self, config: ModelConfig) -> None:
        self._family = family = config.family
        self._own = set(checkpoint_shapes(config))
        aliases = dict(family.aliases)
        if config.tied_head:
            aliases[family.head] = family.stored("embeddings.word.weight").names[0]
        self._aliases = {
            alias: name
            for alias, name in aliases.items()
            if alias not in self._own and name in self._own
        }

    def spell(self, stored_name: str) -> Optional[str]:
        """The official spelling. Each use of a shared tensor has its own."""
        family = self._family
        name = family.head if stored_name == LM_HEAD else stored_name
        name = official_name(name) if family is GPTJ else name
        known = (n for n in (name, family.prefix + name) if n in self._own or n in self._aliases)
        return next(known, None)

    def find(self, stored_name: str) -> Optional[str]:
        name = self.spell(stored_name)
        return name and self._aliases.get(name, name)

    def is_shared(self, name: str) -> bool:
        return name in self._aliases.values()

    def is_stale(self, stored_name: str) -> bool:
        family = self._family
        names = (stored_name, family.prefix + stored_name)
        return any(map(family.is_stale, names)) or (
            family is GPTJ and FINETUNEANON.is_stale(stored_name)
        )


def list_some(names: List[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown
