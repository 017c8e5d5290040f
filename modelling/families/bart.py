"""BART, and Marian and Pegasus, which have its tensors but other norms and positions."""

import functools
from dataclasses import replace
from typing import Any, Dict, Mapping

from .family import Family, Stored, linear, norm, tensor
from .options import unimplemented, with_aliases

_SHARED = "model.shared.weight"
_SHARING = "share_encoder_decoder_embeddings"
_TABLES = [f"model.{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
_DEFAULTS = {
    "vocab_size": 50265,
    "max_position_embeddings": 1024,
    "d_model": 1024,
    **{f"{side}_layers": 12 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 16 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 4096 for side in ("encoder", "decoder")},
    "activation_function": "gelu",
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "scale_embedding": False,
    "tie_word_embeddings": True,
}


def _translate(
    defaults: Mapping[str, Any], fixed: Mapping[str, Any], given: Mapping[str, Any]
) -> Dict[str, Any]:
    options = {**_DEFAULTS, **defaults, **with_aliases(given, d_model="hidden_size")}
    if options.get("decoder_vocab_size") not in (None, options["vocab_size"]):
        raise unimplemented("decoder_vocab_size", "a second vocabulary")
    if _SHARING not in defaults and not options.get(_SHARING, True):
        raise ValueError(
            f"The model's config sets {_SHARING} to false, which Transformers heeds only in "
            "Marian. Remove it, and for separate embeddings set tie_word_embeddings to false."
        )
    tied, dropout = options["tie_word_embeddings"], options["dropout"]
    layerdrop = max(options.get(f"{side}_layerdrop") or 0 for side in ("encoder", "decoder"))
    within = options["attention_dropout"], dropout, options["activation_dropout"]
    sizes = ("layers", "attention_heads", "ffn_dim")
    return {
        "vocab_size": options["vocab_size"],
        "hidden_size": options["d_model"],
        "ff_size": options["decoder_ffn_dim"],
        "layers": options["decoder_layers"],
        "heads": options["decoder_attention_heads"],
        "encoder": [options[f"encoder_{size}"] for size in sizes],
        "max_positions": options["max_position_embeddings"],
        "activation": options["activation_function"],
        "norm_eps": 1e-5,
        "rotary_dim": 0,
        "parallel_block": False,
        "qkv_bias": True,
        "attention_output_bias": True,
        "head_bias": True,
        "frozen_head_bias": True,
        "tied_head": tied,
        # As in Transformers 5, where untying the head unties the two embeddings as well.
        "shared_embeddings": tied and options.get(_SHARING, True),
        "scaled_embeddings": options["scale_embedding"],
        "padding_id": options["pad_token_id"],
        "decoder_start_id": options["decoder_start_token_id"],
        "vocab_multiple": 8,
        "dropout": [dropout, *within, layerdrop],
        **fixed,
    }


def _projections(ours: str, *theirs: str) -> Dict[str, Stored]:
    biases = Stored(tuple(f"{name}.bias" for name in theirs))
    return {f"{ours}.weight": linear(*theirs), f"{ours}.bias": biases}


def _output(theirs: str) -> Dict[str, Stored]:
    return {"output.weight": linear(theirs), "bias": tensor(f"{theirs}.bias")}


def _tensors(shared: bool) -> Dict[str, Dict[str, Stored]]:
    tensors = {
        "blocks.#.cross_attention": {
            **_projections("query", "q_proj"),
            **_projections("key_value", "k_proj", "v_proj"),
            **_output("out_proj"),
        },
        "head": {
            "weight": tensor("lm_head.weight"),
            "bias": Stored(("final_logits_bias",), as_row=True),
        },
    }
    for ours, side in (("encoder.", "encoder"), ("", "decoder")):
        tensors[f"{ours}embeddings"] = {
            "word.weight": tensor("shared.weight" if shared else f"{side}.embed_tokens.weight"),
            "positions": tensor(f"{side}.embed_positions.weight"),
            **norm("norm", f"{side}.layernorm_embedding"),
        }
        tensors[f"{ours}blocks.#"] = {
            **norm("norm", "self_attn_layer_norm"),
            **norm("cross_norm", "encoder_attn_layer_norm"),
            **norm("second_norm", "final_layer_norm"),
        }
        tensors[f"{ours}blocks.#.attention"] = {
            **_projections("qkv", "q_proj", "k_proj", "v_proj"),
            **_output("out_proj"),
        }
        tensors[f"{ours}blocks.#.feed_forward"] = {
            **_projections("intermediate", "fc1"),
            **_output("fc2"),
        }
        tensors[f"{ours}norm"] = {"weight": tensor("weight"), "bias": tensor("bias")}
    return tensors


def _scopes() -> Dict[str, str]:
    scopes = {"model": "model.", "head": ""}
    for ours, side in (("encoder.", "model.encoder"), ("", "model.decoder")):
        scopes[f"{ours}embeddings"] = "model."
        scopes[f"{ours}blocks.#"] = scopes[f"{ours}blocks.#.feed_forward"] = f"{side}.layers.#."
        scopes[f"{ours}blocks.#.attention"] = f"{side}.layers.#.self_attn."
        scopes[f"{ours}norm"] = f"{side}.layer_norm."
    return {**scopes, "blocks.#.cross_attention": "model.decoder.layers.#.encoder_attn."}


def _family(name: str, architecture: str, defaults: Mapping[str, Any], **fixed: Any) -> Family:
    # Sinusoids are computed, so a stored table of them is not needed.
    sinusoids = ("embed_positions.weight",) if fixed.get("sinusoidal_positions") else ()
    stale = ("encoder.version", "decoder.version", *sinusoids)
    shared = Family(
        name=name,
        architecture=architecture,
        translate=functools.partial(_translate, defaults, fixed),
        scopes=_scopes(),
        tensors=_tensors(shared=True),
        stale=stale,
        aliases=dict.fromkeys(_TABLES, _SHARED),
        zero_if_missing=("final_logits_bias",),
    )
    unshared = replace(shared, tensors=_tensors(shared=False), stale=(*stale, _SHARED), aliases={})
    return replace(shared, unshared=unshared)


BART = _family(
    "BART",
    "BartForConditionalGeneration",
    {"pad_token_id": 1, "decoder_start_token_id": 2},
    norm_first=False,
    final_norm=False,
    embedding_norm=True,
    position_offset=2,
)
MARIAN = _family(
    "Marian",
    "MarianMTModel",
    {"vocab_size": 58101, "pad_token_id": 58100, "decoder_start_token_id": 58100, _SHARING: True},
    norm_first=False,
    final_norm=False,
    sinusoidal_positions=True,
)
PEGASUS = _family(
    "Pegasus",
    "PegasusForConditionalGeneration",
    {"pad_token_id": 0, "decoder_start_token_id": 0},
    sinusoidal_positions=True,
)
