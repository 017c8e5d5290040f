"""Attention heads: their sizes, how they are split across shards, and the shape of their cache."""

from typing import List, NamedTuple, Tuple

from .parallel.parameter import COLUMNS, ROWS, Split


class Heads(NamedTuple):
    """Each shard holds whole heads. If they do not divide, the last shards get heads of zeros.

    `parts` says what a projection computes, in order: "qkv", "q" or "kv".
    """

    query: int  # the number of query heads
    key_value: int  # the number of key heads, and of value heads
    size: int  # the channels of one head
    rotary_dim: int  # how many of those rotary embeddings rotate

    def check(self, shards: int) -> None:
        if self.rotary_dim % 2 or not 0 <= self.rotary_dim <= self.size:
            raise ValueError(
                f"rotary_dim must be even and at most the head size, {self.size}, "
                f"not {self.rotary_dim}."
            )
        if not 1 <= shards <= self.query:
            raise ValueError(
                f"A model with {self.query} attention heads cannot be split "
                f"{shards} ways. Choose a tp from 1 to {self.query}."
            )

    def width(self, parts: str) -> int:
        """Return the features of these parts on all shards together, without padding."""
        return sum(self._widths(parts))

    def column_split(self, parts: str, shards: int) -> Split:
        """Split the outputs of the projection that computes these parts."""
        return Split(COLUMNS, shards, self.size, self._widths(parts))

    def row_split(self, shards: int) -> Split:
        """Split the inputs of the output projection, to match the queries."""
        return Split(ROWS, shards, self.size)

    def per_shard(self, parts: str, shards: int) -> List[int]:
        """Return how many heads of each part a shard holds, padding included."""
        widths = self.column_split(parts, shards).widths(self.width(parts))
        return [width // self.size for width in widths]

    def cache_shape(self, slots: int, positions: int, shards: int) -> Tuple[int, ...]:
        """Return the shape of one block's keys, or values, on one shard.

        Each slot has one extra position, to which padding tokens are written.
        """
        keys, _ = self.per_shard("kv", shards)
        return slots, positions + 1, keys, self.size

    def _widths(self, parts: str) -> Tuple[int, ...]:
        return tuple(self.size * (self.query if part == "q" else self.key_value) for part in parts)
