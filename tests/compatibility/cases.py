"""The models, data and jobs whose results are stored. Changing any means recording again.

The release runs this file too, so it uses only the public interface.
"""

import json
import string
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import podtune
from modelling import ModelConfig, checkpoint_shapes

STORED = Path(__file__).with_name("stored")

# 29 tokens, so that two replicas need padding. Byte-level BPE spells a space as U+0120.
_TOKENS = ["<pad>", "<end>", "\u0120", *string.ascii_lowercase]
_IDS = {"vocab_size": len(_TOKENS), "bos_token_id": 1, "eos_token_id": 1}
_GPT = {**_IDS, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 32}
_GPT_DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.15}
_NEO = {
    **_IDS,
    "model_type": "gpt_neo",
    "hidden_size": 32,
    "num_heads": 4,
    "num_layers": 2,
    "max_position_embeddings": 32,
}
_ENCODER_DECODER = {
    **_IDS,
    "is_encoder_decoder": True,
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
    "dropout": 0.0,
}
FAMILIES = {
    "gptj": {**_GPT, **_GPT_DROPOUT, "model_type": "gptj", "rotary_dim": 4},
    "codegen": {**_GPT, "model_type": "codegen", "rotary_dim": 4},
    "gpt2": {**_GPT, **_GPT_DROPOUT, "model_type": "gpt2"},
    "gpt_neo": {**_NEO, "attention_layers": ["global", "local"], "window_size": 4},
    "finetuneanon": {
        **_NEO,
        "attention_layers": ["global", "global"],
        "jax": True,
        "rotary": True,
        "rotary_dim": 4,
    },
    "gpt_neox": {
        **_IDS,
        "model_type": "gpt_neox",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "max_position_embeddings": 32,
        "rotary_pct": 0.5,
        "hidden_dropout": 0.1,
    },
    "bart": {
        **_ENCODER_DECODER,
        "model_type": "bart",
        "dropout": 0.1,
        "attention_dropout": 0.2,
        "activation_dropout": 0.15,
    },
    "marian": {
        **_ENCODER_DECODER,
        "model_type": "marian",
        "scale_embedding": True,
        "activation_function": "swish",
    },
    "pegasus": {
        **_ENCODER_DECODER,
        "model_type": "pegasus",
        "scale_embedding": True,
        "activation_function": "relu",
        "dropout": 0.1,
    },
}
#: The base of the stored runs, which is smaller still because their weights are committed.
RUN_BASE = {**FAMILIES["gptj"], "n_embd": 8, "n_head": 2, "n_layer": 1, "n_inner": 8}

DEVICE = {"device": "cpu", "precision": "float32", "tp": 2}
DATA = {"prompt_format": "{word} is", "completion_format": " {opposite}", "sequence_length": 32}
TRAINING = {"batch_size": 2, "learning_rate": 1e-2, "warmup_steps": 1, "weight_decay": 0.1}
_RUN = {"steps": 6, "save_every": 3, "eval_fraction": 0.25, "eval_every": 2}
RUNS = {"full": _RUN, "lora": {**_RUN, "lora_rank": 2, "lora_dropout": 0.1}}

PROMPTS = ["tall is", "very small is"]
DECODINGS = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sample": {"temperature": 1.2, "top_k": 12, "top_p": 0.95, "seed": 7},
}

# Model-written.
_OPPOSITES = """word,opposite
hot,cold
up,down
early,late
heavy,light
quick,slow
open,shut
wide,narrow
full,empty
rough,smooth
young,old
brave,afraid
wet,dry
"""


def write_data(folder):
    path = folder / "opposites.csv"
    path.write_text(_OPPOSITES)
    return path


def write_model(config, folder):
    """Write a model whose weights depend only on their names, whatever the libraries' versions."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = checkpoint_shapes(ModelConfig.from_hf(config))
    weights = {name: _draw(name, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(_TOKENS)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "eos_token": "<end>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def _draw(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.4, 0.4, shape)
    is_norm_scale = len(shape) == 1 and name.endswith(".weight")
    return (values + is_norm_scale).astype(np.float32)


def read_metrics(run_folder):
    """Return each step's metrics, without the speed."""
    steps = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [{key: step[key] for key in step if key != "tokens_per_second"} for step in steps]


def generate(model, decodings=tuple(DECODINGS), **flags):
    """Return the tokens and log-probabilities of each prompt, for each way of decoding."""
    with podtune.load(model, max_new_tokens=8, min_new_tokens=4, **DEVICE, **flags) as loaded:
        return {
            name: [
                {"token_ids": result.token_ids, "logprobs": result.logprobs}
                for result in loaded.generate(PROMPTS, **DECODINGS[name])
            ]
            for name in decodings
        }


def family_results(family, folder):
    model, data = write_model(FAMILIES[family], folder / "model"), write_data(folder)
    job = {"model": model, "data": data, **DEVICE, **DATA}
    podtune.finetune(output=folder / "run", steps=4, **job, **TRAINING)
    evaluation = podtune.evaluate(**job)
    return {
        "training": read_metrics(folder / "run"),
        "evaluation": {"loss": evaluation.loss, "tokens": evaluation.tokens},
        "generation": generate(model),
    }
