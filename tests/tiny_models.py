"""Tiny Transformers models, the reference that podtune is compared with."""

import torch
import transformers

from podtune.model_files.tiny import byte_tokenizer

FAMILIES = ("gptj", "gpt_neo")
ALL_FAMILIES = (*FAMILIES, "gpt_neox", "gpt2", "codegen")
LLAMA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text")
T5_FAMILIES = ("t5", "flan_t5")
SEQ2SEQ_FAMILIES = ("bart", "marian", "pegasus")
EOS = 256

_SHARED = {
    "vocab_size": 257,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
_SEQ2SEQ = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 96,
    "encoder_ffn_dim": 128,
    "dropout": 0.0,
    "pad_token_id": 1,
    "decoder_start_token_id": EOS,
    "forced_eos_token_id": None,
}
_LLAMA = {"intermediate_size": 53, "num_key_value_heads": 2, "pad_token_id": 1}
_QWEN = {**_LLAMA, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
_T5 = {
    "d_kv": 6,
    "d_ff": 53,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "dropout_rate": 0.0,
    "pad_token_id": 1,
    "decoder_start_token_id": EOS,
}
_OWN = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "mistral": {**_LLAMA, "sliding_window": 5, "head_dim": 12},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 12},
    "phi3": {**_LLAMA, "partial_rotary_factor": 0.5, "sliding_window": 7},
    "gemma3_text": {
        **_LLAMA,
        "num_key_value_heads": 1,
        "head_dim": 10,
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 7,
    },
    "t5": _T5,
    "flan_t5": {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _SEQ2SEQ,
    "marian": {**_SEQ2SEQ, "scale_embedding": True, "activation_function": "swish"},
    "pegasus": {**_SEQ2SEQ, "scale_embedding": True, "activation_function": "relu"},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_neox": {"intermediate_size": 128, "rotary_pct": 0.5},
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "codegen": {"rotary_dim": 4},
}


def build(family, seed=0, **config_overrides):
    """A model in eval mode with every parameter random: zero biases would hide sharding faults."""
    config_class = transformers.CONFIG_MAPPING["t5" if family in T5_FAMILIES else family]
    options = {**_SHARED, **_OWN[family], **config_overrides}
    options = {config_class.attribute_map.get(key, key): value for key, value in options.items()}
    is_seq2seq = family in (*SEQ2SEQ_FAMILIES, *T5_FAMILIES)
    loader = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = loader.from_config(config_class(**options), attn_implementation="eager")
    if family == "flan_t5":  # Transformers 5 unties a T5's head only when it loads one.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm_scale = parameter.dim() == 1 and name.endswith(".weight")
            is_norm_scale &= family != "gemma3_text"  # which adds 1
            if not (family in ("marian", "pegasus") and "embed_positions" in name):  # sinusoids
                parameter.normal_(1.0 if is_norm_scale else 0.0, 0.2, generator=generator)
            # T5 keeps these scales in its weights. Without them, three steps of Adam turn rounding
            # into differences of 0.005 between Transformers' own float32 and float64.
            if family in T5_FAMILIES and name.endswith((".q.weight", "shared.weight")):
                parameter *= 5 if name == "shared.weight" else model.config.d_kv**-0.5
        if family in SEQ2SEQ_FAMILIES:
            model.final_logits_bias.normal_(0.0, 0.2, generator=generator)
    return model.eval()


def tokenizer():
    """A tokenizer whose ids are the bytes of the text, followed by the end-of-text token."""
    return byte_tokenizer()


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
