"""Cut a batch into micro-batches, and stream them to the copies of a model."""

from typing import Dict, Tuple

import numpy as np
import popxl
from popxl import Tensor, TensorSpec, ops

from modelling import ModelConfig
from modelling.stages import SOURCE, TOKEN_FIELDS
from podtune.data.batches import Batch
from podtune.programs.replicas import Replicas


class MicroBatches:
    """One stream carries all the fields of a micro-batch. Make it inside a graph."""

    def __init__(
        self, config: ModelConfig, steps: int, rows: int, length: int, pairs: int = 0
    ) -> None:
        """Declare the input stream of a pass, which takes `steps` micro-batches for each copy.

        If a row holds up to `pairs` preferences, a second stream has their reference margins.
        """
        sources = [SOURCE + name for name in TOKEN_FIELDS] if config.encoder else []
        self.names = ("labels", *TOKEN_FIELDS, *sources)
        self.specs = dict.fromkeys(self.names, TensorSpec((rows, length), popxl.int32))
        self.stream = popxl.h2d_stream((len(self.names), rows, length), popxl.int32, "batches")
        self.reference = (
            popxl.h2d_stream((rows, pairs), popxl.float32, "reference") if pairs else None
        )
        self.steps, self._replicas = steps, Replicas(config)

    def fields(self, streamed: Tensor) -> Dict[str, Tensor]:
        parts = ops.split(self._replicas.mark_replicated(streamed), len(self.names))
        return {name: t.reshape(streamed.shape[1:]) for name, t in zip(self.names, parts)}

    def cut(self, batch: Batch) -> Tuple[np.ndarray, np.ndarray]:
        """Return a mask of labelled rows, and those as (runs, steps, dp, fields, rows, length)."""
        (count, size, length), dp = self.stream.shape, self._replicas.dp
        labelled = np.asarray((batch.labels >= 0).any(axis=1))
        rows = np.stack([getattr(batch, name) for name in self.names], 1)[labelled]
        padding = np.zeros((-len(rows) % (self.steps * dp * size), count, length), np.int32)
        padding[:, self.names.index("labels")] = -1
        shape = (-1, self.steps, dp, size, count, length)
        return labelled, np.concatenate([rows, padding]).reshape(shape).swapaxes(3, 4)

    def cut_reference(self, margins: np.ndarray) -> np.ndarray:
        """Return (rows, pairs) margins as (runs, steps, dp, rows, pairs), to go with `cut`."""
        assert self.reference
        (size, pairs), dp = self.reference.shape, self._replicas.dp
        padding = (0, -len(margins) % (self.steps * dp * size)), (0, pairs - margins.shape[1])
        return np.pad(margins, padding).reshape(-1, self.steps, dp, size, pairs)
