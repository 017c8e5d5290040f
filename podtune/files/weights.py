"""A model's stored tensors, matched against the ones that its config calls for."""

from typing import Callable, Dict, List, Protocol, Set, Tuple

import torch
from rich.progress import Progress

from modelling import ModelConfig, checkpoint_shapes
from podtune.console import stderr
from podtune.errors import InputError
from podtune.files.formats import TensorFile

_HEAD = "lm_head.weight"
_NAMES_SHOWN = 3


class _Program(Protocol):
    def load(self, read: Callable[[str], torch.Tensor]) -> None: ...


class Weights:
    """Exactly the tensors of `checkpoint_shapes(config)`, checked before any data is read."""

    def __init__(self, model: str, files: List[TensorFile], config: ModelConfig) -> None:
        self._model = model
        self._files = files
        self._places = _match(model, files, config)

    def load_into(self, program: _Program) -> None:
        seen: Set[str] = set()
        with Progress(console=stderr, transient=True, disable=not stderr.is_interactive) as bar:
            task = bar.add_task("Loading weights", total=len(self._places))

            def read(name: str) -> torch.Tensor:
                seen.add(name)
                bar.update(task, completed=len(seen))
                return self._read(name)

            program.load(read)
        for file in self._files:
            file.release()

    def _read(self, name: str) -> torch.Tensor:
        file, stored_name = self._places[name]
        tensor = file.read(stored_name)
        if not tensor.is_floating_point():
            raise InputError(
                f"{self._model} stores {stored_name} as {tensor.dtype}. "
                "Use a model with floating-point weights, not quantised ones."
            )
        return tensor


def _match(
    model: str, files: List[TensorFile], config: ModelConfig
) -> Dict[str, Tuple[TensorFile, str]]:
    """Maps each needed name to the file that holds the tensor and its name there."""
    shapes = checkpoint_shapes(config)
    places: Dict[str, Tuple[TensorFile, str]] = {}
    unexpected = []
    for file in files:
        for stored_name, shape in file.shapes.items():
            name = stored_name if stored_name in shapes else config.family.prefix + stored_name
            if name not in shapes:
                if not _is_redundant(stored_name, config):
                    unexpected.append(stored_name)
            elif name in places:
                raise InputError(f"{model} stores {name} twice. Keep one copy.")
            elif shape != shapes[name]:
                raise InputError(
                    f"{model} stores {stored_name} with shape {shape}, but its config.json "
                    f"implies {shapes[name]}. Use the config that belongs to these weights."
                )
            else:
                places[name] = (file, stored_name)

    missing = [name for name in shapes if name not in places]
    faults = [
        f"{fault} {_list_some(names)}"
        for fault, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    if faults:
        raise InputError(
            f"The weights of {model} do not fit the {config.family.name} in its config.json: "
            f"{'; '.join(faults)}."
        )
    return places


def _is_redundant(stored_name: str, config: ModelConfig) -> bool:
    family = config.family
    return (
        family.is_stale(stored_name)
        or family.is_stale(family.prefix + stored_name)
        or (config.tied_head and stored_name == _HEAD)
    )


def _list_some(names: List[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown
