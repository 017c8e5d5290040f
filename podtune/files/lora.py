"""The LoRA that a run trains: a new one from its settings, or the one in its `--model`."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import List, Optional

from modelling import LoRA, ModelConfig, adapter_shapes
from podtune.errors import InputError
from podtune.files.adapter import Adapter, target_names
from podtune.settings import FinetuneSettings


def with_lora(settings: FinetuneSettings, config: ModelConfig) -> ModelConfig:
    alpha = settings.lora_alpha or 2.0 * settings.lora_rank
    lora = LoRA(settings.lora_rank, alpha, settings.lora_targets, settings.lora_dropout)
    try:
        config = replace(config, lora=lora)
        adapter_shapes(config)
    except ValueError as error:
        raise InputError(f"--lora_targets: {error}") from None
    return config


def continued_lora(
    settings: FinetuneSettings, adapter: Adapter, config: ModelConfig
) -> ModelConfig:
    """A second adapter on top of the first would have a base that nothing else could load."""
    start_anew = (
        f"To train a new adapter on top, first merge this one: podtune convert --model "
        f"{adapter.name} --output FOLDER."
    )
    own = _own_lora(adapter, config, settings.lora_dropout)
    if own is None or own.lora is None:
        raise InputError(
            f"{adapter.name} can be run, but not trained further: podtune trains plain LoRA, of "
            f"one rank and alpha, on the same linears of every block. {start_anew}"
        )
    lora, modules = own.lora, adapted_modules(own)
    differs = {
        f"--lora_rank {lora.rank}": settings.lora_rank != lora.rank,
        f"--lora_alpha {lora.alpha:g}": settings.lora_alpha
        and not math.isclose(settings.lora_alpha, lora.alpha, rel_tol=1e-5),
        f"--lora_targets {','.join(lora.targets)}": settings.lora_targets
        and adapted_modules(with_lora(settings, config)) != modules,
    }
    if any(differs.values()):
        flags = " ".join(flag for flag in differs if differs[flag])
        raise InputError(
            f"To go on training the adapter {adapter.name}, give {flags}. {start_anew}"
        )
    return own


def adapted_modules(config: ModelConfig) -> List[str]:
    return sorted({name.partition(".lora_")[0] for name in adapter_shapes(config)})


def _own_lora(adapter: Adapter, config: ModelConfig, dropout: float) -> Optional[ModelConfig]:
    """The model with the adapter's own LoRA, if our layers can hold that."""
    modules, options = sorted(adapter.merger(config).plain_modules() or []), adapter.options
    kinds = {(options.rank(module), float(options.alpha(module))) for module in modules}
    if len(kinds) == 1:
        with suppress(ValueError):
            lora = LoRA(*kinds.pop(), tuple(target_names(config, modules)), dropout)
            own = replace(config, lora=lora)
            return own if adapted_modules(own) == modules else None
    return None
