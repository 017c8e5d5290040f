"""What `--model` names: a config, a tokenizer and, on request, weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, FrozenSet, List, Optional

from modelling import ModelConfig, checkpoint_shapes
from modelling.families.finetuneanon import is_finetuneanon, official_config
from podtune.errors import InputError
from podtune.files import magma, tiny
from podtune.files.layouts import PIECES_INDEX, has_weights, open_tensor_files
from podtune.files.repository import Repository, open_repository
from podtune.files.tokenizer import read_tokenizer
from podtune.files.weights import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ModelSource:
    name: str
    hf_config: Dict[str, Any]
    generation_config: Dict[str, Any]
    tokenizer: "PreTrainedTokenizerBase"
    repository: Optional[Repository]  # The built-in model has none.

    @cached_property
    def eos_token_ids(self) -> List[int]:
        """Every token that ends a text, the tokenizer's own first."""
        declared = self.generation_config.get("eos_token_id", self.hf_config.get("eos_token_id"))
        ids = [self.tokenizer.eos_token_id]
        ids += declared if isinstance(declared, list) else [declared]
        return [token for token in dict.fromkeys(ids) if token in self.vocabulary]

    @property
    def eos_token_id(self) -> int:
        """The token that training puts at the end of an example."""
        if not self.eos_token_ids:
            raise InputError(
                f"{self.name} has no end-of-text token. Set eos_token_id in its config.json."
            )
        return self.eos_token_ids[0]

    @property
    def bos_token_id(self) -> int:
        """The token that a text with no prompt starts from."""
        for token in (self.tokenizer.bos_token_id, self.hf_config.get("bos_token_id")):
            if token is not None and token in self.vocabulary:
                return token
        return self.eos_token_id

    @cached_property
    def vocabulary(self) -> FrozenSet[int]:
        """The ids that the tokenizer can decode. An embedding may have further rows."""
        return frozenset(self.tokenizer.get_vocab().values())

    def weights(self, config: ModelConfig) -> Weights:
        """Downloads the weights if need be, and checks their names and shapes."""
        needed = max(self.vocabulary) + 1
        if needed > config.vocab_size:
            raise InputError(
                f"The tokenizer has {needed} tokens, but {self.name} embeds only "
                f"{config.vocab_size}. Pass the --tokenizer that the model was trained with."
            )
        if self.repository is None:
            return Weights(self.name, [tiny.InitialTensors(checkpoint_shapes(config))], config)
        return Weights(self.name, open_tensor_files(self.repository), config)


def open_model(
    model: str, revision: Optional[str] = None, tokenizer: Optional[str] = None
) -> ModelSource:
    """Reads the config and tokenizer of a folder, a Hub model or `tiny`, but no weights."""
    if _is_built_in(model):
        if revision is not None:
            raise InputError(f"--revision is for models on the Hub, but {model} is built in.")
        return ModelSource(
            model, dict(tiny.HF_CONFIG), {}, _open_tokenizer(tokenizer or model), None
        )

    if Path(model).name == magma.FILE:
        raise magma.file_error(model)
    repository = open_repository("--model", model, revision)
    if repository.has(magma.FILE) and not has_weights(repository):
        raise magma.file_error(model)
    return ModelSource(
        model,
        _read_config(repository),
        repository.read_json("generation_config.json") or {},
        _open_tokenizer(tokenizer) if tokenizer else read_tokenizer(repository),
        repository,
    )


def _read_config(repository: Repository) -> Dict[str, Any]:
    """A config of finetuneanon's comes back as that of the GPT-J which it describes."""
    hf_config = repository.read_json("config.json")
    if hf_config is None:
        advice = "Pass a model in the Hugging Face layout."
        if repository.has("model/config.json"):
            advice = f"Did you mean --model {Path(repository.name, 'model')}?"
        elif repository.has(PIECES_INDEX):
            advice = (
                f"If the folder above {PIECES_INDEX} has one, pass that folder. "
                "Otherwise, for GPT-J 6B, copy in the one of EleutherAI/gpt-j-6b."
            )
        raise repository.lacks("config.json", advice)
    if not is_finetuneanon(hf_config):
        return hf_config
    try:
        return official_config(hf_config)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {repository.name} cannot be used: {error}") from None


def _open_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    if _is_built_in(name):
        return tiny.byte_tokenizer()
    return read_tokenizer(open_repository("--tokenizer", name))


def _is_built_in(name: str) -> bool:
    return name == tiny.NAME and not Path(name).is_dir()
