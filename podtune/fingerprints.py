"""Short descriptions of a model, by content, that hosts with no common folder can compare."""

import hashlib
from typing import Dict

from modelling import ModelConfig, checkpoint_shapes
from podtune.checkpoints.manifest import digest
from podtune.files.source import ModelSource
from podtune.files.weights import Weights

_INCIDENTAL = ("_name_or_path", "transformers_version")
# Checkpoints hold the result, so this must not change.
_SAMPLED_VALUES = 1024


def of_model(source: ModelSource) -> Dict[str, str]:
    config = {name: value for name, value in source.hf_config.items() if name not in _INCIDENTAL}
    return {
        "the model's config": digest(config),
        "the tokenizer": digest([source.tokenizer.get_vocab(), source.eos_token_ids]),
    }


def of_weights(weights: Weights, config: ModelConfig) -> str:
    """A checksum of the first values of every tensor, whatever the format of their files."""
    total = hashlib.sha256()
    with weights.reading("Sampling weights") as read:
        for name in sorted(checkpoint_shapes(config)):
            values = read(name).flatten()[:_SAMPLED_VALUES].float()
            total.update(values.numpy().astype("<f4").tobytes())
    return total.hexdigest()
