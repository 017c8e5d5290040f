"""What `--model` names: a config, a tokenizer and, on request, weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Dict, FrozenSet, List, Optional, Tuple

from modelling import ModelConfig, checkpoint_shapes
from podtune.data.formats import Formats
from podtune.errors import InputError
from podtune.files import tiny
from podtune.files.layouts import open_tensor_files
from podtune.files.location import Location, locate
from podtune.files.record import read_record
from podtune.files.repository import open_repository
from podtune.files.tokenizer import has_tokenizer, read_tokenizer
from podtune.files.weights import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ModelSource:
    name: str
    hf_config: Dict[str, Any]
    generation_config: Dict[str, Any]
    tokenizer: "PreTrainedTokenizerBase"
    location: Location
    formats: Formats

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
        ids = frozenset(self.tokenizer.get_vocab().values())
        mask = self.tokenizer.mask_token_id
        # Fine-tuned BARTs have dropped the last row, that of <mask>, but not its token.
        return ids - {mask} if mask == self.hf_config.get("vocab_size") else ids

    @property
    def reference(self) -> Tuple[str, Optional[str]]:
        """A name and revision that find the model again. For an adapter, those of its base."""
        name, repository, _ = self.location
        return repository.reference() if repository else (name, None)

    def weights(self, config: ModelConfig) -> Weights:
        """Downloads the weights if need be, and checks them. An adapter's come merged."""
        adapter = self.location.adapter
        if adapter is None:
            return self.base_weights(config)
        merger, weights = adapter.merger(config), self.base_weights(config)
        adapter.require_own_base(weights.fingerprint)
        return weights.changed(merger.merge)

    def base_weights(self, config: ModelConfig) -> Weights:
        """The same, without any adapter."""
        self.require_embedded_vocabulary(config)
        name, repository, _ = self.location
        if repository is None:
            return Weights(name, [tiny.initial_tensors(checkpoint_shapes(config))], config)
        return Weights(name, open_tensor_files(repository), config)

    def require_embedded_vocabulary(self, config: ModelConfig) -> None:
        needed = max(self.vocabulary) + 1
        if needed > config.vocab_size:
            raise InputError(
                f"The tokenizer has {needed} tokens, but {self.location.name} embeds only "
                f"{config.vocab_size}. Pass the --tokenizer that the model was trained with."
            )


def open_model(
    model: str,
    revision: Optional[str] = None,
    tokenizer: Optional[str] = None,
    base_model: Optional[str] = None,
) -> ModelSource:
    """Reads the config and tokenizer of a model or an adapter, but no weights."""
    location = locate(model, revision, base_model)
    _, repository, adapter = location
    hf_config = location.read_config()
    own = adapter.repository if adapter else repository
    return ModelSource(
        model,
        hf_config,
        location.read_generation_config(),
        _open_tokenizer(tokenizer) if tokenizer else _own_tokenizer(location, hf_config),
        location,
        read_record(own).formats if own else Formats(),
    )


def _own_tokenizer(location: Location, hf_config: Dict[str, Any]) -> "PreTrainedTokenizerBase":
    name, repository, adapter = location
    if adapter and has_tokenizer(adapter.repository):
        return read_tokenizer(adapter.repository, hf_config)
    return read_tokenizer(repository) if repository else tiny.tokenizer(name)


def _open_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    if tiny.is_built_in(name):
        return tiny.tokenizer(name)
    return read_tokenizer(open_repository("--tokenizer", name))
