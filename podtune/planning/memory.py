"""Estimate what the programs hold, in bytes. docs/planning.md explains it."""

import math
from typing import Dict, Iterable, Iterator, List, NamedTuple

from modelling import ModelConfig
from modelling.families.family import HEAD
from modelling.paging import PAGE_SIZE, count_pages, pool_pages
from podtune.device import Device
from podtune.planning.workload import Shard, StageSize, Workload

CACHE = "key-value cache"

_KEPT_LOGITS = 2**26  # The fused head computes any more again.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**25}  # It computes so many at a time.
_PREFILL_TOKENS = 128
_WIDEST_HEAD = 256  # features, for a GPU's attention kernels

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
    ahead: int  # What a GPU fetches from the host meanwhile: one block's variables.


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
        self.rounds_head = self.stages[-1].config.rounds_head
        self.blocks = [stage for stage in self.stages if stage.is_block]
        self.classes = math.ceil(self.config.vocab_size / work.tp)
        self.rows = work.micro_batch_size or 1
        self.queries = self.keys = work.sequence_length  # of each row

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    def footprint(self) -> Footprint:
        raise NotImplementedError

    def variable_bytes(self) -> int:
        return self.footprint().buffers["weights"]

    def heads(self, config: ModelConfig, part: str = "q") -> int:
        return config.attention_heads.per_shard(part, self.work.tp)[0]

    def width(self, config: ModelConfig, part: str) -> int:
        """The features of a token's queries, "q", or of its keys, "k"."""
        return self.heads(config, part) * config.head_size

    def hidden_units(self, config: ModelConfig) -> int:
        """The inputs and results of the activation, and of any product with a gate."""
        width = (4 if config.gated else 2) * math.ceil(config.ff_size / self.work.tp)
        return self.tokens * width * self.item * self.holders.by_both

    def weights(self, shards: Iterable[Shard], item: int = 0) -> int:
        """`item` is the bytes of an element that is not quantised, if not the precision's."""
        vector = item or self.item
        matrix = 2 if self.work.keeps_half else vector
        return sum(
            (s.item or (matrix if s.is_matrix else vector)) * self.holders.unsliced(s)
            for s in shards
        )

    def owned_weights(self, stages: Iterable[StageSize]) -> int:
        return sum(s.repeat * self.weights([s]) for stage in stages for s in stage.owned)

    def ahead(self) -> int:
        return max(self.weights(block.used) for block in self.blocks)

    def whole_stream(self) -> int:
        """One micro-batch of the residual stream, inside a split region."""
        return self.tokens * self.config.hidden_size * self.item * self.holders.by_data

    def is_plain_on_gpu(self, config: ModelConfig) -> bool:
        """Whether a GPU attends without a kernel, which would hold neither scores nor a mask."""
        lacks_kernel = self.work.kernels == "plain" or config.head_size > _WIDEST_HEAD
        return self.work.device == "cuda" and lacks_kernel

    def attention_scores(self, config: ModelConfig) -> int:
        """The elements of the attention scores, which a GPU's plain form holds for dropout."""
        drops = self.work.training and config.dropout.attention
        if not self.work.is_ipu and not (drops and self.is_plain_on_gpu(config)):
            return 0
        return self.tokens * self.heads(config) * self.keys * self.holders.by_both

    def attention_mask(self, config: ModelConfig) -> int:
        """What a GPU adds to the scores, with the 64-bit distances that it is made from."""
        if not self.is_plain_on_gpu(config):
            return 0
        terms = 2 * self.heads(config) if config.distance_buckets else 1
        return (8 * self.queries + (1 + terms * self.item) * self.tokens) * self.keys

    def block_working(self, config: ModelConfig) -> int:
        """The temporaries of a forward pass that saves nothing."""
        attention = 2 * 4 * self.attention_scores(config) + self.attention_mask(config)
        return 3 * self.whole_stream() + max(self.hidden_units(config), attention)

    def float32_copy(self, block: StageSize) -> int:
        """The float32 copy of a weight, through which a CPU may multiply half precision."""
        widens = self.item == 2 and self.work.device == "cpu"
        return 2 * 4 * max(shard.size for shard in block.used) * widens

    def head_working(self) -> int:
        logits = self.tokens * self.classes
        held = 4 * 4 * min(logits, _CHUNK_LOGITS.get(self.work.device, logits))
        if self.work.training and not self.work.is_ipu:
            held += self.item * min(logits, _KEPT_LOGITS)
        if self.config.offset_logits and self.item == 2:
            # The centred weight, and any gradient of it.
            held += (1 + self.trains_table(HEAD)) * self.table()
        held += self.table() if self.rounds_head else 0  # It is decoded whole.
        return (held + 4 * self.tokens * self.config.hidden_size) * self.holders.by_both

    def table(self) -> int:
        return self.classes * self.config.hidden_size * self.item

    def trains_table(self, table: str) -> bool:
        return self.work.training and self.config.trains(table)


