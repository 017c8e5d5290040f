"""Transforms of whole graphs."""

from .._layout import own_members, publish
from ._scheduling import decompose_sum, io_tile_exchange, merge_exchange
from .autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff

publish(
    __name__,
    own_members(globals()),
    {
        "autodiff": "ExpectedConnection ExpectedConnectionType GradGraphInfo",
        "merge_exchange": "io_tile_exchange",
    },
)
