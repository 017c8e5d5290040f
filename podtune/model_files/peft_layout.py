"""Lay out what LoRA has trained as PEFT's options and tensors."""

from typing import Any, Dict, List, Mapping

import torch

from modelling import ModelConfig, trained_shapes
from modelling.lora import TOKEN_ROWS
from podtune.model_files.adapter_tables import PREFIX, input_module
from podtune.model_files.new_rows import table_names
from podtune.model_files.tensor_files import TensorFile
from podtune.model_files.weights import Reader


class PeftLayout:
    """We hold a tied table once. PEFT wants it under the name of each module that uses it."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.lora
        self._shapes = trained_shapes(config)
        is_one_table = len(table_names(config)) == 1
        # With an encoder, PEFT's tying of whole tables would make the embeddings into linears.
        self._ties = is_one_table and not config.encoder
        #: PEFT's names for each of our tensors that is not a block's.
        self._names: Dict[str, List[str]] = {}
        self._saved: List[str] = []
        self._tokens: Dict[str, List[int]] = {}
        for name, owner in table_names(config).items():
            own, rows = name.rpartition(".")[0], name[: -len("weight")] + TOKEN_ROWS
            users = [config.family.module_using(t) for t, o in config.tables.items() if o == owner]
            modules = list(dict.fromkeys([own] * (len(users) > 1) + users))
            if config.trains(owner):
                self._names[name] = [f"{module}.weight" for module in modules]
                self._saved += modules
            elif config.lora.tokens:
                modules = [input_module(config)] if is_one_table else modules
                self._names[rows] = [f"{module}.{TOKEN_ROWS}" for module in modules]
                self._tokens.update({module: list(config.lora.tokens) for module in modules})
        if 1 < len(table_names(config)) < len(config.tables) and len(self._tokens) > 1:
            # PEFT takes a T5's own head to be tied too, unless one list of ids is different.
            list(self._tokens.values())[-1].append(config.lora.tokens[-1])

    def options(self) -> Dict[str, Any]:
        """Return the entries of the adapter's config. Plain LoRA has none, to suit old PEFTs."""
        options = {
            "modules_to_save": self._saved,
            "ensure_weight_tying": bool(self._saved) and self._ties,
            "trainable_token_indices": self._tokens,
        }
        return {key: value for key, value in options.items() if value}

    def tensors(self, trained: Mapping[str, torch.Tensor]) -> Dict[str, torch.Tensor]:
        stored = {}
        for own, tensor in trained.items():
            for number, name in enumerate(self._names.get(own, [own])):
                ids = self._tokens.get(name[: -len(TOKEN_ROWS) - 1], [])
                repeats = name.endswith(TOKEN_ROWS) and len(ids) > len(tensor)
                copy = tensor.clone() if number else tensor  # safetensors shares nothing.
                stored[PREFIX + name] = torch.cat([tensor, tensor[-1:]]) if repeats else copy
        return stored

    def reader(self, file: TensorFile) -> Reader:
        """Return a reader of our tensors, from a file that holds the result of `tensors`."""
        names, shapes = self._names, self._shapes
        return lambda own: file.read(PREFIX + names.get(own, [own])[0])[: shapes[own][0]]
