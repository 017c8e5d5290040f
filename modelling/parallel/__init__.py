"""Layers that are split across a group of replicas."""

from .embedding import VocabParallelEmbedding
from .linear import ColumnParallelLinear, RowParallelLinear
from .loss import vocab_parallel_cross_entropy
from .module import TPModule

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "TPModule",
    "VocabParallelEmbedding",
    "vocab_parallel_cross_entropy",
]
