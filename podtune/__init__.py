"""Fine-tune and run GPT-J-class language models with tensor parallelism.

`finetune`, `evaluate`, `plan`, `verify` and `convert` do what the commands of those names do, and
`load` gives a model that generates. Their keywords are the commands' flags. Where a command would
exit, they raise `InputError` or `RunError`. The names in `__all__` are the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, List

import popxl_torch
from podtune.errors import InputError, RunError

if TYPE_CHECKING:
    from podtune.api import convert, plan, verify
    from podtune.results import Evaluation
    from podtune.commands.evaluate import evaluate
    from podtune.results import Run
    from podtune.commands.finetune import finetune
    from podtune.generation.continuation import Result
    from podtune.generation.model import Model, load

__version__ = "0.1.0"
__all__ = [
    "Evaluation",
    "InputError",
    "Model",
    "Result",
    "Run",
    "RunError",
    "__version__",
    "convert",
    "evaluate",
    "finetune",
    "load",
    "plan",
    "verify",
]

popxl_torch.activate()

# Imported on first use, so that `podtune --help` need not wait for PyTorch.
_LAZY = {
    "Evaluation": "evaluation.result",
    "Model": "generation.model",
    "Result": "generation.continuation",
    "Run": "finetuning.result",
    "convert": "api",
    "evaluate": "evaluation.run",
    "finetune": "finetuning.run",
    "load": "generation.model",
    "plan": "api",
    "verify": "api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"podtune.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'podtune' has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
