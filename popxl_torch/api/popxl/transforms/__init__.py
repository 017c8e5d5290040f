"""Transforms of whole graphs."""

from .. import _layout
from ._scheduling import decompose_sum, io_tile_exchange, merge_exchange
from .autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff

_layout.publish(
    globals(),
    {
        "autodiff": "ExpectedConnection ExpectedConnectionType GradGraphInfo",
        "merge_exchange": "io_tile_exchange",
    },
)
