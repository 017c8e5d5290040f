"""Everything that a job's memory depends on."""

import math
from dataclasses import dataclass
from typing import Any, Dict, List, Optional

from podtune.settings import ModelSettings

from .shape import Shape

#: New values for some of a job's fields.
Change = Dict[str, Any]


@dataclass(frozen=True)
class Job:
    """Fields that share a flag's name mean the same. `auto` and None leave a choice open."""

    shape: Shape
    training: bool
    device: str
    precision: str
    tp: int
    dp: int
    batch_size: int
    sequence_length: int  # in generation, how much of each slot gets filled
    instances: int = 1  # on each host
    hosts: int = 1
    offload: str = "auto"
    recompute: Optional[bool] = None
    micro_batch_size: Optional[int] = None
    micro_batches_per_pass: Optional[int] = None
    attention_serialisation: int = 1
    sequence_parallel: bool = False
    keep_checkpoints: int = 2
    scoring: bool = False  # A job that neither trains nor scores generates.
    num_beams: int = 1
    quantize: str = "none"
    ipus: Optional[int] = None
    ipu_memory: float = ModelSettings.ipu_memory
    remote_memory: Optional[float] = None

    @property
    def weight_bits(self) -> int:
        return 0 if self.training else {"none": 0, "int8": 8, "int4": 4}[self.quantize]

    @property
    def command(self) -> str:
        return "finetune" if self.training else "evaluate" if self.scoring else "generate"

    @property
    def is_ipu(self) -> bool:
        return self.device.startswith("ipu")

    @property
    def on_pod(self) -> bool:
        return self.device == "ipu_hw"

    @property
    def item_size(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def replicas(self) -> int:
        return self.tp * self.dp

    @property
    def replicas_per_process(self) -> int:
        return self.replicas // (self.instances * self.hosts)

    @property
    def rows(self) -> int:
        """A replica's share of the batch."""
        return math.ceil(self.batch_size / self.dp)

    @property
    def tensor_parallel_groups(self) -> List[List[int]]:
        return [list(range(at, at + self.tp)) for at in range(0, self.replicas, self.tp)]

    @property
    def data_parallel_groups(self) -> List[List[int]]:
        return [list(range(at, self.replicas, self.tp)) for at in range(self.tp)]
