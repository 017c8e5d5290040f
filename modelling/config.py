"""A model's architecture, in the same terms for every family, and how it is executed."""

from dataclasses import dataclass, replace
from typing import Any, Dict, Mapping, Optional, Tuple

import popxl
from popxl import ops

from .families import Family, family_of
from .families.family import EMBEDDING, ENCODER_EMBEDDING, HEAD, HEAD_BIAS, Stored
from .families.options import refuse_cache_limits, refuse_unimplemented
from .heads import Heads
from .lora import ADAPTER, TOKEN_ROWS, LoRA, is_adapter
from .quantization import ROUNDING_RULE, Rounding

ACTIVATIONS = {
    "gelu": ops.geluerf,
    "gelu_fast": ops.gelu,
    "gelu_new": ops.gelu,
    "gelu_pytorch_tanh": ops.gelu,
    "relu": ops.relu,
    "silu": ops.swish,
    "swish": ops.swish,
}


@dataclass(frozen=True)
class Execution:
    """How a model is split. The first three fields are public, and the programs set the rest."""

    tensor_parallel: int = 1
    #: Between split regions, each shard holds only its share of the tokens.
    sequence_parallel: bool = False
    #: Overlap sequence parallelism's gathers and reduce-scatters with the neighbouring matmuls.
    fuse_sequence_parallel: bool = False
    #: Use popxl_torch's fused ops, which need its fast mode. Otherwise the graphs are plain PopXL.
    fused: bool = False
    data_parallel: int = 1
    #: Plain attention takes its queries in this many pieces, so that few scores are live at once.
    attention_serialisation: int = 1
    #: Keep each phase's code in remote memory, and load it just before it runs.
    remote_code_load: bool = False


@dataclass(frozen=True)
class Dropout:
    """Probabilities, which apply only where a layer is given a seed."""

    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0
    activation: float = 0.0
    layer: float = 0.0  # Dropping whole blocks is not implemented, so this one refuses a seed.


@dataclass(frozen=True)
class Encoder:
    """The sizes in which an encoder may differ from its decoder."""

    layers: int
    heads: int
    ff_size: int


