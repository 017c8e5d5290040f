"""Transforms of whole graphs."""

from ._scheduling import decompose_sum, io_tile_exchange, merge_exchange
from .autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
