"""Trees of replica groupings, and groupings confined to a process or an IPU-Link domain."""

import json
import os
from typing import Iterable, Optional

import popxl
from popxl.replica_grouping import _or_all_replicas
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


def get_instance_replica_grouping(
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.ReplicaGrouping:
    """Shrink the groups until each lies within one process."""
    grouping = _or_all_replicas(replica_grouping)
    return _confined(grouping, grouping._ir.instance_replication_factor, "instance")


def is_cross_instance(replica_grouping: popxl.ReplicaGrouping) -> bool:
    return _span(replica_grouping) > replica_grouping._ir.instance_replication_factor


def get_ild_size_from_popdist() -> int:
    """The number of replicas in an IPU-Link domain."""
    return _link_domain(popxl.gir())


def get_ild_replica_grouping(
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.ReplicaGrouping:
    """Shrink the groups until each lies within one IPU-Link domain."""
    grouping = _or_all_replicas(replica_grouping)
    return _confined(grouping, _link_domain(grouping._ir), "IPU-Link domain")


def is_cross_ild(replica_grouping: popxl.ReplicaGrouping) -> bool:
    return _span(replica_grouping) > _link_domain(replica_grouping._ir)


def _link_domain(ir: popxl.Ir) -> int:
    text = os.environ.get("POPLAR_TARGET_OPTIONS") or "{}"
    default = min(ir.replication_factor, _LARGEST_LINK_DOMAIN)
    try:
        return int(json.loads(text).get("ipuLinkDomainSize", default))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f'POPLAR_TARGET_OPTIONS must be JSON like {{"ipuLinkDomainSize": 64}}, not {text!r}.'
        ) from None


def _span(grouping: popxl.ReplicaGrouping) -> int:
    return grouping.stride * grouping.group_size


def _confined(grouping: popxl.ReplicaGrouping, size: int, domain: str) -> popxl.ReplicaGrouping:
    if grouping.stride > size:
        raise ValueError(f"Stride {grouping.stride} exceeds the {size} replicas of one {domain}.")
    if _span(grouping) <= size:
        return grouping
    return grouping._ir.replica_grouping(grouping.stride, size // grouping.stride)