@dataclass(frozen=True)
class ModelConfig:
    """The settings of every layer. Start with `from_hf`, and change it with `replace`."""

    family: Family
    vocab_size: int
    hidden_size: int
    ff_size: int
    layers: int
    heads: int
    max_positions: int
    activation: str
    norm_eps: float
    #: How many channels of each head get rotary embeddings. With 0, position embeddings are added.
    rotary_dim: int
    #: Attention and feed-forward take the same input, instead of running one after the other.
    parallel_block: bool
    attention_output_bias: bool
    head_bias: bool
    tied_head: bool
    #: In a parallel block, one norm feeds both.
    shared_norm: bool = False
    qkv_bias: bool = False
    feed_forward_bias: bool = True
    cross_attention_bias: bool = True
    #: The feed-forward's activation is a gate on a second projection.
    gated: bool = False
    #: Key heads, and value heads, each of which serves equally many query heads. None: `heads`.
    key_value_heads: Optional[int] = None
    #: The channels of a head. None: `hidden_size / heads`.
    head_dim: Optional[int] = None
    #: Norms subtract no mean, and have no bias.
    rms_norm: bool = False
    #: Such a norm multiplies by its weight plus this.
    norm_offset: float = 0.0
    #: Each query head and key head has such a norm, before it is rotated.
    head_norms: bool = False
    #: Each branch's output has a norm, before it is added to the residual.
    output_norms: bool = False
    rotary_base: float = 10000
    #: What the frequency of each pair of channels is divided by. Empty: 1.
    rotary_divisors: Tuple[float, ...] = ()
    #: The factor on the rotation's sines and cosines.
    rotary_magnitude: float = 1.0
    #: These blocks rotate with `local_rotary_base`, and with no divisors or magnitude.
    local_blocks: Tuple[int, ...] = ()
    local_rotary_base: float = 10000
    #: If positive, self-attention learns a bias for so many ranges of distance, up to
    #: `max_distance`. All the blocks of a stack share it, and there are no position embeddings.
    distance_buckets: int = 0
    max_distance: int = 128
    #: For each block, how many positions a token attends to, its own included. Empty: all.
    windows: Tuple[int, ...] = ()
    #: Whether attention scores are divided by the square root of the head size.
    scaled_scores: bool = True
    #: What stands for the head size there, if it is another number.
    score_divisor: Optional[float] = None
    #: Whether they are also divided by the block's number, counted from 1.
    scores_shrink_with_depth: bool = False
    #: A token's logits share a large offset, so half precision would lose their differences.
    offset_logits: bool = False
    #: A norm comes before each branch, not after the residual sum.
    norm_first: bool = True
    final_norm: bool = True
    #: The embeddings' dropout is applied again after the final norm.
    final_dropout: bool = False
    #: The head's input is divided by the square root of `hidden_size`.
    scaled_output: bool = False
    embedding_norm: bool = False
    #: Token embeddings are multiplied by the square root of `hidden_size`.
    scaled_embeddings: bool = False
    sinusoidal_positions: bool = False
    #: The row of the learned position embeddings that position 0 uses.
    position_offset: int = 0
    #: A token whose embedding gets no gradient from being looked up.
    padding_id: Optional[int] = None
    #: Each shard's part of the vocabulary is padded to a multiple of this.
    vocab_multiple: int = 1
    frozen_head_bias: bool = False
    #: If set, the other fields describe the decoder, whose blocks have cross-attention.
    encoder: Optional[Encoder] = None
    shared_embeddings: bool = True
    decoder_start_id: Optional[int] = None
    #: A token does not attend to later ones. False in an encoder.
    causal: bool = True
    #: If set, only the adapters are trained, and the rows or tables that it names.
    lora: Optional[LoRA] = None
    #: 4 or 8 quantises the linears of the blocks to that many bits. See `rounds_head`.
    weight_bits: int = 0
    rounding_rule: int = ROUNDING_RULE
    #: The model's files hold the quantised tensors, so they are not worked out from its weights.
    reads_codes: bool = False
    dropout: Dropout = Dropout()
    dtype: popxl.dtype = popxl.float32
    execution: Execution = Execution()

    @classmethod
    def from_hf(
        cls,
        hf_config: Any,
        tensor_parallel: int = 1,
        dtype: popxl.dtype = popxl.float32,
        fused: bool = False,
    ) -> "ModelConfig":
        """Translate a Transformers config, or the dictionary in a `config.json`."""
        if not isinstance(hf_config, Mapping) and not hasattr(hf_config, "to_dict"):
            raise TypeError(
                "from_hf takes a Transformers config or its dictionary, such as `model.config`, "
                f"not a {type(hf_config).__name__}."
            )
        options = hf_config if isinstance(hf_config, Mapping) else hf_config.to_dict()
        family = family_of(options)
        refuse_unimplemented(options, family.has_encoder, family.follows)
        fields = family.translate(options)
        refuse_cache_limits(options, fields["max_positions"], family.follows)
        fields["dropout"] = Dropout(*fields["dropout"])
        if family.has_encoder:
            fields["encoder"] = Encoder(*fields["encoder"])
        execution = Execution(tensor_parallel, fused=fused)
        return cls(family, **fields, dtype=dtype, execution=execution)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def attention_heads(self) -> Heads:
        return Heads(
            self.heads, self.key_value_heads or self.heads, self.head_size, self.rotary_dim
        )

    @property
    def embeds_positions(self) -> bool:
        return not (self.rotary_dim or self.distance_buckets)

    @property
    def logits_dtype(self) -> popxl.dtype:
        """The type of the logits, and of the weights of an untied head that returns them."""
        return popxl.float32 if self.offset_logits else self.dtype

    @property
    def has_dropout(self) -> bool:
        """Whether any dropout is on, so that training needs a seed."""
        return any(vars(self.dropout).values()) or bool(self.lora and self.lora.dropout)

    def window(self, block: int) -> int:
        """Return how many positions a token attends to in this block."""
        return min([self.max_positions, *self.windows[block : block + 1]])

    def score_scale(self, block: int) -> float:
        """Return the factor on this block's self-attention scores."""
        scale = (self.score_divisor or self.head_size) ** -0.5 if self.scaled_scores else 1.0
        return scale / (block + 1) if self.scores_shrink_with_depth else scale

    def of_encoder(self) -> "ModelConfig":
        """Return the config of the encoder's layers."""
        if self.encoder is None:
            raise ValueError(f"This {self.family.name} has no encoder.")
        return replace(self, **vars(self.encoder), encoder=None, causal=False)

    @property
    def rounding(self) -> Optional[Rounding]:
        """The rules differ only for 4 bits."""
        rule = self.rounding_rule if self.weight_bits == 4 else 1
        return Rounding(self.weight_bits, rule) if self.weight_bits else None

    def rounded(self, rounding: Optional[Rounding]) -> "ModelConfig":
        """Return the config with weights that are quantised so, or not at all."""
        bits, rule = rounding or Rounding(0)
        return replace(self, weight_bits=bits, rounding_rule=rule, reads_codes=False)

    @property
    def rounds_head(self) -> bool:
        """Whether the head has 8 bits. Under adapters it stays whole, and so may stay tied."""
        return bool(self.weight_bits) and self.lora is None

    @property
    def tables(self) -> Dict[str, str]:
        """Map each embedding, and the head, to the first of those that it is tied to."""
        owners = {table: table for table in self.family.tables}
        if self.family.has_encoder and self.shared_embeddings:
            owners[EMBEDDING] = ENCODER_EMBEDDING
        return {**owners, HEAD: owners[EMBEDDING]} if self.tied_head else owners

    def trains(self, parameter: str) -> bool:
        """Return whether a parameter, named by its path in the whole model, is trained."""
        if parameter == HEAD_BIAS:
            return not self.frozen_head_bias and self.trains(HEAD)
        if self.lora and parameter in self.family.tables:
            tied = (own for own, owner in self.tables.items() if owner == self.tables[parameter])
            return any(self.lora.names_table(self.family, table) for table in tied)
        return not self.lora or is_adapter(parameter)

    def stored(self, parameter: str, within: str = "") -> Stored:
        """Like `Family.stored`, but also for LoRA's parameters, which PEFT's files store."""
        if not self.lora or not is_adapter(parameter):
            return self.family.stored(parameter, within)
        linear, _, matrix = parameter.partition(f".{ADAPTER}.")
        if matrix == "weight":  # Some tokens' rows, beside a table.
            (table,) = self.family.stored(
                HEAD if linear == "head" else f"{linear}.word.weight"
            ).names
            return Stored((table[: -len("weight")] + TOKEN_ROWS,))
        return self.lora.stored(self.family.stored(f"{linear}.weight", within), matrix)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_options()
        family = self.family if self.shared_embeddings else self.family.unshared or self.family
        family = family.gated or family if self.gated else family
        object.__setattr__(self, "family", family.with_heads(self.attention_heads))

    def _check_options(self) -> None:
        if not isinstance(self.dtype, popxl.dtype) or not self.dtype.is_floating_point:
            raise ValueError(
                f"dtype must be a floating-point type of PopXL's, such as popxl.float16, "
                f"not {self.dtype!r}."
            )
        if self.shared_norm and not self.parallel_block:
            raise ValueError("Only a parallel block can share its norm.")
        if self.parallel_block and (self.encoder or not self.norm_first):
            raise ValueError("A parallel block has its norm first, and no cross-attention.")
        if self.output_norms and (self.parallel_block or self.encoder or not self.norm_first):
            raise ValueError("output_norms are for a decoder's branches in turn, with norm_first.")
        if (self.head_norms or self.norm_offset) and not self.rms_norm:
            raise ValueError("head_norms and norm_offset need rms_norm.")
        if self.distance_buckets and not 4 <= self.distance_buckets < 2 * self.max_distance:
            raise ValueError(
                f"{self.distance_buckets} buckets cannot hold the distances up to "
                f"{self.max_distance}. There must be 4 or more, and under twice that distance."
            )
        if self.distance_buckets and self.sinusoidal_positions:
            raise ValueError("Sinusoidal positions clash with distance_buckets.")
        if self.rotary_dim and self.sinusoidal_positions:
            raise ValueError(f"Sinusoidal positions clash with a rotary_dim of {self.rotary_dim}.")
        if self.execution.fuse_sequence_parallel and not self.execution.sequence_parallel:
            raise ValueError("fuse_sequence_parallel needs sequence_parallel.")
        tokens = {"padding": self.padding_id, "decoder's start": self.decoder_start_id}
        for name, token in tokens.items():
            if token is not None and token not in range(self.vocab_size):
                raise ValueError(
                    f"The {name} token, {token!r}, is not among the model's {self.vocab_size}."
                )
        if self.weight_bits not in (0, 4, 8):
            raise ValueError(f"Weights can be quantised to 4 or 8 bits, not {self.weight_bits}.")
        if self.lora:
            self.lora.check(self.family, self.vocab_size)
        if self.encoder:
            if self.decoder_start_id is None:
                raise ValueError("A model with an encoder needs a decoder_start_token_id.")
            self.of_encoder()  # checks the encoder's sizes

    def _check_values(self) -> None:
        optional = [n for n in ("key_value_heads", "head_dim") if getattr(self, n) is not None]
        required = ("vocab_size", "hidden_size", "ff_size", "layers", "heads", "max_positions")
        for name in (*required, *optional):
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"The model's {name} must be a positive integer, not {size!r}.")
        numbers = {"norm's epsilon": self.norm_eps, "rotary base": self.rotary_base}
        numbers.update({f"{place} dropout": p for place, p in vars(self.dropout).items()})
        for name, number in numbers.items():
            if not isinstance(number, (int, float)) or not number >= 0:
                raise ValueError(
                    f"The model's {name} must be a number of 0 or more, not {number!r}."
                )
        if self.hidden_size % self.heads and not self.head_dim:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.hidden_size}.")
        self.attention_heads.check(self.execution.tensor_parallel)
        for base in (self.rotary_base, self.local_rotary_base):
            if not base > 0:
                raise ValueError(f"The rotary base must be positive, not {base}.")
        if self.score_divisor is not None and not self.score_divisor > 0:
            raise ValueError(f"The scores' divisor must be positive, not {self.score_divisor}.")
        divisors = self.rotary_divisors
        if divisors and (2 * len(divisors) != self.rotary_dim or not min(divisors) > 0):
            raise ValueError(
                f"Scaled rotation needs {self.rotary_dim // 2} positive factors, not {divisors}."
            )
        if self.windows and (len(self.windows) != self.layers or min(self.windows) < 1):
            raise ValueError(f"The windows {self.windows} do not suit {self.layers} layers.")
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"The activation function {self.activation!r} is not implemented. "
                f"These are: {', '.join(ACTIVATIONS)}."
            )
        if not all(0 <= p < 1 for p in vars(self.dropout).values()):
            raise ValueError(f"Dropout must be at least 0 and below 1, unlike {self.dropout}.")
