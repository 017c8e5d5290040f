"""Read and write adapters in PEFT's format, and choose the LoRA that a run trains."""

import hashlib
import json
import math
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Tuple

import torch
from safetensors.torch import save_file

from modelling import LoRA, ModelConfig, adapter_shapes, checkpoint_shapes
from modelling.families.family import HEAD
from modelling.families.gpt2 import GPT2
from modelling.families.t5 import T5
from podtune.console import warn
from podtune.errors import InputError
from podtune.model_files import tiny
from podtune.model_files.adapter_options import FILE, AdapterOptions, ends_with_any
from podtune.model_files.adapter_tables import AdapterTables
from podtune.model_files.merging import Merger
from podtune.model_files.peft_layout import PeftLayout
from podtune.model_files.record import read_record
from podtune.model_files.repository import Repository
from podtune.model_files.tensor_files import PickleFile, TensorFile, open_safetensors

TENSORS = "adapter_model.safetensors"
_FORMATS: Dict[str, Callable[[Path], TensorFile]] = {
    TENSORS: open_safetensors,
    "adapter_model.bin": PickleFile,
}


class Adapter:
    """An adapter's folder or Hub repository. Its tensors are read only on demand."""

    tables: AdapterTables  # Set by `over`.

    def __init__(self, repository: Repository, base_model: Optional[str]) -> None:
        self.repository, self.name = repository, repository.name
        self.options = AdapterOptions(self.name, repository.read_json(FILE) or {})
        self.record = read_record(repository)
        self._is_base_given = base_model is not None
        # As in Transformers, a model that lies beside its adapter is the base.
        is_beside = repository.is_folder and repository.has("config.json")
        base = base_model or (self.name if is_beside else self.options.base)
        if base is None:
            raise InputError(f"The {FILE} of {self.name} names no base model. Give --base_model.")
        self.base = base
        # A built-in model never changes, but its weights' last bits vary with the processor.
        self._is_base_built_in = base == self.options.base and tiny.is_built_in(base)

    def over(self, hf_config: Dict[str, Any]) -> Dict[str, Any]:
        """Take the base's config, and return that of the model which the two make together."""
        try:
            base = ModelConfig.from_hf(hf_config)
        except (ValueError, TypeError, ZeroDivisionError):  # It is refused later, with the reason.
            return hf_config
        self.tables = AdapterTables(self.name, self.options, self._tensors, base)
        return self.tables.applied_to(hf_config)

    def merger(self, config: ModelConfig) -> Merger:
        return Merger(self.name, self.base, self.options, self._tensors, config, self.tables)

    def fingerprint(self) -> str:
        total = hashlib.sha256()
        for name in sorted(self._tensors.shapes):
            total.update(self._tensors.read(name).float().contiguous().numpy().data)
        return total.hexdigest()

    def require_own_base(self, fingerprint: Callable[[], str]) -> None:
        """Raise if the base's weights differ from those recorded, or warn if the user chose it."""
        expected = self.record.base_fingerprint
        if expected is None or self._is_base_built_in or fingerprint() == expected:
            return
        fact = f"{self.base} has other weights than those that {self.name} was trained on."
        if not self._is_base_given:
            raise InputError(
                f"{fact} Give the original as --base_model, or to use these all the same, "
                f"--base_model {self.base}."
            )
        warn(fact)

    @cached_property
    def _tensors(self) -> TensorFile:
        for file, open_file in _FORMATS.items():
            path = self.repository.find(file)
            if path:
                return open_file(path)
        raise self.repository.lacks("adapter weights", f"Expected {' or '.join(_FORMATS)}.")


def peft_config(
    config: ModelConfig, modules: List[str], base: Tuple[str, Optional[str]]
) -> Dict[str, Any]:
    """Return an adapter config for PEFT. `base` is a name and a revision."""
    assert config.lora is not None
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if config.encoder else "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "r": config.lora.rank,
        "lora_alpha": int(config.lora.alpha) if config.lora.alpha % 1 == 0 else config.lora.alpha,
        "lora_dropout": config.lora.dropout,
        "target_modules": target_names(config, modules),
        "fan_in_fan_out": config.family is GPT2,
        "bias": "none",
        "inference_mode": True,
        **PeftLayout(config).options(),
    }


def write_adapter_files(
    folder: Path, options: Dict[str, Any], stored: Dict[str, torch.Tensor]
) -> None:
    (folder / FILE).write_text(json.dumps(options, indent=2) + "\n")
    save_file(stored, str(folder / TENSORS), metadata={"format": "pt"})
    shutil.copymode(folder / FILE, folder / TENSORS)  # safetensors makes its files private.


