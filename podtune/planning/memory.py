"""The model of memory: what the two programs hold, in bytes. docs/planning.md explains it."""

import math
from typing import Dict, Iterator, NamedTuple

from podtune.device import Device

from .job import Job
from .shape import Shard, StageSize

_KEPT_LOGITS = 2**26  # The fused head computes any more again.
_PREFILL_TOKENS = 128


class Holders(NamedTuple):
    """How many copies some replicas hold of a tensor, by what it differs with."""

    equal: int = 1
    by_shard: int = 1
    by_data: int = 1
    by_both: int = 1

    @classmethod
    def in_a_process(cls, job: Job) -> "Holders":
        """Fast mode holds equal tensors once. On IPU devices every replica has its own."""
        count = job.replicas_per_process
        if job.is_ipu:
            return cls(count, count, count, count)
        return cls(1, min(job.tp, count), math.ceil(count / job.tp), count)

    def unsliced(self, shard: Shard) -> int:
        return shard.size * (self.by_shard if shard.is_split else self.equal)


class Footprint(NamedTuple):
    buffers: Dict[str, int]  # The remote buffers, by what they hold. Offloading moves these.
    working: int  # What the largest phase needs besides.
    loaded: int  # The part of the buffers that a device without access to them needs at once.


def footprint(job: Job, holders: Holders) -> Footprint:
    """`job` must have no choice left open."""
    return (_Training if job.training else _Generation)(job, holders).footprint()


class _Program:
    def __init__(self, job: Job, holders: Holders) -> None:
        self.job, self.holders, self.config = job, holders, job.shape.config
        self.stages, self.item = job.shape.stages(job.tp), job.item_size
        self.heads = math.ceil(self.config.heads / job.tp)
        self.attention_width = self.heads * self.config.head_size
        self.ff_width = math.ceil(self.config.ff_size / job.tp)
        self.classes = math.ceil(self.config.vocab_size / job.tp)

    def weights(self, stage: StageSize) -> int:
        """Those that a stage computes with."""
        return self.item * sum(map(self.holders.unsliced, stage.used))


class _Training(_Program):
    def __init__(self, job: Job, holders: Holders) -> None:
        super().__init__(job, holders)
        assert job.micro_batch_size and job.micro_batches_per_pass
        self.tokens = job.micro_batch_size * job.sequence_length
        self.steps = job.micro_batches_per_pass

    def footprint(self) -> Footprint:
        masters = Device(self.job.device, self.job.precision).keeps_master_weights
        state = {"weights": self.item, "master weights": 4 * masters, "gradients": 4, "moments": 8}
        slices = [sum(map(self.sliced, stage.owned)) for stage in self.stages]
        elements = sum(stage.repeat * size for stage, size in zip(self.stages, slices))
        buffers = {name: size * elements for name, size in state.items() if size}
        # The input of every stage after the first, and one gradient.
        between = (self.config.layers + 3) * self.stream()
        if self.job.is_ipu and self.tokens * self.config.hidden_size % self.job.tp == 0:
            between //= self.job.tp  # There each shard stores only a slice.
        within = 0 if self.job.recompute else self.config.layers * self.saved_by_block()
        buffers["activations"] = self.steps * (between + within)
        return Footprint(buffers, max(self.phases()), sum(state.values()) * max(slices))

    def sliced(self, shard: Shard) -> int:
        """With dp, the replicas that would hold equal copies each hold a slice, if it divides."""
        holding = self.job.dp if shard.is_split else self.job.replicas
        if self.job.dp == 1 or shard.size % holding:
            return self.holders.unsliced(shard)
        return shard.size // holding * self.holders.by_both

    def stream(self) -> int:
        """One micro-batch of the residual stream."""
        return self.tokens * self.config.hidden_size * self.item * self.holders.by_data

    def scores(self) -> int:
        """The elements of the attention scores, which fused attention never holds."""
        if not self.job.is_ipu and not self.config.dropout.attention:
            return 0
        return self.tokens * self.heads * self.job.sequence_length * self.holders.by_both

    def saved_by_block(self) -> int:
        """What a block's backward pass needs from its forward pass, besides its input."""
        config, item, pieces = self.config, self.item, self.job.attention_serialisation
        norms = 1 if config.shared_norm else 2
        streams = norms + (not config.parallel_block) + (2 if config.dropout.residual else 0)
        attention, scores = 4 * item, 0  # Queries, keys, values and the result.
        if self.scores() and pieces == 1:
            attention, scores = 2 * 4 + 2 * item, self.scores() * (4 + item)
        elif self.scores():  # Each piece also keeps its queries, and the keys and values so far.
            attention = (6 + pieces) * item
        token = 2 * self.ff_width * item + self.attention_width * attention
        return streams * self.stream() + self.tokens * token * self.holders.by_both + scores

    def phases(self) -> Iterator[int]:
        job, own = self.job, self.holders.by_both
        embeddings, block, _, head = self.stages
        table = self.classes * self.config.hidden_size * self.item
        yield self.gathered(embeddings) + table * own

        pieces = job.attention_serialisation
        gradients = 2 * self.tokens * self.ff_width * self.item * own + 3 * self.stream()
        gradients += (2 if pieces == 1 else 4) * 4 * self.scores() // pieces
        elsewhere = job.recompute or job.offload != "none" or job.device == "ipu_hw"
        # A CPU may multiply half precision by way of a float32 copy of the weight.
        widens = self.item == 2 and job.device == "cpu"
        widened = 2 * 4 * max(shard.size for shard in block.used) * widens
        yield self.gathered(block) + elsewhere * self.saved_by_block() + gradients + widened

        logits = self.tokens * self.classes
        held = 4 * 4 * logits if job.is_ipu else self.item * min(logits, _KEPT_LOGITS)
        if self.config.offset_logits and self.item == 2:
            held += 2 * table  # The centred weight, and its gradient.
        yield self.gathered(head) + (held + 4 * self.tokens * self.config.hidden_size) * own

    def gathered(self, stage: StageSize) -> int:
        """With dp, a running stage has its weights whole, and each replica a whole gradient."""
        if self.job.dp == 1:
            return 0
        gradient = 4 * sum(shard.size for shard in stage.used)
        return self.weights(stage) + gradient * self.holders.by_both


class _Generation(_Program):
    def footprint(self) -> Footprint:
        job, config, own = self.job, self.config, self.holders.by_both
        # A CPU's memory commits only the pages that get written.
        is_lazy = job.device == "cpu" and job.offload != "disk"
        places = job.sequence_length if is_lazy else config.max_positions + 1
        cache = 2 * job.rows * places * self.attention_width * self.item * own
        weights = [self.weights(stage) for stage in self.stages]
        if config.offset_logits:
            weights[-1] = weights[-1] // self.item * 4
        buffers = {
            "weights": sum(size * stage.repeat for size, stage in zip(weights, self.stages)),
            "key-value cache": config.layers * cache,
        }
        tokens = max(job.rows, _PREFILL_TOKENS)
        working = 3 * 4 * (tokens * self.ff_width + job.rows * config.vocab_size) * own
        if job.is_ipu:  # Plain attention gathers the cache, masks it and widens the keys.
            working += 2 * cache + cache // 2 // self.item * 4
        return Footprint(buffers, working, max(*weights, weights[1] + cache))
