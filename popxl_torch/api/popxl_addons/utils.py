"""Small containers, a timer and name helpers, under the module name that the SDK gives them."""

import collections
import contextlib
import logging
import re
import sys
import time
from typing import (
    Any,
    Dict,
    Hashable,
    Iterable,
    Iterator,
    List,
    MutableMapping,
    Optional,
    TypeVar,
    Union,
)

import numpy as np
import popxl

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@contextlib.contextmanager
def null_context() -> Iterator[None]:
    yield


def suffix_graph_name(name: str, suffix: str) -> str:
    """A name for a graph derived from the named one, without the number that its Ir added."""
    stem = re.sub(r"_subgraph\(\d+\)", "", name)
    return f"{stem}_{suffix}"


def overrides(cls: Any, base_cls: type, method: str) -> bool:
    """Whether a class, or an instance's, has another method of this name than its base has."""
    own = cls if isinstance(cls, type) else type(cls)
    return getattr(own, method, None) is not getattr(base_cls, method, None)


def duplicate_items(iterable: Iterable[Hashable]) -> List[Hashable]:
    """The items that occur more than once, in the order of their first occurrence."""
    return [item for item, count in collections.Counter(iterable).items() if count > 1]


@contextlib.contextmanager
def timer(title: Optional[str] = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Log a block's start and duration, and add the latter to an active Weights & Biases run."""
    title = title or "Timer"
    logging.info("%s started", title)
    start = time.perf_counter()
    yield
    minutes = (time.perf_counter() - start) / 60
    logging.info("%s took %.2f minutes", title, minutes)
    # A run can be active only if the program has imported wandb itself.
    run = getattr(sys.modules.get("wandb"), "run", None)
    if log_to_wandb and run is not None:
        run.summary[f"{title}_mins"] = minutes


class OrderedDict(collections.OrderedDict, MutableMapping[_Key, _Value]):
    """An ordered dictionary whose values can also be reached by position."""

    def idx(self, idx: Union[int, slice]) -> Any:
        return list(self.values())[idx]


class WeightsDict(MutableMapping[popxl.Variable, np.ndarray]):
    """Host data by variable, checked for dtype and shape as it is added."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arrays: Dict[popxl.Variable, np.ndarray] = {}
        self.update(*args, **kwargs)

    def __setitem__(self, variable: popxl.Variable, data: np.ndarray) -> None:
        dtype, shape = np.dtype(variable.dtype.as_numpy()), tuple(variable.shape_on_host)
        if data.dtype != dtype or data.shape != shape:
            advice = " With one group there is no group axis: pass data[0]."
            raise ValueError(
                f"{variable.name} needs {dtype} data of shape {shape}, not {data.dtype} of shape "
                f"{tuple(data.shape)}.{advice if data.shape == (1, *shape) else ''}"
            )
        self._arrays[variable] = data

    def __getitem__(self, variable: popxl.Variable) -> np.ndarray:
        return self._arrays[variable]

    def __delitem__(self, variable: popxl.Variable) -> None:
        del self._arrays[variable]

    def __iter__(self) -> Iterator[popxl.Variable]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
