"""The shapes and types of the arrays that pass between the host and a Session."""

from typing import AbstractSet, Any, Mapping

import numpy as np

from popxl_torch.engine.ir.dtypes import from_host, is_uniform, poison, to_host
from popxl_torch.engine.ir.graph import ProgramError, Shape
from popxl_torch.engine.runtime.executable import Executable

from .streams import Stream
from .tensor import Variable


def require_streams(kind: str, expected: AbstractSet[Stream], given: Mapping[Any, Any]) -> None:
    if given.keys() != expected:
        missing, extra = list(expected - given.keys()), list(given.keys() - expected)
        faults = [f"Add {stream!r} to the {kind}." for stream in missing]
        faults += [f"No op uses {stream!r}, so leave it out of the {kind}." for stream in extra]
        raise ValueError(" ".join(faults))


def blank(shape: Shape, stream: Stream, poisoned: bool) -> np.ndarray:
    array = np.empty(shape, stream.dtype.as_numpy())
    if poisoned:
        array[...] = poison(stream.dtype).item()
    return array


def by_replica(stream: Stream, array: np.ndarray, transfers: int, replicas: int) -> np.ndarray:
    """Return a view of `array` as (transfers, replicas, *stream.shape)."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{stream!r} fills a NumPy array, not a {type(array).__name__}.")
    if array.dtype != stream.dtype.as_numpy():
        raise ProgramError(
            f"{stream!r} was given {array.dtype} data. Streams do not convert, "
            f"so use astype({np.dtype(stream.dtype.as_numpy()).name!r})."
        )
    leading = tuple(count for count in (transfers, replicas) if count > 1)
    expected = leading + stream.shape
    rows = array[:transfers] if transfers > 1 and array.ndim else array
    scalars = rows.shape[: len(leading)] == leading and rows.size == transfers * replicas
    if rows.shape != expected and not (scalars and np.prod(stream.shape) == 1):
        raise ValueError(
            f"{stream!r} needs an array of shape {expected}, not {array.shape}. It has an axis of "
            "transfers and one of replicas, but each is left out when its size is 1."
        )
    return rows.reshape((transfers, replicas, *stream.shape))


def checked(variable: Any, data: Any) -> np.ndarray:
    if not isinstance(variable, Variable):
        raise TypeError(f"Only a variable can be written, not {variable!r}.")
    if _reads_all_replicas(variable):
        raise NotImplementedError(f"{variable!r} is read from all replicas, and cannot be written.")
    if isinstance(data, (bool, int, float)):
        data = variable.dtype.as_numpy()(data)
    if not isinstance(data, (np.ndarray, np.generic)) or data.dtype != variable.dtype.as_numpy():
        given = getattr(data, "dtype", type(data).__name__)
        raise TypeError(f"{variable!r} needs a NumPy array of its own dtype, not {given}.")
    if data.shape != variable.shape_on_host:
        fault = f"{variable!r} needs shape {variable.shape_on_host}, not {data.shape}."
        if data.shape == (1, *variable.shape_on_host):
            fault += " With one group there is no group axis: pass data[0]."
        raise ValueError(fault)
    return np.asarray(data)


def host_copy(variable: Variable) -> np.ndarray:
    """Return the array that downloads fill, with the initial data. A memmap is not copied."""
    initial, grouping = variable._initial, variable.replica_grouping
    if not _reads_all_replicas(variable):
        if is_uniform(initial) and not initial.flat[0]:
            return np.zeros(initial.shape, initial.dtype)  # takes no memory until it is written
        return initial if isinstance(initial, np.memmap) else initial.copy()
    if isinstance(initial, np.memmap):
        raise NotImplementedError(f"The memmap of {variable!r} has no room for all replicas.")
    return initial.reshape((grouping.num_groups, *variable.shape))[grouping.assignment]


def upload(executable: Executable, variable: Variable, array: np.ndarray) -> None:
    grouping = variable._core.grouping
    rows = array if array.ndim > variable.rank else array[None]
    if len(rows) > grouping.count:  # downloaded from all replicas
        rows = rows[[grouping.members(group)[0] for group in range(grouping.count)]]
    executable.write(variable._core, lambda group: from_host(rows[group, ...], variable.dtype))


def download(executable: Executable, variable: Variable) -> np.ndarray:
    grouping = variable._core.grouping
    replicas = list(range(len(grouping.assignment)))
    if not _reads_all_replicas(variable):
        replicas = [replica for replica in replicas if grouping.position(replica) == 0]
    rows = np.stack([to_host(executable.read(variable._core, r), variable.dtype) for r in replicas])
    return rows if len(rows) > 1 else rows[0, ...]


def _reads_all_replicas(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1
