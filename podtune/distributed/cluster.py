"""Connect the processes of a job, and pass values and errors between them, always as JSON."""

import atexit
import json
import os
import socket
import sys
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Callable, Iterator, List, Mapping, Optional, TypeVar

from podtune.console import report_error
from podtune.distributed.lifelines import Lifelines, LostProcessError
from podtune.errors import InputError, RunError
from podtune.place import Layout, Place, find_place

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
_SHARED_ERRORS = (InputError, RunError, OSError)
_NO_TIMEOUT = timedelta(days=14)  # A download takes what it takes. Lifelines notice a death.
_LONGEST_VALUE_SHOWN = 40
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's.
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA out of memory")


class Cluster:
    """Every process must make the same calls in the same order."""

    def __init__(self, place: Place, group: Any = None) -> None:
        self.index, self.count = place.rank, place.processes
        self.local_count = place.local_processes
        self.is_first = place.rank == 0
        self._group = group

    def gather(self, value: Any) -> List[Any]:
        """Return every process's value, which must be one that JSON can hold."""
        if self.count == 1:
            return [value]
        import torch

        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)]))]
        padded = self._all_gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [json.loads(each[:size].numpy().tobytes()) for each, size in zip(padded, sizes)]

    def on_first(self, function: Callable[[], T]) -> T:
        """Run on the first process alone. All get its result, through JSON, or its error."""
        result = self._attempt(function if self.is_first else lambda: None, name_process=False)
        return self.gather(result)[0]

    def on_all(self, function: Callable[[], T]) -> T:
        """Run on every process. Each gets its own result, or all get the error of one."""
        return self._attempt(function, name_process=True)

    def share(self, tensor: "Optional[torch.Tensor]") -> "torch.Tensor":
        """Broadcast the first process's tensor into host memory on the others."""
        if self.count == 1 and tensor is not None:
            return tensor
        import torch

        described = None if tensor is None else [tensor.shape, str(tensor.dtype).split(".")[1]]
        shape, dtype = self.gather(described)[0]
        if tensor is None or not self.is_first:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        with translating_torch_errors():
            torch.distributed.broadcast(data, 0, self._group)
        return tensor

    def require_same(self, fingerprints: Mapping[str, Any]) -> None:
        """Raise on every process if any has other values, naming the keys that differ."""
        first, *others = self.gather(dict(fingerprints))
        differences = []
        for key in {key: None for each in (first, *others) for key in each}:
            odd = {i: each.get(key) for i, each in enumerate(others, 1)}
            odd = {i: value for i, value in odd.items() if value != first.get(key)}
            if odd:
                values = {0: first.get(key), **odd}
                places = ", ".join(f"{_brief(value)} on process {i}" for i, value in values.items())
                differences.append(f"{key} ({places})")
        if differences:
            raise InputError(
                f"The processes differ in {'; '.join(differences)}. "
                "Give every host the same flags, model and data."
            )

    def _attempt(self, function: Callable[[], Any], name_process: bool) -> Any:
        if self.count == 1:
            return function()
        result = own = failure = None
        try:
            result = function()
        except LostProcessError:
            raise
        except _SHARED_ERRORS as error:
            kind = next(i for i, kind in enumerate(_SHARED_ERRORS) if isinstance(error, kind))
            own, failure = error, [kind, str(error)]
        failures = self.gather(failure)
        for index, each in enumerate(failures):
            if each is not None:
                kind, message = each
                if name_process and failures.count(each) < self.count:
                    message = f"Process {index}: {message}"
                raise _SHARED_ERRORS[kind](message) from own
        return result

    def _all_gather(self, tensor: "torch.Tensor") -> "List[torch.Tensor]":
        import torch

        gathered = [torch.empty_like(tensor) for _ in range(self.count)]
        with translating_torch_errors():
            torch.distributed.all_gather(gathered, tensor, self._group)
        return gathered


