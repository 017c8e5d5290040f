"""Run inside someone's program: apart from its global state, and with messages in its terms."""

import functools
import inspect
import os
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Callable, Generator, Iterator, TypeVar, cast

from podtune.console import wording
from podtune.errors import InputError, RunError
from podtune.settings.spelling import as_keywords

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Transformers' late imports, matplotlib's style and the progress bar are not for several threads.
_one_job = threading.RLock()


def python_function(function: _Function) -> _Function:
    """Decorate a function that runs a job. Threads take turns at these."""
    return _guarded(function, takes_turns=True)


def guard_methods(cls: type) -> None:
    """Do the same for every public method of a class, except that they wait for no job."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and not hasattr(method, "_is_guarded"):
            setattr(cls, name, _guarded(method, takes_turns=False))


def _guarded(function: _Function, takes_turns: bool) -> _Function:
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = {
            name: os.fsdecode(value)
            for name, value in (*zip(names, arguments), *keywords.items())
            if isinstance(value, (str, os.PathLike))
        }
        respell = functools.partial(as_keywords, given=given)
        try:
            with ExitStack() as stack:
                stack.callback(wording.reset, wording.set(respell))
                if takes_turns:
                    stack.enter_context(_one_job)
                if "torch" in sys.modules:  # Or else nobody has changed it, and it can load late.
                    stack.enter_context(_numerical_defaults())
                result = function(*arguments, **keywords)
            return _guarded_items(result) if inspect.isgenerator(result) else result
        except (InputError, RunError) as error:
            error.args = (respell(str(error)),)
            raise
        except KeyboardInterrupt as stop:
            # IPython shows these lines in place of a traceback. It also keeps the last exception,
            # whose frames would hold the model's memory.
            vars(stop)["_render_traceback_"] = ["Interrupted."].copy
            stop.__context__ = None
            raise stop.with_traceback(None) from None

    vars(call)["_is_guarded"] = True
    return cast(_Function, call)


def _guarded_items(items: Generator[Any, Any, Any]) -> Iterator[Any]:
    """Guard the work on each item, but not what the caller does between two of them."""
    advance = _guarded(lambda: next(items, None), takes_turns=False)
    with closing(items):
        yield from iter(advance, None)


@contextmanager
def _numerical_defaults() -> Iterator[None]:
    """Set aside the caller's modes of PyTorch and NumPy."""
    import numpy as np
    import torch

    with ExitStack() as stack:
        stack.enter_context(_float32_by_default)
        stack.enter_context(torch.inference_mode(False))  # This enables gradients too.
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if not torch.empty(0).is_cpu:  # Only then, since the mode slows every op.
            stack.enter_context(torch.device("cpu"))
        yield


class _Float32ByDefault:
    """All threads share the default dtype, so the last call to end puts the caller's back."""

    def __init__(self) -> None:
        self._lock, self._calls = threading.Lock(), 0
        self._displaced: Any = None

    def __enter__(self) -> None:
        import torch

        with self._lock:
            self._calls += 1
            if torch.get_default_dtype() != torch.float32:
                self._displaced = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *_: object) -> None:
        import torch

        with self._lock:
            self._calls -= 1
            if self._displaced and not self._calls:
                torch.set_default_dtype(self._displaced)
                self._displaced = None


_float32_by_default = _Float32ByDefault()
