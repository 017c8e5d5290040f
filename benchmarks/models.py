"""Random models of a given shape, and the scratch folder that keeps them and their conversions."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Tuple

VOCABULARY = 50304
_RANDOM_VALUES = 1_000_003  # A prime, so that no two rows are alike.


class Shape(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    block_weights: int

    @classmethod
    def of(cls, model: str) -> "Shape":
        from modelling import ModelConfig, checkpoint_shapes
        from podtune.model_files.source import open_model

        config = ModelConfig.from_hf(open_model(model).hf_config)
        shapes = checkpoint_shapes(config).items()
        first_block = sum(math.prod(shape) for name, shape in shapes if ".0." in name)
        return cls(
            config.layers, config.hidden_size, config.vocab_size, config.layers * first_block
        )

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.width


def made_once(scratch: Path, name: str, write: Callable[[Path], None]) -> str:
    """The path of a file or folder, which `write` makes unless an earlier row or run has."""
    path = scratch / re.sub(r"[^\w.-]+", "-", name.replace(f"{scratch}/", ""))
    if not path.exists():
        unfinished = scratch / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        write(unfinished / path.name)
        (unfinished / path.name).rename(path)
    return str(path)


def random_neox(scratch: Path, layers: int, width: int, vocabulary: int) -> str:
    """GPT-NeoX is the family nearest to GPT-J that every peer can run."""
    hf_config = {
        "model_type": "gpt_neox",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(4, width // 256),
        "max_position_embeddings": 2048,
        "rotary_pct": 0.25,
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    name = f"neox-{layers}x{width}-{vocabulary}"
    return made_once(scratch, name, lambda path: write_random_model(path, hf_config, "bfloat16"))


def write_random_model(
    folder: Path, hf_config: Mapping[str, Any], precision: str = "float16"
) -> None:
    """Drawing billions of values is slow, so one block of them repeats."""
    import torch

    from modelling import ModelConfig, checkpoint_shapes
    from podtune.model_files.export import export_model
    from podtune.model_files.source import open_model

    block = 0.02 * torch.randn(_RANDOM_VALUES, generator=torch.Generator().manual_seed(0))
    block = block.to(getattr(torch, precision))

    def values(number: int, name: str, shape: Tuple[int, ...]) -> torch.Tensor:
        count = math.prod(shape)
        tensor = block.roll(number).repeat(count // len(block) + 1)[:count].view(shape)
        return tensor + 1 if len(shape) == 1 and name.endswith(".weight") else tensor

    config = ModelConfig.from_hf(hf_config)
    shapes = checkpoint_shapes(config).items()
    tensors = ((name, values(n, name, shape)) for n, (name, shape) in enumerate(shapes))
    tokenizer = byte_tokenizer_of(config.vocab_size)
    source = replace(open_model("tiny"), hf_config=dict(hf_config), tokenizer=tokenizer)
    export_model(folder, source, config, tensors, precision)


def byte_tokenizer_of(size: int) -> Any:
    """A token for each byte, then fillers: podtune never picks an id that has no text."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    from podtune.model_files.tiny import byte_tokenizer

    small = byte_tokenizer()
    description = json.loads(small.backend_tokenizer.to_str())
    description["model"]["vocab"].update({f"<{n}>": n for n in range(len(small), size)})
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        model_input_names=small.model_input_names,
        **dict.fromkeys(["bos_token", "eos_token", "unk_token"], small.eos_token),
    )
