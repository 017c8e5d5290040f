"""Warn of programs that ask more of the SDK's devices, or of its host, than they have."""

import math
from collections import Counter
from typing import Any, Dict, Iterator

from popxl_torch.engine.ir.dtypes import is_uniform
from popxl_torch.engine.ir.graph import Value
from popxl_torch.engine.ir.notices import SimulatorWarning, warn

from .ir import Ir

_SIMULATOR_BYTES = 2_500_000  # in the four tiles of one of its IPUs
_LARGE_BROADCAST_BYTES = 2**30


def warn_of_capacity(ir: Ir, description: Any) -> None:
    replicas = ir.instance_replication_factor
    if replicas & (replicas - 1):
        lower = 1 << (replicas.bit_length() - 1)
        warn(
            f"The SDK probably cannot run {replicas} replicas in one process: it takes a power of "
            f"two of IPUs, which they must divide. Use {lower} or {2 * lower} replicas."
        )
    if not ir._pb_ir.getSessionOptions().numIOTiles:
        on_io = (n for n in ir._nodes() if any(v.place and v.place.io for v in n.outputs))
        if node := next(on_io, None):
            warn(
                f"{node.op.name} runs on IO tiles, but the Ir reserves none. Set numIOTiles in "
                "ir._pb_ir.getSessionOptions().",
                node.location,
            )
    for variable in ir._variables:
        if is_uniform(variable._initial) and variable._initial.nbytes >= _LARGE_BROADCAST_BYTES:
            warn(
                f"The data of {variable!r} takes no memory here, but the SDK copies all its "
                f"{variable._initial.nbytes / 2**30:.1f} GiB. Give it a numpy.memmap instead.",
                variable._core.location,
            )
    if description == "ipu_model" and (lacking := list(_beyond_the_simulator(ir))):
        warn(
            f"Graphcore's own ipu_model probably cannot run {', or '.join(lacking)}. "
            "With the SDK, use ipu_hw.",
            category=SimulatorWarning,
        )


def _beyond_the_simulator(ir: Ir) -> Iterator[str]:
    if ir.replication_factor > 1:
        yield "more than one replica"
    if any(node.op.needs_hardware for node in ir._nodes()):
        yield "the kernel for four-bit weights"
    resident: Dict[int, int] = Counter()
    for value in (variable._core.value for variable in ir._variables):
        if value:
            resident[value.place.ipu if value.place else 0] += _bytes(value)
    results = (_bytes(value) for node in ir._nodes() for value in node.outputs)
    if max([*resident.values(), *results], default=0) > _SIMULATOR_BYTES:
        yield f"tensors of more than {_SIMULATOR_BYTES / 1e6} MB on an IPU"


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.storage.itemsize
