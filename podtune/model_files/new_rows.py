"""Give a model's embeddings and head more rows, and give new tokens' rows their first values."""

import zlib
from typing import Any, Dict, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
import torch

from modelling import ModelConfig

#: As a share of each channel's spread. It parts tokens that are spelt with the same pieces.
_NOISE = 0.1
_SAMPLED_ROWS = 4096


class NewRows(NamedTuple):
    """The tokens that a run is to learn."""

    #: Those that the model has never seen, each with the known tokens that spell it.
    fresh: Mapping[int, Sequence[int]] = {}
    #: Those whose rows keep their values, but are trained even under LoRA.
    known: Tuple[int, ...] = ()
    seed: int = 0

    @property
    def ids(self) -> Tuple[int, ...]:
        return tuple(sorted({*self.fresh, *self.known}))

    def initialise(self, config: ModelConfig, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """In a table, start each fresh row at the mean of its pieces' rows, plus a little noise."""
        if not self.fresh or name not in table_names(config):
            return tensor
        table, usual = tensor.clone(), mean_row(tensor)
        spread = sampled_rows(tensor).std(0)
        for token, pieces in self.fresh.items():
            random = np.random.default_rng([self.seed, zlib.crc32(name.encode()), token])
            noise = _NOISE * spread * torch.from_numpy(random.standard_normal(len(spread)))
            table[token] = (mean_row(tensor[list(pieces)]) if pieces else usual) + noise
        return table


def table_names(config: ModelConfig) -> Dict[str, str]:
    """Map a checkpoint's name for each embedding, and for an untied head, to our own."""
    return {config.stored(owner).names[0]: owner for owner in config.tables.values()}


def with_vocab_size(hf_config: Mapping[str, Any], rows: int) -> Dict[str, Any]:
    second = {"decoder_vocab_size": rows} if hf_config.get("decoder_vocab_size") else {}
    return {**hf_config, "vocab_size": rows, **second}


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or extend a tensor's vocabulary, with the values of `resize_token_embeddings`.

    Those are the mean row, or in an encoder-decoder's bias, which is one long row, zeros.
    """
    kept = tensor[tuple(slice(size) for size in shape)]
    if kept.shape == tuple(shape):
        return kept
    if len(kept) == shape[0]:
        return torch.nn.functional.pad(kept, (0, shape[1] - kept.shape[1]))
    added = mean_row(tensor).to(tensor.dtype).expand(shape[0] - len(kept), *shape[1:])
    return torch.cat([kept, added])


def mean_row(table: torch.Tensor) -> torch.Tensor:
    """In float64, so that every processor rounds it to the same weights."""
    sums = [rows.double().sum(0) for rows in table.split(_SAMPLED_ROWS)]
    return torch.stack(sums).sum(0) / len(table)


def sampled_rows(table: torch.Tensor) -> torch.Tensor:
    return table[:: -(-len(table) // _SAMPLED_ROWS)].double()
