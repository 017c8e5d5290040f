"""The model of memory: what the two programs hold, in bytes. docs/planning.md explains it."""

import math
from typing import Dict, Iterator, List, NamedTuple

from modelling import GPTJSelfAttentionTP
from modelling.parallel.parameter import Parameter
from modelling.stages import Stage, stages_of
from podtune.device import Device

from .job import ITEM_SIZES, Job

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


class Footprint(NamedTuple):
    buffers: Dict[str, int]  # The remote buffers, by what they hold. Offloading moves these.
    working: int  # What the largest phase needs besides.
    loaded: int  # The part of the buffers that a device without access to them needs at once.


def footprint(job: Job, holders: Holders) -> Footprint:
    """`job` must have no choice left open."""
    return (_Training if job.training else _Generation)(job, holders).footprint()


def parameter_sizes(job: Job) -> List[int]:
    """The elements of each of the model's tensors, whole, as a checkpoint holds them."""
    stages = stages_of(job.config)
    return [math.prod(p.shape) for s in stages for p in s.parameters().values() for _ in s.names]


def checkpoint_size(job: Job) -> int:
    return 3 * 4 * sum(parameter_sizes(job))


def output_size(job: Job) -> int:
    """At its fullest: an old checkpoint goes only once a newer one is complete."""
    if not job.training:
        return 0
    model = ITEM_SIZES[job.save_precision] * sum(parameter_sizes(job))
    return job.keep_checkpoints * checkpoint_size(job) + max(model, checkpoint_size(job))


class _Program:
    def __init__(self, job: Job, holders: Holders) -> None:
        self.job, self.holders, self.config = job, holders, job.config
        self.stages = stages_of(self.config)
        self.item = job.item_size
        self.heads = math.ceil(self.config.heads / job.tp)
        self.attention_width = self.heads * self.config.head_size
        self.ff_width = math.ceil(self.config.ff_size / job.tp)
        self.classes = math.ceil(self.config.vocab_size / job.tp)

    def whole_shards(self, stage: Stage) -> int:
        """The elements that a stage computes with, a tied weight's included."""
        holders = self.holders
        return sum(
            _elements(p) * (holders.by_shard if p.split else holders.equal)
            for p in stage.layer.parameters().values()
        )

    def widened_matrix(self) -> int:
        """A CPU without half-precision arithmetic multiplies by a float32 copy of a weight."""
        if self.item == 4 or self.job.device != "cpu":
            return 0
        return 4 * max(map(_elements, self.stages[1].parameters().values()))


class _Training(_Program):
    def __init__(self, job: Job, holders: Holders) -> None:
        super().__init__(job, holders)
        assert job.micro_batch_size and job.micro_batches_per_pass
        self.tokens, self.steps = (
            job.micro_batch_size * job.sequence_length,
            job.micro_batches_per_pass,
        )
        masters = Device(job.device, job.precision).keeps_master_weights
        self.state = {"weights": self.item, "master weights": 4 * masters}
        self.state.update({"gradients": 4, "moments": 8})

    def footprint(self) -> Footprint:
        elements = sum(stage.repeat * self.slices(stage) for stage in self.stages)
        buffers = {name: size * elements for name, size in self.state.items() if size}
        # The input of every stage after the first, and one gradient.
        between = (self.config.layers + 3) * self.stream()
        within = 0 if self.job.recompute else self.config.layers * self.saved_by_block()
        buffers["activations"] = self.steps * (between + within)
        loaded = sum(self.state.values()) * max(map(self.slices, self.stages))
        return Footprint(buffers, max(self.phases()), loaded)

    def slices(self, stage: Stage) -> int:
        """The elements of a stage's own parameters, once sliced across the data-parallel group."""
        holders, dp, total = self.holders, self.job.dp, 0
        for parameter in stage.parameters().values():
            size = _elements(parameter)
            if size % dp:
                total += size * (holders.by_shard if parameter.split else holders.equal)
            else:
                total += size // dp * (holders.by_both if parameter.split else holders.by_data)
        return total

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
        config = self.config
        streams = (1 if config.parallel_block else 3) + (2 if config.dropout.residual else 0)
        query_and_key = 2 * (4 if self.scores() else self.item)
        token = 2 * self.ff_width * self.item
        token += self.attention_width * (query_and_key + 2 * self.item)
        scores = self.scores() * (4 + self.item)
        return streams * self.stream() + self.tokens * token * self.holders.by_both + scores

    def phases(self) -> Iterator[int]:
        embeddings, block, _, head = self.stages
        own = self.holders.by_both
        yield self.gathered(embeddings) + self.classes * self.config.hidden_size * self.item * own

        gradients = 2 * self.tokens * self.ff_width * self.item * own + 3 * self.stream()
        gradients += 2 * 4 * self.scores() // self.job.attention_serialisation
        again = self.saved_by_block() if self.job.recompute else 0
        yield self.gathered(block) + again + gradients + 2 * self.widened_matrix()

        logits = self.tokens * self.classes
        held = 4 * 4 * logits if self.job.is_ipu else self.item * min(logits, _KEPT_LOGITS)
        yield self.gathered(head) + (held + 4 * self.tokens * self.config.hidden_size) * own

    def gathered(self, stage: Stage) -> int:
        """With dp, a running stage has its weights whole, and each replica a whole gradient."""
        if self.job.dp == 1:
            return 0
        shard = sum(map(_elements, stage.layer.parameters().values()))
        return self.item * self.whole_shards(stage) + 4 * shard * self.holders.by_both


class _Generation(_Program):
    def footprint(self) -> Footprint:
        job, own = self.job, self.holders.by_both
        slots, capacity, *per_token = GPTJSelfAttentionTP.cache_shape(self.config, job.rows)
        # A CPU commits only the pages that get written.
        places = min(capacity, job.sequence_length) if job.device == "cpu" else capacity
        cache = 2 * slots * places * math.prod(per_token) * self.item * own
        weights = [self.item * self.whole_shards(stage) for stage in self.stages]
        buffers = {
            "weights": sum(size * stage.repeat for size, stage in zip(weights, self.stages)),
            "key-value cache": self.config.layers * cache,
        }
        tokens = max(slots, _PREFILL_TOKENS)
        working = 4 * own * (3 * tokens * self.ff_width + 3 * slots * self.config.vocab_size)
        if job.is_ipu:  # Plain attention gathers the cache, masks it and widens the keys.
            working += 2 * cache + cache // 2 * 4 // self.item
        return Footprint(buffers, working, max(*weights, weights[1] + cache))


def _elements(parameter: Parameter) -> int:
    return math.prod(parameter.shard_shape)
