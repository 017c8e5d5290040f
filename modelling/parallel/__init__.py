"""Layers that are split across a group of replicas. docs/parallel.md is the guide."""

from . import importing  # noqa: F401  # Provides TPModule.import_module.
from .embedding import VocabParallelEmbedding
from .group import Group
from .linear import ColumnParallelLinear, RowParallelLinear
from .loss import vocab_parallel_cross_entropy
from .module import TPModule
from .parameter import Parameter, Split
from .splits import Columns, Rows, Summed, Vocabulary

__all__ = [
    "ColumnParallelLinear",
    "Columns",
    "Group",
    "Parameter",
    "RowParallelLinear",
    "Rows",
    "Split",
    "Summed",
    "TPModule",
    "VocabParallelEmbedding",
    "Vocabulary",
    "vocab_parallel_cross_entropy",
]