def target_names(config: ModelConfig, modules: Iterable[str]) -> List[str]:
    """Return the shortest suffixes with which PEFT finds these modules, and no others."""
    wanted = set(modules)
    others = {name.rpartition(".")[0] for name in checkpoint_shapes(config)} - wanted

    def shortest(module: str) -> str:
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next(e for e in endings if not any(ends_with_any(other, [e]) for other in others))

    return sorted(set(map(shortest, wanted)))


class LoRAFlags(NamedTuple):
    """The `--lora_*` flags. An `alpha` of None and empty `targets` mean the defaults."""

    rank: int
    alpha: Optional[float] = None
    targets: Tuple[str, ...] = ()
    dropout: float = 0.0


def with_lora(flags: LoRAFlags, config: ModelConfig) -> ModelConfig:
    """Add a new LoRA to a config."""
    lora = LoRA(flags.rank, flags.alpha or 2.0 * flags.rank, flags.targets, flags.dropout)
    try:
        config = replace(config, lora=lora)
        adapter_shapes(config)
    except ValueError as error:
        raise InputError(f"--lora_targets: {error}") from None
    return config


def with_tokens(config: ModelConfig, ids: Iterable[int], base_rows: int) -> ModelConfig:
    """Let a config's LoRA train these tokens' rows too, on a base that has so many."""
    assert config.lora
    lora = replace(config.lora, tokens=tuple(sorted({*config.lora.tokens, *ids})))
    has_own_head = config.family.name == T5.name and not config.tied_head
    if has_own_head and config.vocab_size > base_rows and not config.trains(HEAD):
        # Transformers 5 loses that head when it resizes a T5, so the adapter must bring one.
        lora = replace(lora, targets=(*lora.targets, "lm_head"))
    return replace(config, lora=lora)


def continued_lora(flags: LoRAFlags, adapter: Adapter, config: ModelConfig) -> ModelConfig:
    """Add an existing adapter's LoRA to a config, and raise if the flags disagree with it.

    A second adapter on top of the first would have a base that nothing else could load.
    """
    start_anew = (
        f"To train a new adapter on top, first merge this one: podtune convert --model "
        f"{adapter.name} --output FOLDER."
    )
    own = own_lora(adapter, config, flags.dropout)
    if own is None or own.lora is None:
        raise InputError(
            f"{adapter.name} can be run, but not trained further: podtune trains plain LoRA, of "
            f"one rank and alpha, on the same linears of every block. {start_anew}"
        )
    lora = own.lora
    differs = {
        f"--lora_rank {lora.rank}": flags.rank != lora.rank,
        f"--lora_alpha {lora.alpha:g}": flags.alpha
        and not math.isclose(flags.alpha, lora.alpha, rel_tol=1e-5),
        f"--lora_targets {','.join(lora.targets)}": flags.targets
        and _trained(with_lora(flags, config)) != _trained(own),
    }
    if any(differs.values()):
        needed = " ".join(flag for flag in differs if differs[flag])
        raise InputError(
            f"To go on training the adapter {adapter.name}, give {needed}. {start_anew}"
        )
    return own


def adapted_modules(config: ModelConfig) -> List[str]:
    return sorted(
        {name.partition(".lora_")[0] for name in adapter_shapes(config) if ".lora_" in name}
    )


def _trained(config: ModelConfig) -> Tuple[List[str], List[str]]:
    return adapted_modules(config), list(filter(config.trains, config.tables))


def own_lora(adapter: Adapter, config: ModelConfig, dropout: float) -> Optional[ModelConfig]:
    """Add the adapter's LoRA to a config, or return None if our layers cannot express it."""
    modules, options = sorted(adapter.merger(config).plain_modules() or []), adapter.options
    kinds = {(options.rank(module), float(options.alpha(module))) for module in modules}
    tables = adapter.tables
    whole = [config.family.module_using(table) for table in sorted(tables.whole)]
    # PEFT would tie the rows that we wrote for tables which the base ties.
    is_parted = config.tables != tables.base.tables and len(whole) < len(config.tables)
    if len(kinds) == 1 and not is_parted:
        with suppress(ValueError):
            tokens = tables.tokens.union(range(tables.base.vocab_size, tables.vocab_size))
            targets = (*target_names(config, modules), *whole)
            lora = LoRA(*kinds.pop(), targets, dropout, tuple(sorted(tokens)))
            own = replace(config, lora=lora)
            return own if adapted_modules(own) == modules else None
    return None
