"""Short descriptions of a model, by content, that hosts with no common folder can compare."""

import hashlib
import json
from typing import Any, Dict

from modelling import ModelConfig, checkpoint_shapes
from podtune.files.source import ModelSource
from podtune.files.weights import Weights

_INCIDENTAL = ("_name_or_path", "transformers_version")
_SAMPLES = 61  # A prime, so that the samples do not all fall in one column.


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def of_model(source: ModelSource) -> Dict[str, str]:
    config = {name: value for name, value in source.hf_config.items() if name not in _INCIDENTAL}
    return {
        "the model's config": digest(config),
        "the tokenizer": digest([source.tokenizer.get_vocab(), source.eos_token_ids]),
    }


def of_weights(weights: Weights, config: ModelConfig) -> Dict[str, str]:
    """Samples every tensor. That tells two models apart, without reading their whole files."""
    samples = {}
    with weights.reading("Comparing weights") as read:
        for name in checkpoint_shapes(config):
            flat = read(name).flatten()
            samples[name] = flat[:: len(flat) // _SAMPLES + 1].tolist()
    return {"the model's weights": digest(samples)}
