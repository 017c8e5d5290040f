"""Estimate what the programs hold, in bytes. docs/planning.md explains it."""

import math
from typing import Dict, Iterable, Iterator, NamedTuple

from modelling import ModelConfig
from podtune.device import Device
from podtune.planning.workload import Shard, StageSize, Workload

_KEPT_LOGITS = 2**26  # The fused head computes any more again.
_PREFILL_TOKENS = 128

_LINK_DOMAIN = 64  # IPUs, beyond which a tensor's slices cannot spread


class Holders(NamedTuple):
    """The copies that some replicas hold of a tensor that differs by shard, by data, or not."""

    equal: int = 1
    by_shard: int = 1
    by_data: int = 1
    by_both: int = 1

    @classmethod
    def in_a_process(cls, work: Workload) -> "Holders":
        """Fast mode holds equal tensors once. On IPU devices every replica has its own."""
        count = work.replicas_per_process
        if work.is_ipu:
            return cls(count, count, count, count)
        return cls(1, min(work.tp, count), math.ceil(count / work.tp), count)

    def unsliced(self, shard: Shard) -> int:
        return shard.size * (self.by_shard if shard.is_split else self.equal)


class Footprint(NamedTuple):
    buffers: Dict[str, int]  # The remote buffers, by what they hold. Offloading moves these.
    working: int  # What the largest phase needs besides.
    loaded: int  # The part of the buffers that a device without access to them needs at once.


def footprint(work: Workload, holders: Holders) -> Footprint:
    """Estimate what `holders` need for a workload that has no choice left open."""
    return _program(work, holders).footprint()


def variable_bytes(work: Workload) -> int:
    """The size of the program's variables on the host, where each has one array for each shard."""
    return _program(work, Holders(by_shard=work.tp)).variable_bytes()


def _program(work: Workload, holders: Holders) -> "_Program":
    return (_Training if work.training else _Scoring if work.scoring else _Generation)(
        work, holders
    )


class _Program:
    def __init__(self, work: Workload, holders: Holders) -> None:
        self.work, self.holders, self.config = work, holders, work.shape.config
        self.stages, self.item = work.shape.stages(work.tp, work.weight_bits), work.item_size
        self.blocks = [stage for stage in self.stages if stage.is_block]
        self.classes = math.ceil(self.config.vocab_size / work.tp)
        self.tokens = (work.micro_batch_size or 1) * work.sequence_length

    def footprint(self) -> Footprint:
        raise NotImplementedError

    def variable_bytes(self) -> int:
        return self.footprint().buffers["weights"]

    def heads(self, config: ModelConfig) -> int:
        return math.ceil(config.heads / self.work.tp)

    def attention_width(self, config: ModelConfig) -> int:
        return self.heads(config) * config.head_size

    def ff_width(self, config: ModelConfig) -> int:
        return math.ceil(config.ff_size / self.work.tp)

    def weights(self, shards: Iterable[Shard], item: int = 0) -> int:
        """`item` is the bytes of an element that is not quantised, if not the precision's."""
        return sum((s.item or item or self.item) * self.holders.unsliced(s) for s in shards)

    def whole_stream(self) -> int:
        """One micro-batch of the residual stream, inside a split region."""
        return self.tokens * self.config.hidden_size * self.item * self.holders.by_data

    def attention_scores(self, config: ModelConfig) -> int:
        """The elements of the attention scores, which only dropout makes a GPU hold at all."""
        drops = self.work.training and config.dropout.attention
        if not self.work.is_ipu and not (drops and self.work.device == "cuda"):
            return 0
        return self.tokens * self.heads(config) * self.work.sequence_length * self.holders.by_both

    def float32_copy(self, block: StageSize) -> int:
        """The float32 copy of a weight, through which a CPU may multiply half precision."""
        widens = self.item == 2 and self.work.device == "cpu"
        return 2 * 4 * max(shard.size for shard in block.used) * widens

    def head_working(self) -> int:
        logits = self.tokens * self.classes
        held = 4 * 4 * logits if self.work.is_ipu else self.item * min(logits, _KEPT_LOGITS)
        if self.config.offset_logits and self.item == 2:
            # The centred weight, and any gradient of it.
            held += (1 + self.trains_table()) * self.table()
        held += self.table() if self.work.weight_bits else 0  # It is decoded whole.
        return (held + 4 * self.tokens * self.config.hidden_size) * self.holders.by_both

    def table(self) -> int:
        return self.classes * self.config.hidden_size * self.item

    def trains_table(self) -> bool:
        return self.work.training and not self.config.lora


