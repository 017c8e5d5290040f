"""T5, and with a gated feed-forward its version 1.1 and Flan-T5."""

from dataclasses import replace
from typing import Any, Dict, Mapping

from .family import Family, Stored, linear, tensor
from .options import unimplemented, with_aliases

#: Our own key, for whether the files hold one table or two: Transformers 5 says "tied" of both.
TIED, SCALED = "head_is_embedding", "scale_decoder_outputs"
TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_LEAST_POSITIONS = 4096  # It has no limit of its own, but a program needs one.
_ALIASES = {"d_model": "hidden_size", "num_heads": "num_attention_heads", "d_kv": "head_dim"}


def _translate(given: Mapping[str, Any]) -> Dict[str, Any]:
    options = with_aliases(given, **_ALIASES, num_layers="num_hidden_layers")
    if options.get("is_decoder"):
        raise unimplemented("is_decoder", "a T5 without its encoder")
    kind = options.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else str(kind).replace("gated-", "", 1)
    said_tied = options.get("tie_word_embeddings") is not False
    scaled = options.get(SCALED, said_tied)
    sizes = options.get("num_layers", 6), options.get("num_heads", 8), options.get("d_ff", 2048)
    return {
        "vocab_size": options.get("vocab_size", 32128),
        "hidden_size": options.get("d_model", 512),
        "encoder": sizes,
        "layers": options.get("num_decoder_layers") or given.get("num_layers", 6),  # Not its alias.
        "heads": sizes[1],
        "ff_size": sizes[2],
        "head_dim": options.get("d_kv", 64),
        "max_positions": max(options.get("n_positions") or 0, _LEAST_POSITIONS),
        "activation": options.get("dense_act_fn", activation),
        "gated": options.get("is_gated_act", activation != kind),
        "rms_norm": True,
        "norm_eps": options.get("layer_norm_epsilon", 1e-6),
        "rotary_dim": 0,
        "distance_buckets": options.get("relative_attention_num_buckets", 32),
        "max_distance": options.get("relative_attention_max_distance", 128),
        "scaled_scores": False,
        "parallel_block": False,
        "attention_output_bias": False,
        "cross_attention_bias": False,
        "feed_forward_bias": False,
        "head_bias": False,
        "tied_head": options.get(TIED, said_tied and scaled),
        "scaled_output": scaled,
        "decoder_start_id": options.get("decoder_start_token_id", options.get("pad_token_id", 0)),
        "vocab_multiple": 8,
        "dropout": [options.get("dropout_rate", 0.1)] * 4,
        "final_dropout": True,
    }


def _older_spelling(options: Mapping[str, Any]) -> Dict[str, Any]:
    """Transformers 4 has one key for both tying and scaling."""
    fields = _translate(options)
    tied, scaled = fields["tied_head"], fields["scaled_output"]
    start = {"decoder_start_token_id": fields["decoder_start_id"]}
    return {"tie_word_embeddings": tied and scaled, SCALED: scaled, TIED: tied, **start}


def _family(*inputs: str) -> Family:
    scopes = {"model": "", "head": "lm_head."}
    tensors: Dict[str, Dict[str, Stored]] = {"head": {"weight": tensor("weight")}}
    for ours, side, last in (("encoder.", "encoder", 1), ("", "decoder", 2)):
        block = f"{side}.block.#.layer."
        norms = {"norm": 0, "cross_norm": 1, "second_norm": last}
        scopes[f"{ours}embeddings"] = ""
        tensors[f"{ours}embeddings"] = {"word.weight": tensor(TABLES[0])}
        scopes[f"{ours}blocks.#"] = f"{side}.block.#."
        tensors[f"{ours}blocks.#"] = {
            f"{name}.weight": tensor(f"layer.{n}.layer_norm.weight") for name, n in norms.items()
        }
        scopes[f"{ours}blocks.#.attention"] = f"{block}0.SelfAttention."
        tensors[f"{ours}blocks.#.attention"] = {
            "qkv.weight": linear("q", "k", "v"),
            "distance_bias": tensor("relative_attention_bias.weight"),
            "output.weight": linear("o"),
        }
        scopes[f"{ours}blocks.#.feed_forward"] = f"{block}{last}.DenseReluDense."
        tensors[f"{ours}blocks.#.feed_forward"] = {
            "intermediate.weight": linear(*inputs),
            "output.weight": linear("wo"),
        }
        scopes[f"{ours}norm"] = f"{side}.final_layer_norm."
        tensors[f"{ours}norm"] = {"weight": tensor("weight")}
    scopes["blocks.#.cross_attention"] = "decoder.block.#.layer.1.EncDecAttention."
    tensors["blocks.#.cross_attention"] = {
        "query.weight": linear("q"),
        "key_value.weight": linear("k", "v"),
        "output.weight": linear("o"),
    }
    return Family(
        name="T5",
        architecture="T5ForConditionalGeneration",
        translate=_translate,
        scopes=scopes,
        tensors=tensors,
        stale=("EncDecAttention.relative_attention_bias.weight",),
        aliases=dict.fromkeys(TABLES[1:], TABLES[0]),
        older_spelling=_older_spelling,
        overflows_float16=True,
    )


T5 = replace(_family("wi"), gated=_family("wi_0", "wi_1"))
