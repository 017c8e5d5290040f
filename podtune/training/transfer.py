"""Tensors between a program, which spans the processes, and files, which only the first has."""

from typing import Callable, Dict, Mapping, Optional, Sequence

import torch

from podtune.distributed.cluster import Cluster
from podtune.programs.training import TrainingProgram
from podtune.training.manifest import Checkpoint
from podtune.training.tensors import Stream, tensor_reader


def shared_reader(
    cluster: Cluster, checkpoint: Optional[Checkpoint], kind: str
) -> Callable[[str], torch.Tensor]:
    """Only the first process has the checkpoint. All must ask for the same tensors in turn."""
    reader = cluster.on_all(lambda: checkpoint and tensor_reader(checkpoint, kind))
    return lambda name: cluster.share(cluster.on_all(lambda: reader and reader(name)))


def write_on_first(
    program: TrainingProgram,
    cluster: Cluster,
    kinds: Sequence[str],
    write: Callable[[Mapping[str, Stream]], None],
) -> None:
    """Every process helps to put each tensor together, even after the first has failed."""
    streams: Dict[str, Stream] = {kind: program.tensors(kind=kind) for kind in kinds}

    def drain() -> None:
        for stream in streams.values():
            for _ in stream:
                pass

    def write_or_drain() -> None:
        try:
            write(streams)
        except Exception:
            if cluster.count > 1:
                drain()
            raise

    if not cluster.is_first:
        drain()
    cluster.on_first(write_or_drain)