class _Training(_Program):
    def footprint(self) -> Footprint:
        work, state = self.work, self.bytes_per_trained_element()
        buffers = dict.fromkeys(["frozen weights", *state], 0)
        loaded = 0
        for stage in self.stages:
            trained = sum(self.sliced(shard) for shard in stage.owned if shard.is_trained)
            frozen = sum(self.sliced(shard) for shard in stage.owned if not shard.is_trained)
            held = {name: size * trained for name, size in state.items()}
            held["frozen weights"] = self.item * frozen
            loaded = max(loaded, sum(held.values()))
            for name, size in held.items():
                buffers[name] += stage.repeat * size
        buffers = {name: size for name, size in buffers.items() if size}
        assert work.micro_batches_per_pass
        within = sum(block.repeat * self.saved_by(block) for block in self.blocks)
        activations = self.between_stages() + (0 if work.recompute else within)
        buffers["activations"] = work.micro_batches_per_pass * activations
        return Footprint(buffers, max(self.phases()), loaded)

    def variable_bytes(self) -> int:
        trained = sum(
            size for name, size in self.bytes_per_trained_element().items() if name != "gradients"
        )
        return sum(
            stage.repeat * self.weights([shard], trained if shard.is_trained else self.item)
            for stage in self.stages
            for shard in stage.owned
        )

    def bytes_per_trained_element(self) -> Dict[str, int]:
        masters = Device(self.work.device, self.work.precision).keeps_master_weights
        return {"weights": self.item, "master weights": 4 * masters, "gradients": 4, "moments": 8}

    def slices(self, shard: Shard) -> int:
        """Count the slices of a shard: one for each of its holders, or else just one."""
        work = self.work
        holding = work.dp if shard.is_split else work.replicas
        if work.is_ipu and work.replicas > _LINK_DOMAIN:
            return 1
        pays = (work.dp > 1 or work.on_pod) and (shard.is_trained or work.is_ipu)
        return holding if pays and shard.size % holding == 0 else 1

    def sliced(self, shard: Shard) -> int:
        slices = self.slices(shard)
        if slices == 1:
            return self.holders.unsliced(shard)
        return shard.size // slices * self.holders.by_both

    def stream(self) -> int:
        """One micro-batch of the residual stream, between split regions."""
        if not self.work.sequence_parallel:
            return self.whole_stream()
        share = math.ceil(self.tokens / self.work.tp)
        return share * self.config.hidden_size * self.item * self.holders.by_both

    def between_stages(self) -> int:
        """The output of every stage but the last, and a gradient for each stack of blocks."""
        work, rows = self.work, sum(stage.repeat for stage in self.stages[:-1]) + len(self.blocks)
        divides = self.tokens * self.config.hidden_size % work.tp == 0
        is_sliced = work.is_ipu and divides and not work.sequence_parallel
        return rows * self.stream() // (work.tp if is_sliced else 1)

    def saved_by(self, stage: StageSize) -> int:
        """What a block's backward pass needs from its forward pass, besides its input."""
        block, item, pieces = stage.config, self.item, self.work.attention_serialisation
        attentions = 2 if block.encoder else 1
        inputs = 1 if block.shared_norm else 2 * attentions  # Cross-attention has two.
        sums = (0 if block.parallel_block else attentions) + (not block.norm_first)
        keeps_masks = block.parallel_block or self.work.sequence_parallel
        masks = (1 + attentions) * bool(block.dropout.residual and keeps_masks)
        attention, scores = 4 * item, 0  # Queries, keys, values and the result.
        if self.work.is_ipu and pieces == 1:
            attention, scores = 2 * 4 + 2 * item, self.attention_scores(block) * (4 + item)
        elif self.work.is_ipu:  # Each piece keeps its own copy of the keys and values that it sees.
            attention = (3 + pieces) * item
        token = 2 * self.ff_width(block) * item
        token += attentions * self.attention_width(block) * attention
        split = self.tokens * token + self.saved_by_adapters(stage)
        streams = (inputs + sums + masks) * self.stream()
        return streams + split * self.holders.by_both + attentions * scores

    def saved_by_adapters(self, stage: StageSize) -> int:
        """What LoRA's backward pass needs: its matrices, and their low-rank activations."""
        lora = stage.config.lora
        sizes = [shard.size for shard in stage.used if shard.is_trained]
        return (sum(sizes) + len(sizes) // 2 * self.tokens * lora.rank) * self.item if lora else 0

    def phases(self) -> Iterator[int]:
        work, own = self.work, self.holders.by_both
        yield self.gathered(self.stages[0]) + self.trains_table() * self.table() * own
        pieces = work.attention_serialisation if work.is_ipu else 1
        elsewhere = work.recompute or work.offload != "none" or work.on_pod
        for block in self.blocks:
            gradients = 2 * self.tokens * self.ff_width(block.config) * self.item * own
            gradients += 3 * self.whole_stream()
            gradients += (
                (2 if pieces == 1 else 4) * 4 * self.attention_scores(block.config) // pieces
            )
            saved = self.saved_by(block) if elsewhere else 0
            yield self.gathered(block) + saved + gradients + self.float32_copy(block)
        yield self.gathered(self.stages[-1]) + self.head_working()

    def gathered(self, stage: StageSize) -> int:
        """The gathered weights of a running stage, and each replica's unsliced gradient."""
        joined = [shard for shard in stage.used if self.work.dp > 1 or self.slices(shard) > 1]
        trained = [shard for shard in joined if shard.is_trained]
        gradient = 4 * sum(shard.size for shard in trained) * self.holders.by_both
        return self.weights(joined if self.work.is_ipu else trained) + gradient


class _Scoring(_Program):
    def footprint(self) -> Footprint:
        weights = sum(stage.repeat * self.weights(stage.owned) for stage in self.stages)
        loaded = max(self.weights(stage.used) for stage in self.stages)
        working = max(self.head_working(), *map(self.block_working, self.blocks))
        return Footprint({"weights": weights}, working, loaded)

    def block_working(self, block: StageSize) -> int:
        hidden = 2 * self.tokens * self.ff_width(block.config) * self.item * self.holders.by_both
        scores = 2 * 4 * self.attention_scores(block.config)
        return 3 * self.whole_stream() + max(hidden, scores) + self.float32_copy(block)


class _Generation(_Program):
    def footprint(self) -> Footprint:
        work, config, own = self.work, self.config, self.holders.by_both
        slots = work.rows * work.num_beams
        # A CPU's memory commits only the pages that get written.
        is_lazy = work.device == "cpu" and work.offload != "disk"
        places = work.sequence_length if is_lazy else config.max_positions + 1
        # The beams of a prompt read one source, but each has room for its own.
        sources = 0 if config.encoder is None else work.rows if is_lazy else slots
        cache = 2 * (slots + sources) * places * self.attention_width(config) * self.item * own
        in_float32 = config.offset_logits or work.weight_bits
        head = self.weights(self.stages[-1].used, 4 if in_float32 else 0)  # A copy, even if tied.
        body = sum(stage.repeat * self.weights(stage.owned) for stage in self.stages[:-1])
        buffers = {"weights": body + head, "key-value cache": config.layers * cache}
        tokens = max(slots, work.sequence_length if config.encoder else _PREFILL_TOKENS)
        widest = max(self.ff_width(block.config) for block in self.blocks)
        working = 3 * 4 * (tokens * widest + slots * config.vocab_size) * own
        if work.is_ipu:  # Plain attention gathers the cache, masks it and widens the keys.
            working += 2 * cache + cache // 2 // self.item * 4
        largest = max(self.weights(stage.used) + cache * stage.is_block for stage in self.stages)
        return Footprint(buffers, working, max(head, largest))
