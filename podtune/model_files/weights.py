"""Match a model's stored tensors against those that its config needs, and read them."""

import copy
import hashlib
import itertools
import math
from contextlib import contextmanager
from dataclasses import replace
from typing import (
    Callable,
    Dict,
    Iterable,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Protocol,
    Tuple,
)

import torch

from modelling import ModelConfig, checkpoint_shapes
from modelling.families import FINETUNEANON
from modelling.families.finetuneanon import official_name
from modelling.families.gptj import GPTJ
from modelling.quantization import Rounding
from modelling.tensors import restoring
from podtune.errors import InputError
from podtune.model_files.new_rows import resized
from podtune.model_files.tensor_files import ComputedTensors, TensorFile
from podtune.progress import Progress

#: Gives a tensor by its name in `checkpoint_shapes`.
Reader = Callable[[str], torch.Tensor]
#: Takes a tensor's name and value, and gives a new value.
Change = Callable[[str, torch.Tensor], torch.Tensor]

#: What Transformers 5 calls the head's weight in every family, whatever older files say.
LM_HEAD = "lm_head.weight"
_NAMES_SHOWN = 3
# Checkpoints and adapters hold fingerprints, so this must not change.
_SAMPLED_VALUES = 1024


class _Program(Protocol):
    def load(self, read: Reader) -> None: ...


class _Stored(NamedTuple):
    file: TensorFile
    stored_name: str


