"""Trees of replica groupings, and groupings confined to an IPU-Link domain."""

import json
import os
from typing import Iterable, Optional

import popxl
from popxl_addons.dot_tree import DotTree

_LARGEST_LINK_DOMAIN = 64


class NamedReplicaGrouping(DotTree[popxl.ReplicaGrouping]):
    """A tree of replica groupings."""

    @classmethod
    def build_groups(
        cls, names: Iterable[str], value: popxl.ReplicaGrouping
    ) -> "NamedReplicaGrouping":
        """Give every name the same grouping."""
        return cls.from_dict(dict.fromkeys(names, value))


def fill_none_group(
    rg: Optional[popxl.ReplicaGrouping], none_value: popxl.ReplicaGrouping
) -> popxl.ReplicaGrouping:
    return none_value if rg is None else rg


def _or_all_replicas(grouping: Optional[popxl.ReplicaGrouping]) -> popxl.ReplicaGrouping:
    return popxl.gir().replica_grouping() if grouping is None else grouping


def get_ild_replica_grouping(
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.ReplicaGrouping:
    """Shrink the groups until each lies within one IPU-Link domain."""
    ir = popxl.gir()
    grouping = _or_all_replicas(replica_grouping)
    options = json.loads(os.environ.get("POPLAR_TARGET_OPTIONS", "{}"))
    domain = int(options.get("ipuLinkDomainSize", min(ir.replication_factor, _LARGEST_LINK_DOMAIN)))
    if grouping.stride > domain:
        raise ValueError(f"Stride {grouping.stride} exceeds the IPU-Link domain of {domain}.")
    if grouping.stride * grouping.group_size <= domain:
        return grouping
    return ir.replica_grouping(stride=grouping.stride, group_size=domain // grouping.stride)
