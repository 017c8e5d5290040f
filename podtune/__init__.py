"""Fine-tune and run GPT-J-class language models with tensor parallelism.

`finetune`, `evaluate`, `compare`, `plan`, `verify` and `convert` do what the commands of those
names do, and `load` gives a model that generates. Their keywords are the commands' flags. Where a
command would exit, they raise `InputError` or `RunError`. The names in `__all__` are the whole
public interface.
"""

# ruff: noqa: E402  # Under poprun, these modules import popdist, which needs the activation.

from typing import TYPE_CHECKING, Any, List

import popxl_torch
from podtune import threads as _threads

popxl_torch.activate()
_threads.let_waiting_threads_sleep()

from podtune.api import compare, convert, evaluate, finetune, load, plan, verify
from podtune.errors import InputError, RunError
from podtune.results import Comparison, Evaluation, Run

if TYPE_CHECKING:
    from podtune.generation.model import Model, Result

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Evaluation",
    "InputError",
    "Model",
    "Result",
    "Run",
    "RunError",
    "__version__",
    "compare",
    "convert",
    "evaluate",
    "finetune",
    "load",
    "plan",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("Model", "Result"):  # On first use, so that `--help` need not wait for PyTorch.
        from podtune.generation import model

        return getattr(model, name)
    raise AttributeError(f"module 'podtune' has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
