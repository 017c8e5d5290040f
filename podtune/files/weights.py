"""A model's stored tensors, matched against the ones that its config calls for."""

from contextlib import contextmanager
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Protocol

import torch
from rich.progress import Progress

from modelling import ModelConfig, checkpoint_shapes
from modelling.families import FINETUNEANON
from modelling.families.finetuneanon import official_name
from modelling.families.gptj import GPTJ
from podtune.console import stderr
from podtune.errors import InputError
from podtune.files.formats import TensorFile

#: Gives a tensor by its name in `checkpoint_shapes`.
Reader = Callable[[str], torch.Tensor]

#: What Transformers 5 calls the head's weight in every family, whatever older files say.
LM_HEAD = "lm_head.weight"
_NAMES_SHOWN = 3


class _Program(Protocol):
    def load(self, read: Reader) -> None: ...


class _Place(NamedTuple):
    file: TensorFile
    stored_name: str


class Weights:
    """Exactly the tensors of `checkpoint_shapes(config)`, checked before any data is read."""

    def __init__(self, model: str, files: List[TensorFile], config: ModelConfig) -> None:
        self._model, self._files, self._config = model, files, config
        self._shapes = checkpoint_shapes(config)
        self._embedding = config.family.stored("embeddings.word.weight").names[0]
        self._places: Dict[str, _Place] = {}
        self._tied_copy: Optional[_Place] = None
        self._match()

    def load_into(self, program: _Program) -> None:
        with self.reading("Loading weights") as read:
            program.load(read)

    @contextmanager
    def reading(self, description: str, passes: int = 1) -> Iterator[Reader]:
        """With a progress bar, which is full when each tensor has been read `passes` times."""
        with Progress(console=stderr, transient=True, disable=not stderr.is_interactive) as bar:
            task = bar.add_task(description, total=passes * len(self._places))

            def read(name: str) -> torch.Tensor:
                bar.advance(task)
                return self._read(name)

            yield read
        for file in self._files:
            file.release()

    def _read(self, name: str) -> torch.Tensor:
        file, stored_name = self._places[name]
        tensor = file.read(stored_name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(
                f"{self._model} stores {stored_name} as {tensor.dtype}. "
                "Use a model with floating-point weights, not quantised ones."
            )
        if name == self._embedding and self._tied_copy:
            head = self._tied_copy.file.read(self._tied_copy.stored_name)
            if not torch.equal(head.to(tensor.dtype), tensor):
                raise InputError(
                    f"The config.json of {self._model} ties the head to the embedding, but "
                    f"{self._tied_copy.stored_name} differs from {stored_name}. If the head was "
                    "trained apart, set tie_word_embeddings to false there."
                )
            self._tied_copy = None
        return tensor

    def _match(self) -> None:
        family, shapes = self._config.family, dict(self._shapes)
        shapes.setdefault(family.head, shapes[self._embedding])  # A tied one may be stored too.
        unexpected = []
        for file in self._files:
            for stored_name, shape in file.shapes.items():
                name = next((n for n in self._spellings(stored_name) if n in shapes), None)
                if name is None:
                    unexpected += [] if self._is_stale(stored_name) else [stored_name]
                elif name in self._places:
                    raise InputError(f"{self._model} stores {name} twice. Keep one copy.")
                elif shape != shapes[name]:
                    raise InputError(
                        f"{self._model} stores {stored_name} with shape {shape}, but its "
                        f"config.json implies {shapes[name]}. "
                        "Use the config that belongs to these weights."
                    )
                else:
                    self._places[name] = _Place(file, stored_name)
        if self._config.tied_head and family.head in self._places:
            head = self._places.pop(family.head)
            if self._places.setdefault(self._embedding, head) is not head:
                self._tied_copy = head
        self._refuse([name for name in self._shapes if name not in self._places], unexpected)

    def _spellings(self, stored_name: str) -> List[str]:
        """What `checkpoint_shapes` may call a tensor."""
        family = self._config.family
        if stored_name == LM_HEAD:
            return [family.head]
        name = official_name(stored_name) if family is GPTJ else stored_name
        return [name, family.prefix + name]

    def _is_stale(self, stored_name: str) -> bool:
        family = self._config.family
        names = (stored_name, family.prefix + stored_name)
        return any(map(family.is_stale, names)) or (
            family is GPTJ and FINETUNEANON.is_stale(stored_name)
        )

    def _refuse(self, missing: List[str], unexpected: List[str]) -> None:
        family = self._config.family
        stored_names = [place.stored_name for place in self._places.values()]
        is_fork = family is GPTJ and any(official_name(name) != name for name in stored_names)
        if is_fork and family.head in missing:
            raise InputError(
                f"{self._model} has lost its head, {family.head}: save_pretrained in "
                "finetuneanon's fork leaves it out, and nothing else in GPT-J can stand in for it. "
                "Use the original download, or save the model's state_dict() with torch.save."
            )
        faults = [
            f"{fault} {_list_some(names)}"
            for fault, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise InputError(
                f"The weights of {self._model} do not fit the {family.name} in its config.json: "
                f"{'; '.join(faults)}."
            )


def _list_some(names: List[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown
