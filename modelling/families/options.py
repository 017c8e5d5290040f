"""Read and check the config options that all families share."""

from typing import Any, Dict, Mapping

#: Options that change the computation unless they are empty or false, and what they ask for.
_UNIMPLEMENTED = {
    "add_cross_attention": "cross-attention",
    "pruned_heads": "pruned heads",
    "quantization_config": "quantised weights",
}
_MODEL_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def unimplemented(option: str, feature: str) -> ValueError:
    return ValueError(
        f"The model's config sets {option}, but podtune does not implement {feature}. "
        "Use a model without it."
    )


def refuse_unimplemented(options: Mapping[str, Any], has_encoder: bool = False) -> None:
    if options.get("is_encoder_decoder") not in (None, has_encoder):
        feature = f"this family {'without' if has_encoder else 'with'} an encoder"
        raise unimplemented(f"is_encoder_decoder to {str(not has_encoder).lower()}", feature)
    for option, feature in _UNIMPLEMENTED.items():
        if options.get(option):
            raise unimplemented(option, feature)
    if options.get("is_causal") is False:
        raise unimplemented("is_causal to false", "attention to later tokens")
    if any(name in (options.get("auto_map") or ()) for name in _MODEL_CLASSES):
        raise unimplemented("auto_map", "a network that a repository's own code defines")
    for option in ("rope_scaling", "rope_parameters"):
        rope = options.get(option) or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"The model's {option} must be a mapping, not {rope!r}.")
        for kind in (rope.get("rope_type"), rope.get("type")):
            if kind not in (None, "default"):
                raise unimplemented(f"{option} of type {kind!r}", "scaled rotation")


def with_aliases(options: Mapping[str, Any], **aliases: str) -> Dict[str, Any]:
    """Let common names override a family's own, as Transformers does: `own_name="common"`."""
    return {**options, **{own: options[name] for own, name in aliases.items() if name in options}}
