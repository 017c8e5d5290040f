"""`Workload`: everything that a job's memory depends on, with the sizes of its model."""

import math
from dataclasses import dataclass, replace
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from modelling import GPTJDecoderBlockTP, LoRA, ModelConfig, checkpoint_shapes, trained_shapes
from modelling.layers.quantized import QuantizedPart
from modelling.paging import default_context
from modelling.parallel.parameter import Parameter
from modelling.quantization import CODES, GROUP, SPREADS, LinearScheme
from modelling.stages import Stage, stages_of
from podtune.device import QUANTIZED_BITS

_MOST_PACKED_ROWS = 64


class Shard(NamedTuple):
    size: int
    is_split: bool
    is_trained: bool
    item: int  # The bytes of an element, or 0 for those of the precision.
    repeat: int  # One for each of a stage's repeats, or one that they all share.
    codes: int  # The quantised weights that it holds.
    is_matrix: bool


class StageSize(NamedTuple):
    config: ModelConfig  # An encoder's stages have their own.
    is_block: bool
    repeat: int
    owned: List[Shard]
    used: List[Shard]  # also a tied weight, which another stage owns


class Shape:
    """A model's sizes, in elements. They are cached: a search for what fits asks many times."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        tensors = [math.prod(shape) for shape in checkpoint_shapes(config).values()]
        self.parameters, self.largest_tensor = sum(tensors), max(tensors)
        self.trained = sum(map(math.prod, trained_shapes(config).values()))
        #: What a file holds of those. PEFT's repeats a tied table, for each module that uses it.
        self.stored = self.trained + (_repeated_tables(config) if config.lora else 0)
        self.most_shards = min(config.heads, (config.encoder or config).heads)
        self._stages: Dict[Tuple[int, int], List[StageSize]] = {}
        self._adapted: Dict[int, Shape] = {}

    def with_lora(self, rank: int) -> "Shape":
        if rank not in self._adapted:
            self._adapted[rank] = Shape(replace(self.config, lora=LoRA(rank, alpha=2 * rank)))
        return self._adapted[rank]

    def stages(self, tp: int, weight_bits: int = 0) -> List[StageSize]:
        if (tp, weight_bits) not in self._stages:
            execution = replace(self.config.execution, tensor_parallel=tp)
            config = replace(self.config, execution=execution, weight_bits=weight_bits)
            self._stages[tp, weight_bits] = list(map(_size, stages_of(config)))
        return self._stages[tp, weight_bits]


def _repeated_tables(config: ModelConfig) -> int:
    tied = [table for table, owner in config.tables.items() if table != owner]
    copies = sum(map(config.trains, tied))
    # An encoder-decoder has a further module, which only holds the table.
    return (copies + bool(copies and config.encoder)) * config.vocab_size * config.hidden_size


def _size(stage: Stage) -> StageSize:
    def shard(name: str, parameter: Parameter, repeat: int = 1) -> Shard:
        size, item, codes = math.prod(parameter.shard_shape), 0, 0
        if isinstance(parameter, QuantizedPart):
            scales_inputs = name.endswith(SPREADS) and isinstance(parameter.scheme, LinearScheme)
            item = 0 if scales_inputs else parameter.dtype.itemsize
            codes = name.endswith(CODES) * size * GROUP // parameter.shape[-1]
        is_split, is_matrix = parameter.split is not None, len(parameter.shape) == 2
        return Shard(size, is_split, stage.trains(name), item, repeat, codes, is_matrix)

    layer, is_block = stage.layer, isinstance(stage.layer, GPTJDecoderBlockTP)
    owned = [shard(*named, of.repeat) for of in stage.owners() for named in of.parameters().items()]
    used = [shard(*named) for named in layer.parameters().items()]
    return StageSize(layer.config, is_block, stage.repeat, owned, used)


#: New values for some of a workload's fields, or for `lora_rank`.
Change = Dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Fields that share a flag's name mean the same. `auto` and None leave a choice open."""

    shape: Shape
    command: str  # finetune, evaluate or generate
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
    keeps_best: bool = False
    save_precision: str = "float32"
    from_scratch: bool = False
    num_beams: int = 1
    max_context: Optional[int] = None
    quantize: str = "none"
    kernels: str = "auto"
    ipus: Optional[int] = None
    ipu_memory: Optional[float] = None
    remote_memory: Optional[float] = None
    is_stored_half: bool = False

    def changed(self, change: Change) -> "Workload":
        fields = {name: value for name, value in change.items() if name != "lora_rank"}
        if "lora_rank" in change:
            fields["shape"] = self.shape.with_lora(change["lora_rank"])
        return replace(self, **fields)

    @property
    def weight_bits(self) -> int:
        return 0 if self.training and not self.shape.config.lora else QUANTIZED_BITS[self.quantize]

    @property
    def context(self) -> int:
        return self.max_context or default_context(self.shape.config)

    @property
    def training(self) -> bool:
        return self.command == "finetune"

    @property
    def scoring(self) -> bool:
        return self.command == "evaluate"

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
    def keeps_half(self) -> bool:
        """Whether matrices stay as stored, for the CPU's decoding kernels to widen as they read."""
        way = self.command, self.device, self.offload, self.kernels
        packs = way == ("generate", "cpu", "none", "auto") and not self.shape.config.encoder
        return self.is_stored_half and packs and self.rows * self.num_beams <= _MOST_PACKED_ROWS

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
