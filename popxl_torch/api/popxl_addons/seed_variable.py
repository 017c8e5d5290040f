"""A random seed that persists between runs."""

from typing import Optional, Tuple

import popxl

from popxl_torch.engine.ir.graph import Value


def seed_variable(
    seed: int, replica_grouping: Optional[popxl.ReplicaGrouping] = None
) -> Tuple[popxl.Variable, popxl.Tensor]:
    """One seed for each group, by default each replica: the host's handle and the program's tensor.

    The tensor is loaded and stored with the weights, so a run sees what the last one wrote to it.
    """
    if replica_grouping is None:
        replica_grouping = popxl.gir().replica_grouping(group_size=1)
    handle = popxl.remote_variable(
        popxl.create_seeds(seed, replicas=replica_grouping.num_groups),
        popxl.remote_buffer((2,), popxl.uint32),
        name="random_seed",
        replica_grouping=replica_grouping,
    )
    handle._core.value = Value(handle._value.graph, handle._value.spec, f"{handle.name}_loaded")
    return handle, popxl.Tensor(handle._core.value)
