"""Read and check the config options that all families share."""

from typing import Any, Collection, Dict, Mapping, Optional, Tuple

#: Options that change the computation unless they are empty or false, and what they ask for.
_UNIMPLEMENTED = {
    "add_cross_attention": "cross-attention",
    "num_kv_shared_layers": "keys and values that layers share",
    "per_layer_config": "options that differ by layer",
    "pruned_heads": "pruned heads",
    "quantization_config": "quantised weights",
}
ROTATION, WINDOW, LAYER_TYPES = "rope_scaling", "sliding_window", "layer_types"
OWN_CODE = "auto_map"
FULL, SLIDING = "full_attention", "sliding_attention"
_MODEL_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def unimplemented(option: str, feature: str) -> ValueError:
    return ValueError(
        f"The model's config sets {option}, but podtune does not implement {feature}. "
        "Use a model without it."
    )


def refuse_unimplemented(
    options: Mapping[str, Any], has_encoder: bool = False, followed: Collection[str] = ()
) -> None:
    if options.get("is_encoder_decoder") not in (None, has_encoder):
        feature = f"this family {'without' if has_encoder else 'with'} an encoder"
        raise unimplemented(f"is_encoder_decoder to {str(not has_encoder).lower()}", feature)
    for option, feature in _UNIMPLEMENTED.items():
        if options.get(option):
            raise unimplemented(option, feature)
    if options.get("is_causal") is False:
        raise unimplemented("is_causal to false", "attention to later tokens")
    has_own_code = any(name in (options.get(OWN_CODE) or ()) for name in _MODEL_CLASSES)
    if has_own_code and OWN_CODE not in followed:
        raise unimplemented(OWN_CODE, "a network that a repository's own code defines")
    for option in ("rope_scaling", "rope_parameters"):
        rope = options.get(option) or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"The model's {option} must be a mapping, not {rope!r}.")
        for kind in (rope.get("rope_type"), rope.get("type")):
            if kind not in (None, "default") and ROTATION not in followed:
                raise unimplemented(f"{option} of type {kind!r}", "scaled rotation in this family")


def refuse_cache_limits(
    options: Mapping[str, Any], positions: Any, followed: Collection[str] = ()
) -> None:
    """Raise for options that make Transformers forget tokens as it generates, in any family."""
    for option in (WINDOW, "attention_chunk_size"):
        if option not in followed and options.get(option) and options[option] < positions:
            raise unimplemented(option, "that limit on attention in this family")
    if LAYER_TYPES not in followed and set(options.get(LAYER_TYPES) or ()) - {FULL}:
        raise unimplemented(LAYER_TYPES, "layers of several kinds in this family")


def windows(kinds: Collection[str], window: Optional[int], positions: int) -> Tuple[int, ...]:
    """Return each block's window, from `layer_types`."""
    for kind in set(kinds) - {FULL, SLIDING}:
        raise unimplemented(f"layer_types to {kind!r}", "that kind of layer")
    if SLIDING in kinds and window is None:
        raise ValueError(f"The model's layer_types has {SLIDING}, but it has no sliding_window.")
    return tuple(positions if window is None or kind == FULL else window for kind in kinds)


def with_aliases(options: Mapping[str, Any], **aliases: str) -> Dict[str, Any]:
    """Let common names override a family's own, as Transformers does: `own_name="common"`."""
    return {**options, **{own: options[name] for own, name in aliases.items() if name in options}}
