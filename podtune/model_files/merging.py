"""Match an adapter's tensors against a model's, and merge them in float32."""

import re
from dataclasses import replace
from typing import Dict, List, NoReturn, Optional, Tuple

import torch

from modelling import ModelConfig, checkpoint_shapes
from modelling.families.family import HEAD_BIAS
from modelling.families.gpt2 import GPT2
from podtune.errors import InputError
from podtune.model_files.adapter_options import FILE, AdapterOptions
from podtune.model_files.adapter_tables import PREFIX, AdapterTables, read_finite
from podtune.model_files.new_rows import table_names
from podtune.model_files.tensor_files import Shape, TensorFile
from podtune.model_files.weights import TensorNames, list_some

_A, _B, _B_BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias"
_TABLE_A, _TABLE_B, _MAGNITUDE = "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"
_STORED_NAME = re.compile(r"(.+?)(?:\.base_layer)?\.(lora_.+|weight|bias)")


class Merger:
    """Checks every name and shape at once, and then reads only what each merge needs."""

    def __init__(
        self,
        name: str,
        base: str,
        options: AdapterOptions,
        file: TensorFile,
        config: ModelConfig,
        tables: Optional[AdapterTables] = None,
    ) -> None:
        """Without `tables`, the base has the config's ties and vocabulary."""
        self._tables = tables = tables or AdapterTables(name, options, file, config)
        self._table_names = table_names(config)
        if config.head_bias:
            self._table_names[config.stored(HEAD_BIAS).names[0]] = HEAD_BIAS
        try:
            config = replace(config, vocab_size=tables.vocab_size, lora=None)
        except ValueError as error:
            raise InputError(f"The tables of {name} are too small for {base}. {error}") from None
        self._name, self._base, self._options, self._file = name, base, options, file
        self._config, self._names, self._shapes = (
            config,
            TensorNames(config),
            checkpoint_shapes(config),
        )
        #: For each adapted weight of the model: its module, and the stored name of each part.
        self._adapted: Dict[str, Tuple[str, Dict[str, str]]] = {}
        self._replaced: Dict[str, str] = {}
        self._classify_tensors()
        self._require_targets()
        for weight in self._adapted:
            self._check_parts(weight)

    def merge(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of the base model with the adapter applied."""
        rows = self._shapes[name][0]
        if len(tensor) > rows:  # The run adds tokens that the adapter lacks.
            return torch.cat([self.merge(name, tensor[:rows]), tensor[rows:].float()])
        if name in self._table_names:
            tensor = self._tables.merge(self._table_names[name], tensor)
        tensor = self._read(self._replaced[name]) if name in self._replaced else tensor.float()
        weight = name[: -len("bias")] + "weight" if name.endswith(".bias") else name
        if weight not in self._adapted:
            return tensor
        module, parts = self._adapted[weight]
        scale = self._options.alpha(module) / self._options.rank(module)
        if name != weight:
            return tensor + scale * self._read(parts[_B_BIAS]) if _B_BIAS in parts else tensor
        a, b = (self._read(parts[part]) for part in _factors(parts))
        is_transposed = self._is_transposed(weight)
        merged = torch.addmm(tensor, *((a.T, b.T) if is_transposed else (b, a)), alpha=scale)
        if _MAGNITUDE in parts:
            norms = merged.norm(dim=0 if is_transposed else 1, keepdim=True)
            merged *= self._read(parts[_MAGNITUDE]).view_as(norms) / norms
        return merged

    def merge_tables(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Like `merge`, but leave all besides the embeddings and the head as they are."""
        return self.merge(name, tensor) if name in self._table_names else tensor

    def plain_modules(self) -> Optional[List[str]]:
        """Return the adapted linears, or None unless all but the tables is plain LoRA."""
        is_plain = all(parts.keys() == {_A, _B} for _, parts in self._adapted.values())
        if self._replaced or not is_plain or self._adapted.keys() & self._table_names:
            return None
        return [weight[: -len(".weight")] for weight in self._adapted]

    def factor(self, name: str) -> torch.Tensor:
        """Read a LoRA matrix by its name in `adapter_shapes`."""
        module, _, part = name.partition(".lora_")
        return self._read(self._adapted[f"{module}.weight"][1][f"lora_{part}"])

    def _read(self, stored_name: str) -> torch.Tensor:
        return read_finite(self._name, self._file, stored_name)

    def _classify_tensors(self) -> None:
        unexpected = []
        for stored_name in self._file.shapes:
            if stored_name in self._tables.claimed:
                continue
            short = stored_name[len(PREFIX) :] if stored_name.startswith(PREFIX) else stored_name
            found = _STORED_NAME.fullmatch(short)
            module, part = found.groups() if found else (short, "")
            is_factor = part.startswith("lora_")
            name = self._names.find(f"{module}.{'weight' if is_factor else part}")
            if name is None:
                unexpected += [] if self._names.is_stale(short) else [short]
            elif self._names.is_shared(name):
                raise InputError(
                    f"{self._name} has {module} in its target_modules, but {self._base} shares "
                    "that weight between its encoder and its decoder. That is not implemented."
                )
            elif is_factor:
                part = _MAGNITUDE if part.startswith(_MAGNITUDE) else part  # Spelt in two ways.
                self._adapted.setdefault(name, (module, {}))[1][part] = stored_name
            else:
                self._require_shape(stored_name, self._shapes[name])
                self._replaced[name] = stored_name
        if unexpected:
            self._refuse(f"the model has no place for {list_some(unexpected)}")
        if not self._adapted:
            raise InputError(f"{self._name} holds no LoRA tensors. Save the adapter again.")

    def _require_targets(self) -> None:
        """Raise if the tensors and the target_modules disagree, which PEFT would ignore."""
        missing = []
        for name, shape in self._shapes.items():
            module = name.rpartition(".")[0]
            is_in_block = any(part.isdigit() for part in module.split("."))
            is_linear = len(shape) == 2 and not module.endswith("relative_attention_bias")
            if name in self._adapted:
                spellings = (module, self._adapted[name][0])
                if all(self._options.targets(m, is_in_block) is False for m in spellings):
                    raise InputError(
                        f"{self._name} has tensors for {module}, which the target_modules in its "
                        f"{FILE} leave out. Use the {FILE} that was saved with these tensors."
                    )
            elif is_linear and is_in_block and self._options.targets(module, True):
                missing.append(module)
        if missing:
            self._refuse(f"it targets {list_some(missing)}, but has no tensors there")

    def _check_parts(self, weight: str) -> None:
        module, parts = self._adapted[weight]
        shape, rank = self._shapes[weight], self._options.rank(module)
        if len(shape) != 2:
            self._refuse(f"{module} is not a linear or an embedding")
        outputs, inputs = shape[::-1] if self._is_transposed(weight) else shape
        expected: Dict[str, Shape] = dict(zip(_factors(parts), [(rank, inputs), (outputs, rank)]))
        if self._options.is_dora:
            expected[_MAGNITUDE] = (outputs,)
        if _B_BIAS in parts:
            if weight[: -len("weight")] + "bias" not in self._shapes:
                raise InputError(
                    f"{self._name} sets lora_bias, but in {self._base}, {module} has no bias to "
                    "merge it into. That is not implemented."
                )
            expected[_B_BIAS] = (outputs,)
        if parts.keys() != expected.keys():
            raise InputError(
                f"{self._name} stores {', '.join(sorted(parts))} for {module}, but its {FILE} "
                f"calls for {', '.join(sorted(expected))}."
            )
        for part, stored_name in parts.items():
            self._require_shape(stored_name, expected[part], f" and a rank of {rank}")

    def _is_transposed(self, weight: str) -> bool:
        """Return whether a weight is stored (in, out). As in PEFT, fan_in_fan_out is ignored."""
        family = self._config.family
        return _TABLE_A in self._adapted[weight][1] or (family is GPT2 and weight != family.head)

    def _require_shape(self, stored_name: str, shape: Shape, given: str = "") -> None:
        found = self._file.shapes[stored_name]
        if found != shape:
            self._refuse(f"{stored_name} has shape {found}, but that model{given} gives {shape}")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The adapter {self._name} does not fit {self._base}: {reason}. "
            "Give the model that it was trained on as --base_model."
        )


def _factors(parts: Dict[str, str]) -> Tuple[str, str]:
    return (_TABLE_A, _TABLE_B) if _TABLE_A in parts else (_A, _B)
