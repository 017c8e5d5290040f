"""Fine-tune and run GPT-J-class language models with tensor parallelism."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, List

import popxl_torch
from podtune.errors import InputError, RunError

if TYPE_CHECKING:
    from podtune.finetuning.run import finetune
    from podtune.generation.model import load

__version__ = "0.1.0"
__all__ = ["InputError", "RunError", "__version__", "finetune", "load"]

popxl_torch.activate()

# Imported on first use, so that `podtune --help` need not wait for PyTorch.
_LAZY = {"finetune": "podtune.finetuning.run", "load": "podtune.generation.model"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'podtune' has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*globals(), *__all__})
