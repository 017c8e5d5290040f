"""Checks on how a graph's inputs are paired with the caller's tensors."""

from typing import Any, Mapping

import popart
import popxl

from popxl_torch.engine.ir.notices import warn


def require_gathered(args: Mapping[popxl.Tensor, Any]) -> None:
    for inner, outer in args.items():
        if getattr(outer, "meta_shape", ()) and not inner.meta_shape:
            raise popart.popart_exception(
                f"{inner!r} takes a whole tensor, but {outer!r} is one replica's slice. Remote "
                "buffers shard by default: pass shard_over_dict=False to named_variable_buffers, "
                "or gather what you load with rts.all_gather_replica_sharded_graph."
            )


def warn_if_permuted(given: Mapping[str, Any]) -> None:
    """Warn if variables, named `prefix.key`, are bound in one another's places."""
    misplaced = {}
    for key, t in given.items():
        parts = t.name.split(".") if isinstance(t, popxl.Variable) else []
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        own = next((ending for ending in endings if ending in given), key)
        if own != key:
            misplaced[key] = own
    if misplaced and set(misplaced) == set(misplaced.values()):
        warn(
            f"Inputs get one another's variables: {misplaced}. to_dict, unpack and .tensors each "
            "have their own order, so pair by name, as graph.bind(factories.init()) does."
        )