class _Training(_Program):
    def footprint(self) -> Footprint:
        work, state = self.work, self.bytes_per_trained_element()
        buffers = dict.fromkeys(["frozen weights", *state], 0)
        loaded = 0
        for stage in self.stages:
            of_one_repeat = 0
            for shard in stage.owned:
                frozen = {"frozen weights": shard.item or self.item}
                for name, item in state.items() if shard.is_trained else frozen.items():
                    of_one_repeat += item * self.sliced(shard)
                    buffers[name] += item * self.sliced(shard) * shard.repeat
            loaded = max(loaded, of_one_repeat)
        buffers = {name: size for name, size in buffers.items() if size}
        assert work.micro_batches_per_pass
        within = sum(block.repeat * self.saved_by(block) for block in self.blocks)
        final_norms = len(self.blocks) * self.config.final_norm
        within += final_norms * self.saved_by_plain_norm() * self.stream() // self.item
        activations = self.between_stages() + (0 if work.recompute else within)
        buffers["activations"] = work.micro_batches_per_pass * activations
        return Footprint(buffers, max(self.phases()), loaded, self.ahead())

    def ahead(self) -> int:
        return max(map(self.fetched, self.blocks))

    def fetched(self, block: StageSize) -> int:
        """The larger of the weights that a pass loads, and the state that an update does."""
        state = self.bytes_per_trained_element()
        updated = sum(state.values()) - state["gradients"]
        updated -= state["weights"] * bool(state["master weights"])  # Those are only stored.
        return max(
            sum((shard.item or self.item) * self.sliced(shard) for shard in block.used),
            sum(updated * self.sliced(shard) for shard in block.used if shard.is_trained),
        )

    def variable_bytes(self) -> int:
        trained = sum(
            size for name, size in self.bytes_per_trained_element().items() if name != "gradients"
        )
        return sum(
            shard.repeat * self.weights([shard], trained if shard.is_trained else self.item)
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
        block = stage.config
        attentions = 2 if block.encoder else 1
        inputs = 1 if block.shared_norm else 2 * attentions  # Cross-attention has two.
        sums = (0 if block.parallel_block else attentions) + (not block.norm_first)
        keeps_masks = block.parallel_block or self.work.sequence_parallel
        masks = (1 + attentions) * bool(block.dropout.residual and keeps_masks)
        # The first norm reads the block's input, which is stored anyway.
        later_norms, widened = sums + 2 * block.output_norms, self.saved_by_plain_norm()
        element = (inputs + masks) * self.item + widened + later_norms * (widened or self.item)
        token = self.saved_by_attention(block, block.causal)
        token += self.saved_by_attention(block, causal=False) if block.encoder else 0
        if block.head_norms:
            token += (self.width(block, "q") + self.width(block, "k")) * (widened or self.item)
        split = self.tokens * token + self.saved_by_adapters(stage)
        if self.work.is_ipu:  # There the decoded weights are activations like any other.
            split += sum(self.decoded(stage))
        streams = element * self.stream() // self.item
        return streams + self.hidden_units(block) + split * self.holders.by_both

    def decoded(self, block: StageSize) -> List[int]:
        """The bytes of each of a block's quantised weights, once it is decoded."""
        return [shard.codes * self.item for shard in block.used]

    def saved_by_plain_norm(self) -> int:
        """The bytes for each element of an IPU's RMSNorm, which saves its steps in float32."""
        is_plain = self.config.rms_norm and self.work.is_ipu
        return 4 * (2 if self.config.lora else 3) * is_plain

    def saved_by_attention(self, block: ModelConfig, causal: bool) -> int:
        """The bytes for each token: its queries, keys, values and result, and any scores."""
        queries, keys = self.width(block, "q"), self.width(block, "k")
        pieces = self.work.attention_serialisation if self.work.is_ipu else 1
        if self.work.is_ipu and pieces == 1:
            return (queries + keys + self.heads(block) * self.keys) * (4 + self.item) + self.keys
        # Each piece keeps its own copy of the keys and values that it sees.
        return (2 * queries + (1 + pieces if causal else 2 * pieces) * keys) * self.item

    def saved_by_adapters(self, stage: StageSize) -> int:
        """What LoRA's backward pass needs: its matrices, and their low-rank activations."""
        lora = stage.config.lora
        sizes = [shard.size for shard in stage.used if shard.is_trained]
        return (sum(sizes) + len(sizes) // 2 * self.tokens * lora.rank) * self.item if lora else 0

    def phases(self) -> Iterator[int]:
        work, own = self.work, self.holders.by_both
        learns = any(map(self.trains_table, self.config.family.tables[:-1]))
        yield self.gathered(self.stages[0]) + learns * self.table() * own
        pieces = work.attention_serialisation if work.is_ipu else 1
        elsewhere = work.recompute or work.offload != "none" or work.on_pod
        for block in self.blocks:
            config = block.config
            scores = (2 if pieces == 1 else 4) * 4 * self.attention_scores(config) // pieces
            gradients = self.hidden_units(config) + 3 * self.whole_stream()
            gradients += scores + self.attention_mask(config)
            saved = self.saved_by(block) if elsewhere else 0
            copy = max(self.decoded(block)) if work.weight_bits else self.float32_copy(block)
            yield self.gathered(block) + saved + gradients + copy
        yield self.gathered(self.stages[-1]) + self.head_working()

    def gathered(self, stage: StageSize) -> int:
        """The gathered weights of a running stage, and each replica's unsliced gradient."""
        joined = [shard for shard in stage.used if self.work.dp > 1 or self.slices(shard) > 1]
        trained = [shard for shard in joined if shard.is_trained]
        gradient = 4 * sum(shard.size for shard in trained) * self.holders.by_both
        return self.weights(joined if self.work.is_ipu else trained) + gradient


class _Scoring(_Program):
    def footprint(self) -> Footprint:
        loaded = max(self.weights(stage.used) for stage in self.stages)
        blocks = (self.block_working(b.config) + self.float32_copy(b) for b in self.blocks)
        working = max(self.head_working(), *blocks)
        return Footprint(
            {"weights": self.owned_weights(self.stages)}, working, loaded, self.ahead()
        )


class _Generation(_Program):
    def __init__(self, work: Workload, holders: Holders) -> None:
        super().__init__(work, holders)
        self.slots = work.rows * work.num_beams
        # A CPU attends only to the positions that are filled. Other devices must allow for all.
        self.keys = work.sequence_length if work.device == "cpu" else work.context
        self.rows = 1
        self.queries = max(self.slots, self.keys if self.config.encoder else _PREFILL_TOKENS)

    def footprint(self) -> Footprint:
        work, config, holders = self.work, self.config, self.holders
        page = PAGE_SIZE * self.width(config, "k") * holders.by_both  # elements
        cache = 2 * self.pages() * page * self.item  # of one block
        in_float32 = config.offset_logits or self.rounds_head
        head = self.weights(self.stages[-1].used, 4 if in_float32 else 0)  # A copy, even if tied.
        weights = self.owned_weights(self.stages[:-1]) + head
        working = max(self.block_working(block.config) for block in self.blocks)
        # All replicas gather every slot's logits and widen them. Then each sends them to the host.
        logits = 4 * work.dp * self.slots * config.vocab_size
        working += logits * (2 * holders.equal + holders.by_both)
        if work.is_ipu:
            # Plain attention writes into a copy of the cache. It gathers a whole context of keys
            # and of values for each slot, and copies one of them, to mask it or to widen it.
            working += cache + self.slots * count_pages(work.context) * page * (2 * self.item + 4)
        largest = max(self.weights(stage.used) + cache * stage.is_block for stage in self.stages)
        buffers = {"weights": weights, CACHE: config.layers * cache}
        return Footprint(buffers, working, max(head, largest), self.ahead())

    def pages(self) -> int:
        """Count the pages of keys that take memory in each block."""
        work, has_sources = self.work, self.config.encoder is not None
        pool = pool_pages(self.slots, work.context, work.num_beams)
        if work.device == "cpu" and work.offload != "disk":  # Only those that get written.
            filled = count_pages(work.sequence_length)
            # The beams of a prompt read one source.
            return min(pool, self.slots * filled) + has_sources * work.rows * filled
        # Each cache has a spare page, for padding.
        return pool + 1 + has_sources * (self.slots * count_pages(work.context) + 1)
