"""A random seed that persists between runs."""

from typing import Optional, Tuple

import popxl


def seed_variable(
    seed: int, replica_grouping: Optional[popxl.ReplicaGrouping] = None
) -> Tuple[popxl.Variable, popxl.Tensor]:
    """One seed for each group, by default each replica: the host's handle and the program's tensor.

    The SDK keeps the handle in remote memory and transfers it only with the weights. An on-device
    variable behaves the same, so here it plays both parts.
    """
    if replica_grouping is None:
        replica_grouping = popxl.gir().replica_grouping(group_size=1)
    seeds = popxl.create_seeds(seed, replicas=replica_grouping.num_groups)
    variable = popxl.variable(seeds, popxl.uint32, "random_seed", replica_grouping=replica_grouping)
    return variable, variable
