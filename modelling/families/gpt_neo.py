"""GPT-Neo: learned positions, unscaled scores, and local attention in some blocks."""

from typing import Any, Dict, List, Mapping

from .family import Family, linear, norm, tensor
from .gptj import GPTJ
from .options import with_aliases


def _layer_kinds(options: Mapping[str, Any], layers: int) -> List[str]:
    if options.get("attention_layers"):
        return list(options["attention_layers"])
    runs = options.get("attention_types") or [[["global", "local"], layers // 2]]
    if isinstance(runs[-1], int):  # finetuneanon's fork omits the outer list
        runs = [runs]
    return [kind for kinds, count in runs for kind in list(kinds) * count]


def _translate(options: Mapping[str, Any]) -> Dict[str, Any]:
    options = with_aliases(options, num_heads="num_attention_heads", num_layers="num_hidden_layers")
    width, layers = options.get("hidden_size", 2048), options.get("num_layers", 24)
    positions = options.get("max_position_embeddings", 2048)
    windows = {"global": positions, "local": options.get("window_size", 256)}
    kinds = _layer_kinds(options, layers)
    if not windows.keys() >= set(kinds):
        raise ValueError(f"attention_layers may be 'global' or 'local', unlike {kinds}.")
    return {
        "vocab_size": options.get("vocab_size", 50257),
        "hidden_size": width,
        "ff_size": options.get("intermediate_size") or 4 * width,
        "layers": layers,
        "heads": options.get("num_heads", 16),
        "max_positions": positions,
        "activation": options.get("activation_function", "gelu_new"),
        "norm_eps": options.get("layer_norm_epsilon", 1e-5),
        "rotary_dim": 0,
        "parallel_block": False,
        "attention_output_bias": True,
        "head_bias": False,
        "tied_head": options.get("tie_word_embeddings", True),
        "windows": tuple(windows[kind] for kind in kinds),
        "scaled_scores": False,
        "dropout": [
            options.get(f"{place}_dropout", 0.0) for place in ("embed", "attention", "resid")
        ],
    }


GPT_NEO = Family(
    name="GPT-Neo",
    architecture="GPTNeoForCausalLM",
    translate=_translate,
    scopes=GPTJ.scopes,
    tensors={
        **GPTJ.tensors,
        "embeddings": {"word.weight": tensor("wte.weight"), "positions": tensor("wpe.weight")},
        "blocks.#": {**norm("norm", "ln_1"), **norm("second_norm", "ln_2")},
        "blocks.#.attention": {
            "qkv.weight": linear("attention.q_proj", "attention.k_proj", "attention.v_proj"),
            "output.weight": linear("attention.out_proj"),
            "bias": tensor("attention.out_proj.bias"),
        },
        "blocks.#.feed_forward": {
            "intermediate.weight": linear("c_fc"),
            "intermediate.bias": tensor("c_fc.bias"),
            "output.weight": linear("c_proj"),
            "bias": tensor("c_proj.bias"),
        },
    },
    stale=("attn.attention.bias", "attn.attention.masked_bias"),
)
