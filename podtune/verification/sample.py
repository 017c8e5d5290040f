"""The tokens on which the two sides are compared."""

from typing import NamedTuple, Optional

import numpy as np

from modelling import ModelConfig
from podtune.data.batches import UNSUPERVISED, Batch
from podtune.errors import InputError
from podtune.model_files.source import ModelSource

_USUAL_LENGTH = 64
_PAST_THE_WINDOW = 16
_LONGEST_CROSSED = 1024  # The reference holds all the scores of a layer.
_PROSE = (  # Model-written.
    "The ferry left at six, while the harbour was still grey. Ines counted 41 passengers, two "
    "bicycles and a crate of hens, then went below to make the coffee. By the time they passed the "
    'lighthouse the wind had turned. "We will be late," said the captain, and he was right.\n'
)


class Sample(NamedTuple):
    """Prose, and random ids, which reach every shard of the vocabulary."""

    sequences: np.ndarray  # (2, length)
    sources: Optional[np.ndarray] = None  # The same shape, for an encoder.

    @property
    def packed(self) -> Batch:
        """Both sequences packed into one row, as in training."""
        count, length = self.sequences.shape
        labels = np.roll(self.sequences, -1, axis=1)
        labels[:, -1] = UNSUPERVISED
        positions = np.tile(np.arange(length), count)
        segments = np.repeat(np.arange(count) + 1, length)
        fields = [self.sequences, labels, positions, segments]
        fields += [] if self.sources is None else [self.sources, positions, segments]
        return Batch(*(field.reshape(1, -1).astype(np.int32) for field in fields))

    @property
    def places(self) -> np.ndarray:
        """Where each token of the sequences lies in that row."""
        return np.arange(self.sequences.size).reshape(self.sequences.shape)

    @property
    def scored(self) -> np.ndarray:
        """The places in that row whose logits are compared, as (2, the last of each sequence)."""
        return self.places[:, -_USUAL_LENGTH:]


def draw_sample(
    source: ModelSource, config: ModelConfig, length: Optional[int], seed: int
) -> Sample:
    """Draw the tokens to compare on. By default they are enough to cross a short window."""
    if length is None:
        below = min(config.max_positions, _LONGEST_CROSSED + 1)
        crossing = [n + _PAST_THE_WINDOW for n in config.windows if n < below]
        length = min(config.max_positions, max([_USUAL_LENGTH, *crossing]))
    if length > config.max_positions:
        raise InputError(
            f"--sequence_length {length} is more than the model can take. "
            f"Give at most {config.max_positions}."
        )
    prose = np.resize(
        source.tokenizer.encode(_PROSE, add_special_tokens=False, verbose=False), length
    )
    random = np.random.default_rng(seed)
    sequences = np.stack([prose, random.choice(config.vocab_size, length)])
    if config.encoder is None or config.decoder_start_id is None:
        return Sample(sequences)
    answers = np.stack([prose, random.choice(config.vocab_size, length)])
    return Sample(np.insert(answers[:, :-1], 0, config.decoder_start_id, axis=1), sequences)
