"""Small containers and a timer, under the module name that the SDK gives them."""

import collections
import contextlib
import logging
import sys
import time
from typing import Any, Dict, Iterator, MutableMapping, Optional, Union

import numpy as np
import popxl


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


class OrderedDict(collections.OrderedDict):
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
            raise ValueError(
                f"{variable.name} needs {dtype} data of shape {shape}, "
                f"not {data.dtype} of shape {data.shape}."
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
