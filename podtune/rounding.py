"""Quantise a whole model for `convert`, by itself or with calibration data."""

from dataclasses import replace
from typing import Iterator, List, Optional, Sequence, Tuple

import numpy as np
import torch

from modelling import ModelConfig
from modelling.tensors import round_module, schemes_of
from podtune.console import counted, stderr, warn
from podtune.data.batches import Batch, Batches
from podtune.data.corpus import Corpus
from podtune.device import Device
from podtune.model_files.weights import Weights
from podtune.programs.calibration import input_moments
from podtune.progress import Progress

_FEW_TOKENS = 4096
_PROGRESS_LINES = 10


def sample_rows(corpus: Corpus, most_tokens: int, seed: int) -> List[Batch]:
    """Draw packed rows until they hold so many tokens, or the data ends."""
    rows = Batches(corpus, batch_size=1, sequence_length=corpus.sequence_length, seed=seed)
    taken: List[Batch] = []
    tokens = 0
    while tokens < most_tokens and len(taken) < rows.steps_per_epoch:
        taken.append(rows.at(len(taken) + 1))
        tokens += int(np.count_nonzero(taken[-1].segments))
    stderr.print(f"Calibrating on {counted(tokens, 'token')}.")
    if tokens < _FEW_TOKENS:
        warn(f"With under {_FEW_TOKENS:,} tokens, calibration may suit only that very text.")
    return taken


def quantized_tensors(
    config: ModelConfig, weights: Weights, batches: Sequence[Batch]
) -> Iterator[Tuple[str, torch.Tensor]]:
    """Yield the codes and their factors, one module at a time."""
    schemes = schemes_of(config)
    count = len(schemes)
    lines = _PROGRESS_LINES if batches else 0
    with Progress("Rounding weights", count, lines=lines, as_percent=True) as progress:

        def rounded(
            module: str, moments: Optional[torch.Tensor]
        ) -> Iterator[Tuple[str, torch.Tensor]]:
            yield from round_module(
                config, module, schemes.pop(module), weights.read, moments
            ).items()
            progress.show(count - len(schemes))

        if batches:
            exact = replace(config.rounded(None), execution=replace(config.execution, fused=True))
            for linear in input_moments(exact, Device("cpu", "float32"), weights.read, batches):
                yield from rounded(*linear)
        for module in list(schemes):
            yield from rounded(module, None)
