"""`meta` in place of a GPU, with a log of all that the device is asked to do."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Call(NamedTuple):
    name: str  # of the op, or of the Triton kernel
    operands: str  # Their shapes, types and strides, and any scalars.
    results: list  # their shapes


class MetaTrace(TorchDispatchMode):
    """Views are left out, since the device does nothing for them. What the host reads is ones."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        devices = {t.device.type for t in given if torch.is_tensor(t)}
        if func is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self.waits += args[0].is_meta or not kwargs.get("non_blocking")
            results = torch.ones(args[0].shape, dtype=args[0].dtype, device=kwargs["device"])
        elif func is aten.copy_.default and len(devices) > 1:
            self.waits += args[1].is_meta or args[2:] != (True,)
            results = args[0]
        else:
            assert len(devices) < 2, f"{func} mixes {devices}"
            results = func(*args, **kwargs)
        made = [t for t in tree_leaves(results) if torch.is_tensor(t)]
        if not func.is_view and ("meta" in devices or any(t.is_meta for t in made)):
            name = args[0] if func.namespace == "popxl_torch" else func.overloadpacket.__name__
            operands = [(t.shape, t.dtype, t.stride()) if torch.is_tensor(t) else t for t in given]
            self.calls.append(Call(name, repr(operands), [t.shape for t in made]))
        return results

    @property
    def names(self):
        return [call.name for call in self.calls]
