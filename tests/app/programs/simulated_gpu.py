"""Stand-ins for a GPU: `meta` with a log of its ops, and graphs that replay PyTorch's CPU ops."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from popxl_torch.engine.backends.cuda.capture import Recorder
from popxl_torch.engine.backends.protocol import Backend, Kernel
from popxl_torch.engine.ops.cache import PAGED_ATTENTION, WRITE_PAGES
from popxl_torch.engine.runtime import executable

aten = torch.ops.aten


def tensors_in(*items):
    return [t for t in tree_leaves(items) if torch.is_tensor(t)]


class Trace(TorchDispatchMode):
    """Logs products, and each copy to or from `meta`: its direction, size and `non_blocking`."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.inf  # `meta` has no values, and this one differs from nothing.
        if func is aten.copy_.default and args[0].device != args[1].device:
            self._note_copy(args[1], args[2:] == (True,))
            return args[0]
        if func is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self._note_copy(args[0], kwargs.get("non_blocking", False))
            return torch.ones(args[0].shape, dtype=args[0].dtype, device=kwargs["device"])
        if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            self.log.append(("product",))
        return func(*args, **kwargs)

    def _note_copy(self, source, non_blocking):
        is_aside = torch.cpu.current_stream() is not torch.cpu._default_cpu_stream
        direction = "down" if source.is_meta else "ahead" if is_aside else "up"
        self.log.append((direction, source.numel() * source.element_size(), non_blocking))


class Graph(TorchDispatchMode):
    """As in CUDA, capturing computes nothing, and a replay works on the tensors that were seen."""

    capturing, replays = None, 0

    def capture_begin(self, pool, capture_error_mode):
        assert torch.cpu.current_stream() is not torch.cpu._default_cpu_stream
        assert Graph.capturing is None
        Graph.capturing, self.calls = self, []
        self.__enter__()

    def capture_end(self):
        Graph.capturing = self.__exit__(None, None, None)

    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(tensors_in(results), tensors_in(function(*args, **kwargs))):
                kept.copy_(new)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not func.namespace.startswith("c10d"), "A collective was recorded."
        results = args[0] if func._schema.is_mutable else func(*args, **kwargs)
        devices = {t.device for t in tensors_in(args, results) if t.dim() or func is aten._to_copy}
        is_read = func is aten._local_scalar_dense.default and args[0].is_meta
        assert len(devices) < 2 and not is_read, f"A graph cannot hold {func}."
        if not func.is_view and not any(t.is_meta for t in tensors_in(args, results)):
            self.calls.append((func, args, kwargs, results))
            for t in () if func._schema.is_mutable else tensors_in(results):
                is_fresh = all(t.data_ptr() != given.data_ptr() for given in tensors_in(args))
                if t.is_floating_point() and is_fresh:
                    t.fill_(torch.nan)
        return results


def recorder_on(device):
    streams = {name: getattr(torch.cpu, name) for name in ("current_stream", "stream")}
    cuda = SimpleNamespace(
        Stream=lambda device: torch.cpu.Stream(),
        CUDAGraph=Graph,
        graph_pool_handle=object,
        empty_cache=lambda: None,
        **streams,
    )
    return Recorder(torch.device(device), cuda, clear_workspaces=lambda: None)


def as_one_launch(op, fault=None):
    """The plain form, as a kernel that reads its operands only when a graph is replayed."""

    def run(*operands):
        if not Graph.capturing:
            return op.run(*operands)
        with _disable_current_modes():
            results = operands[:2] if op.mutates else torch.full_like(operands[0], torch.nan)
            function = fault(op.run, operands) if fault else op.run
        Graph.capturing.calls.append((function, operands, {}, results))
        return results

    return Kernel("simulated", op, run, capturable=True)


def treat_cpu_as_gpu(monkeypatch, faults=None):
    """Compile as for a GPU. `faults` change what an op does in a graph. Returns the recorder."""
    kernels = [as_one_launch(op, (faults or {}).get(op)) for op in (WRITE_PAGES, PAGED_ATTENTION)]
    recorder = recorder_on("cpu")
    monkeypatch.setattr(executable, "backend_for", lambda *_: Backend(kernels, recorder.capture))
    monkeypatch.setattr(executable.Target, "has_streams", True)
    monkeypatch.setattr(Graph, "replays", 0)
    return recorder
