"""Read what an adapter stores for embeddings and the head, and find the model that results.

PEFT changes each *module* that uses a table, so it may part modules that the base model ties.
"""

import re
from typing import Any, Dict, List, Optional, Set, Tuple

import torch

from modelling import ModelConfig
from modelling.families.bart import MARIAN
from modelling.families.family import EMBEDDING, ENCODER_EMBEDDING, HEAD, HEAD_BIAS
from modelling.families.t5 import T5, TIED
from podtune.errors import InputError
from podtune.model_files.adapter_options import FILE, AdapterOptions
from podtune.model_files.new_rows import table_names, with_vocab_size
from podtune.model_files.tensor_files import TensorFile
from podtune.model_files.weights import TensorNames

#: What PEFT puts before the names of the model that it wraps.
PREFIX = "base_model.model."

_ROWS = "trainable_tokens_delta"
_STORED_NAME = re.compile(
    rf"(?:{re.escape(PREFIX)})?(.+?)(?:\.token_adapter)?"
    rf"(\.base_layer|\.original_module|\.modules_to_save)?\.(weight|bias|{_ROWS}|lora_.+)"
)


class AdapterTables:
    """Tables go by our own names here. LoRA's matrices beside them are left to the `Merger`."""

    def __init__(
        self, name: str, options: AdapterOptions, file: TensorFile, base: ModelConfig
    ) -> None:
        self._name, self._options, self._file, self.base = name, options, file, base
        #: The stored names that this has dealt with.
        self.claimed: Set[str] = set()
        #: The tables that were trained whole.
        self.whole: Set[str] = set()
        # By table: a module's own copy, a replacement of the base's weight, and some tokens' rows.
        self._copies: Dict[str, str] = {}
        self._frozen: Dict[str, str] = {}
        self._rows: Dict[str, Tuple[List[int], str]] = {}
        self._adapted: Set[str] = set()
        if options.has_tokens and not any(name.endswith(_ROWS) for name in file.shapes):
            raise InputError(
                f"The {FILE} of {name} sets trainable_token_indices, but no embedding or head "
                f"has such rows in its tensors. Use the {FILE} that was saved with them."
            )
        self._classify_tensors()
        self.vocab_size = self._count_rows()

    @property
    def tokens(self) -> Set[int]:
        """The ids whose rows were trained, in any table."""
        return {token for ids, _ in self._rows.values() for token in ids}

    @property
    def replaces_frozen(self) -> bool:
        return bool(self._frozen)

    def has_row(self, token: int) -> bool:
        """Return whether the adapter may have learnt this token."""
        is_listed = any(token in ids for ids, _ in self._rows.values())
        return is_listed or (bool(self.whole or self._frozen) and token < self.vocab_size)

    def applied_to(self, hf_config: Dict[str, Any]) -> Dict[str, Any]:
        """Return the base's config with the size and the ties that the adapter leaves it."""
        base = self.base
        if self.vocab_size != base.vocab_size:
            hf_config = with_vocab_size(hf_config, self.vocab_size)
        if all(self._are_alike(table, owner) for table, owner in base.tables.items()):
            return hf_config
        if base.family.name != T5.name:
            return {**hf_config, "tie_word_embeddings": False}
        if not self._are_alike(EMBEDDING, ENCODER_EMBEDDING):
            raise InputError(
                f"{self._name} gives the encoder and the decoder different embeddings, but a T5 "
                "has one for both. That is not implemented."
            )
        return {**hf_config, TIED: False}

    def merge(self, table: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return one of the base's tables, or its head's bias, with the adapter's values."""
        stored = self._stored_whole(table)
        tensor = read_finite(self._name, self._file, stored) if stored else tensor.float()
        if table not in self._rows:
            return tensor
        ids, stored = self._rows[table]
        return tensor.index_copy(0, torch.tensor(ids), read_finite(self._name, self._file, stored))

    def _stored_whole(self, table: str) -> Optional[str]:
        return self._copies.get(table) or self._frozen.get(self.base.tables.get(table, table))

    def _are_alike(self, one: str, other: str) -> bool:
        def is_same(a: Optional[str], b: Optional[str]) -> bool:
            return a == b or bool(a and b and torch.equal(self._file.read(a), self._file.read(b)))

        def rows(table: str) -> Dict[int, List[float]]:
            ids, stored = self._rows.get(table, ([], ""))
            return dict(zip(ids, self._file.read(stored).tolist())) if ids else {}

        return one == other or (
            not self._adapted & {one, other}
            and is_same(self._stored_whole(one), self._stored_whole(other))
            and (self._rows.get(one) == self._rows.get(other) or rows(one) == rows(other))
        )

    def _classify_tensors(self) -> None:
        base, names = self.base, TensorNames(self.base)
        owners = table_names(base)
        users = {names.spell(f"{base.family.module_using(t)}.weight"): t for t in base.tables}
        inputs_rows = None
        for stored in self._file.shapes:
            found = _STORED_NAME.fullmatch(stored)
            module, wrapper, part = found.groups() if found else ("", "", "")
            owner = owners.get(names.find(f"{module}.weight") or "")
            if owner is None or (part == "bias" and not names.find(f"{module}.bias")):
                continue
            # An encoder-decoder's `shared` module only lends its weight, and so has no table.
            table = users.get(names.spell(f"{module}.weight"))
            if part.startswith("lora_"):
                self._adapted.add(table or "")
                continue
            self.claimed.add(stored)
            if part == _ROWS:
                rows = self._rows[table or ""] = self._token_ids(module, stored), stored
                is_input = names.spell(f"{module}.weight") == f"{input_module(base)}.weight"
                inputs_rows = rows if is_input else inputs_rows
            elif wrapper == ".modules_to_save" or (not wrapper and self._options.replaces(module)):
                self._copies[HEAD_BIAS if part == "bias" else table or ""] = stored
                self.whole.add(table or owner)
            else:
                self._frozen[HEAD_BIAS if part == "bias" else owner] = stored
        self._tie_rows(inputs_rows)

    def _tie_rows(self, inputs_rows: Optional[Tuple[List[int], str]]) -> None:
        """As PEFT does, pass the input's rows on to tied modules, unless any lists other ids."""
        base, first = self.base, self.base.family.tables[0]
        if inputs_rows and all(ids == inputs_rows[0] for ids, _ in self._rows.values()):
            for table, owner in base.tables.items():
                # Transformers 5 tells PEFT that a T5's head is tied, even if it is not.
                if owner == first or (table == HEAD and base.family.name == T5.name):
                    self._rows.setdefault(table, inputs_rows)

    def _token_ids(self, module: str, stored: str) -> List[int]:
        ids, shape = self._options.token_ids(module), self._file.shapes[stored]
        if shape != (len(ids), self.base.hidden_size):
            raise InputError(
                f"{self._name} stores {stored} with shape {shape}, but its {FILE} lists "
                f"{len(ids)} trainable_token_indices there, of width {self.base.hidden_size}."
            )
        return ids

    def _count_rows(self) -> int:
        """Return the size of the stored tables, or else the least that holds the stored rows."""
        stored = [*self._copies.items(), *self._frozen.items()]
        shapes = {name: self._file.shapes[name] for _, name in stored}
        needed = max(self.tokens, default=-1) + 1
        rows = next(iter(shapes.values()), None) or (max(self.base.vocab_size, needed),)
        for table, name in stored:
            expected = (rows[0],) if table == HEAD_BIAS else (rows[0], self.base.hidden_size)
            if shapes[name] != expected or rows[0] < max(needed, 1):
                raise InputError(
                    f"{self._name} stores {name} with shape {shapes[name]}, which does not fit "
                    "its base or its other tensors. Give the model that it was trained on as "
                    "--base_model."
                )
        if not stored and not self.tokens.issuperset(range(self.base.vocab_size, rows[0])):
            raise InputError(
                f"{self._name} has a row for token {needed - 1}, but its base has only "
                f"{self.base.vocab_size}, and it lacks some of those between. Give the model that "
                "it was trained on as --base_model."
            )
        return rows[0]


def input_module(config: ModelConfig) -> str:
    """Return the module of Transformers' `get_input_embeddings`, from which PEFT ties others."""
    family, first = config.family, config.family.tables[0]
    stored = config.stored(first).names[0].rpartition(".")[0]
    return family.module_using(first) if family.name == MARIAN.name else stored


def read_finite(adapter: str, file: TensorFile, stored_name: str) -> torch.Tensor:
    tensor = file.read(stored_name)
    if not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise InputError(
            f"{adapter} stores {stored_name} with values that are not finite "
            "floating-point numbers. If its training diverged, use an earlier checkpoint."
        )
    return tensor.float()
