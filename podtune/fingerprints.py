"""Short descriptions of a model, by content, that hosts with no common folder can compare."""

from typing import Dict

from podtune.atomic import digest
from podtune.model_files.source import ModelSource

_INCIDENTAL = ("_name_or_path", "transformers_version")


def of_model(source: ModelSource) -> Dict[str, str]:
    config = {name: value for name, value in source.hf_config.items() if name not in _INCIDENTAL}
    return {
        "the model's config": digest(config),
        "the tokenizer": digest([source.tokenizer.get_vocab(), source.eos_token_ids]),
    }