def _brief(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= _LONGEST_VALUE_SHOWN else f"{text[:_LONGEST_VALUE_SHOWN]}..."


def _exit_now(error: LostProcessError) -> None:
    """Exit at once: nothing else frees a main thread that waits for a vanished host."""
    report_error(str(error))
    os._exit(1)


_lifelines: Optional[Lifelines] = None
_joined: Optional[Cluster] = None


def join(layout: Layout, give_up: Callable[[LostProcessError], None] = _exit_now) -> Cluster:
    """Connect the processes that a launcher started, the first time that it is called.

    `give_up` must end this process. It is called if another dies, and this one does not notice.
    """
    global _joined
    place = find_place()
    if place.launcher and layout.instances not in (None, place.local_processes):
        raise InputError(
            f"--instances is {layout.instances}, but {place.launcher} started "
            f"{place.local_processes} on this host. Leave --instances out."
        )
    if place.processes == 1:
        return Cluster(place)
    if _joined is None:
        _joined = _connect(place, layout, give_up)
    _require_own_gpus(_joined, place, count_gpus(layout.device))
    _joined.on_all(lambda: _require_even_shares(layout, place.processes))
    return _joined


def count_gpus(device: str) -> int:
    """Count the GPUs that `--device` may use. Without a driver, this does not import PyTorch."""
    may_have_some = "torch" in sys.modules or any(map(os.path.exists, _GPU_DRIVERS))
    if device not in ("auto", "cuda") or not may_have_some:
        return 0
    import torch

    return torch.cuda.device_count()


def default_instances(layout: Layout, gpus: int) -> int:
    """Return the most processes that have a GPU each and share the replicas evenly."""
    return max(count for count in range(1, max(gpus, 1) + 1) if layout.replicas % count == 0)


def require_fit(layout: Layout, processes: int, local_processes: int) -> None:
    """Raise unless the processes have a GPU each, if they use GPUs, and equally many replicas."""
    gpus = count_gpus(layout.device) if local_processes > 1 else 0
    if 0 < gpus < local_processes:
        raise _too_few_gpus(gpus, local_processes)
    _require_even_shares(layout, processes)


def _require_own_gpus(cluster: Cluster, place: Place, visible: int) -> None:
    """Raise if processes share a GPU. How many each one sees does not tell."""
    taken = cluster.gather([socket.gethostname(), _gpu_name(place.gpu(visible))] if visible else [])
    for host in dict.fromkeys(each[0] for each in taken if each):
        names = [each[1] for each in taken if each[:1] == [host]]
        if len(set(names)) < len(names):
            raise _too_few_gpus(len(set(names)), len(names))


def _gpu_name(index: int) -> str:
    import torch

    # PyTorch 2.4 gives no UUID. An index can mean another GPU in each of Slurm's tasks.
    guess = [index, *map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "SLURM_LOCALID", "GROUP_RANK"))]
    return str(getattr(torch.cuda.get_device_properties(index), "uuid", guess))


def _too_few_gpus(gpus: int, processes: int) -> InputError:
    return InputError(
        f"Each process needs a GPU, and this host has {gpus} for {processes}. Lower --instances "
        f"(with torchrun, --nproc-per-node) to {gpus}, or use --device cpu."
    )


def _require_even_shares(layout: Layout, processes: int) -> None:
    if layout.replicas % processes:
        raise InputError(
            f"{processes} processes cannot share the replicas of --tp {layout.tp} and --dp "
            f"{layout.dp} evenly. Make tp x dp a multiple of {processes}, or start a number of "
            f"processes that divides {layout.replicas}."
        )


def _connect(place: Place, layout: Layout, give_up: Callable[[LostProcessError], None]) -> Cluster:
    global _lifelines
    import torch
    import torch.distributed as dist

    from podtune.distributed.rendezvous import TIME_TO_ARRIVE, open_store

    gpus = count_gpus(layout.device)
    if gpus:
        torch.cuda.set_device(place.gpu(gpus))  # Or every process would take memory on the first.
    _lifelines = Lifelines(give_up)
    try:
        store, first_host = open_store(place)
        _lifelines.connect(place, store, first_host, TIME_TO_ARRIVE.total_seconds())
        if not dist.is_initialized():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if gpus else "gloo",
                store=store,
                rank=place.rank,
                world_size=place.processes,
                timeout=_NO_TIMEOUT,
            )
        group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise RunError(
            f"The {place.processes} processes could not connect: {cause}. Check that each one "
            "started, and that GLOO_SOCKET_IFNAME names an interface that reaches the others."
        ) from None
    atexit.register(_leave)
    return Cluster(place, group)


def _leave() -> None:
    import torch.distributed as dist

    if _lifelines is not None:
        _lifelines.say_goodbye()
    if _joined is not None:
        _joined._group = None  # A group that outlives the interpreter can abort the process.
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def translating_torch_errors() -> Iterator[None]:
    """Turn PyTorch's RuntimeErrors into a LostProcessError or a MemoryError."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        loss = _lifelines and isinstance(error, RuntimeError) and _lifelines.first_loss(patience=3)
        if loss:
            raise loss from error
        if _lifelines and not isinstance(error, OSError):
            _lifelines.has_crashed = True
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            raise MemoryError(str(error)) from error
        raise