class Weights:
    """Exactly the tensors of `checkpoint_shapes(config)`, checked before any data is read."""

    def __init__(self, model: str, files: List[TensorFile], config: ModelConfig) -> None:
        self._model, self._files, self._config = model, files, config
        self._shapes = checkpoint_shapes(config)
        self._stored: Dict[str, _Stored] = {}
        self._copies: Dict[str, List[_Stored]] = {}  # Of shared tensors, until they are compared.
        self._changes: Tuple[Change, ...] = ()
        self._others: Optional[Reader] = None
        self._codes: Mapping[str, Callable[[], torch.Tensor]] = {}
        self._unshaped: Optional[Weights] = None
        self._match()

    def reshaped(self, config: ModelConfig) -> "Weights":
        """Return a copy that has another vocabulary or fewer ties, but the same fingerprint."""
        names, shapes = TensorNames(self._config), checkpoint_shapes(config)
        weights = self.changed(lambda name, tensor: resized(tensor, shapes[name]))
        weights._config, weights._shapes, weights._unshaped = config, shapes, self
        weights._stored = {name: self._stored[names.find(name) or name] for name in shapes}
        return weights

    def changed(self, change: Change) -> "Weights":
        """Return a copy that applies `change` to each tensor as it is read."""
        weights = copy.copy(self)
        weights._changes, weights._unshaped = (*self._changes, change), None
        return weights

    def on_grid(self, rounding: Optional[Rounding]) -> "Weights":
        """Return a copy with the blocks' linears rounded so, if at all, and widened."""
        if rounding is None:
            return self
        # With a tie, as under adapters, the head is not rounded.
        restored = restoring(replace(self._config.rounded(rounding), tied_head=True), self.read)
        return self.changed(lambda name, tensor: restored(name))

    def beside(self, others: Reader) -> "Weights":
        """Return a copy that asks `others` for the tensors that are not the model's own."""
        weights = copy.copy(self)
        weights._others = others
        return weights

    def with_codes(self, codes: Mapping[str, Callable[[], torch.Tensor]]) -> "Weights":
        """Return a copy that also gives these quantised tensors, which its own stand for."""
        weights = copy.copy(self)
        weights._codes = codes
        return weights

    def load_into(self, program: _Program) -> None:
        with self.reading("Loading weights") as read:
            program.load(read)

    def fingerprint(self) -> str:
        """Checksum the first values of every tensor. The files' format does not affect it."""
        if self._unshaped:
            return self._unshaped.fingerprint()
        total = hashlib.sha256()
        with self.reading("Sampling weights") as read:
            for name in sorted(self._shapes):
                values = read(name).flatten()[:_SAMPLED_VALUES].float()
                total.update(values.numpy().astype("<f4").tobytes())
        return total.hexdigest()

    @contextmanager
    def reading(self, description: str, passes: int = 1) -> Iterator[Reader]:
        """Yield a reader, with a bar that fills once each tensor is read `passes` times."""
        total, counts = passes * len(self._stored), itertools.count(1)
        with Progress(description, total, as_percent=True, longest_silence=math.inf) as progress:

            def read(name: str) -> torch.Tensor:
                if name in self._codes:
                    return self._codes[name]()
                if self._others and name not in self._stored:
                    return self._others(name)
                progress.update(next(counts))
                return self.read(name)

            yield read
        for file in self._files:
            file.release()

    def read(self, name: str) -> torch.Tensor:
        file, stored_name = self._stored[name]
        tensor = file.read(stored_name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(
                f"{self._model} stores {stored_name} as {tensor.dtype}. "
                "Use a model with floating-point weights, not quantised ones."
            )
        for other in self._copies.get(name, []):
            if not torch.equal(other.file.read(other.stored_name).to(tensor.dtype), tensor):
                raise InputError(
                    f"The config.json of {self._model} ties the head to the embedding, but "
                    f"{other.stored_name} differs from {stored_name}. If they were "
                    "trained apart, set tie_word_embeddings to false there."
                )
        self._copies.pop(name, None)
        for change in self._changes:
            tensor = change(name, tensor)
        return tensor

    def _match(self) -> None:
        names = TensorNames(self._config)
        found: Dict[str, _Stored] = {}
        unexpected = []
        for file in _with_one_vocabulary(self._files, self._config):
            for stored_name, shape in file.shapes.items():
                spelling, name = names.spell(stored_name), names.find(stored_name)
                if spelling is None or name is None:
                    unexpected += [] if names.is_stale(stored_name) else [stored_name]
                elif spelling in found:
                    raise InputError(f"{self._model} stores {spelling} twice. Keep one copy.")
                elif shape != self._shapes[name]:
                    raise InputError(
                        f"{self._model} stores {stored_name} with shape {shape}, but its "
                        f"config.json implies {self._shapes[name]}. "
                        "Use the config that belongs to these weights."
                    )
                else:
                    found[spelling] = _Stored(file, stored_name)
        self._stored = {name: found.pop(name) for name in self._shapes if name in found}
        for spelling, place in found.items():
            name = names.find(spelling) or spelling
            if self._stored.setdefault(name, place) is not place:
                self._copies.setdefault(name, []).append(place)
        zeros = ComputedTensors(self._shapes, lambda name: torch.zeros(self._shapes[name]))
        for name in self._shapes.keys() & set(self._config.family.zero_if_missing):
            self._stored.setdefault(name, _Stored(zeros, name))
        self._require_complete(
            [name for name in self._shapes if name not in self._stored], unexpected
        )

    def _require_complete(self, missing: List[str], unexpected: List[str]) -> None:
        family = self._config.family
        stored_names = [place.stored_name for place in self._stored.values()]
        if _is_fork(self._config, stored_names) and family.head in missing:
            raise InputError(
                f"{self._model} has lost its head, {family.head}: save_pretrained in "
                "finetuneanon's fork leaves it out, and nothing else in GPT-J can stand in for it. "
                "Use the original download, or save the model's state_dict() with torch.save."
            )
        faults = [
            f"{fault} {list_some(names)}"
            for fault, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise InputError(
                f"The weights of {self._model} do not fit the {family.name} in its config.json: "
                f"{'; '.join(faults)}."
            )


def _is_fork(config: ModelConfig, stored_names: Iterable[str]) -> bool:
    return config.family is GPTJ and any(official_name(name) != name for name in stored_names)


def _with_one_vocabulary(files: List[TensorFile], config: ModelConfig) -> List[TensorFile]:
    """Pad the embedding with zeros, or cut the head, whichever has not the config's rows.

    finetuneanon's fork resizes only the embedding: MAGMA's has 50,258 rows, and its head 50,400.
    """
    names, owners = TensorNames(config), {name: file for file in files for name in file.shapes}
    if not _is_fork(config, owners):
        return files
    shapes = {name: file.shapes[name] for name, file in owners.items()}
    rows = {names.find(name): shape[0] for name, shape in shapes.items() if shape}
    table = config.stored("embeddings.word.weight").names[0]
    embedded, predicted = rows.get(table, 0), rows.get(LM_HEAD, 0)
    if not 0 < embedded < predicted or config.vocab_size not in (embedded, predicted):
        return files
    tables = (table, LM_HEAD, config.stored("head.bias").names[0])
    resized = {
        name: (config.vocab_size, *shape[1:])
        for name, shape in shapes.items()
        if names.find(name) in tables and shape[:1] in ((embedded,), (predicted,))
    }

    def read(name: str) -> torch.Tensor:
        tensor = owners[name].read(name)
        if name not in resized or tensor.shape == resized[name]:
            return tensor
        kept = tensor[: config.vocab_size]
        return torch.cat([kept, kept.new_zeros(config.vocab_size - len(kept), *kept.shape[1:])])

    return [
        ComputedTensors({n: resized.get(n, s) for n, s in f.shapes.items()}, read) for f in files
    ]


class TensorNames:
    """Translates the names in a file to those of `checkpoint_shapes`."""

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
        """Return the official name, which differs for each use of a shared tensor."""
        family = self._family
        name = family.head if stored_name == LM_HEAD else stored_name
        name = official_name(name) if family is GPTJ else name
        known = (n for n in (name, family.prefix + name) if n in self._own or n in self._aliases)
        return next(known, None)

    def find(self, stored_name: str) -> Optional[str]:
        """Return the name in `checkpoint_shapes`, which all uses of a shared tensor share."""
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
