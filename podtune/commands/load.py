"""`podtune.load`: a model that stays on its device, for a Python program to use."""

import functools
from typing import TYPE_CHECKING, Any, Mapping, Optional

from podtune.commands.from_python import guard_methods
from podtune.distributed.launcher import needs_launch
from podtune.errors import InputError
from podtune.settings import GenerateSettings, PathLike, resolve

if TYPE_CHECKING:
    from podtune.commands.generate import Model


def load_from_python(
    model: Optional[PathLike], config: Optional[PathLike], keywords: Mapping[str, Any]
) -> "Model":
    for name in ("prompt", "prompts", "prompt_format", "json"):
        if name in keywords:
            raise InputError(f"load takes no {name}. Pass prompts to the model's generate method.")
    named = {} if model is None else {"model": model}
    is_fresh = keywords.get("seed", 0) is None
    given = {name: value for name, value in keywords.items() if name != "seed" or not is_fresh}
    settings = resolve(GenerateSettings, config, **named, **given)
    is_spread = needs_launch(settings.layout)
    from podtune.commands.generate import load_model  # Imports PyTorch.
    from podtune.generation.driven import load_in_workers
    from podtune.generation.engine import Engine

    load_engine = functools.partial(load_in_workers, settings) if is_spread else Engine.load
    loaded = load_model(settings, is_fresh, load_engine)
    guard_methods(type(loaded))
    return loaded
