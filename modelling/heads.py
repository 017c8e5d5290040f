"""Attention heads: their sizes, and how they are split across shards."""

from dataclasses import dataclass
from typing import Iterator, List, NamedTuple, Tuple, Union

from .parallel.parameter import COLUMNS, ROWS, Run, Split


class Heads(NamedTuple):
    """Each shard attends with whole heads. If they do not divide, some get heads of zeros.

    A *group* is a key head, a value head and the query heads that read them. Where there are too
    few groups to go round, several consecutive shards are *sharers* of each. They divide its query
    heads. They also divide the channels of its key and value, and all-gather those, so that no
    weight has a copy whose gradient would have to be summed.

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
        if self.query % self.key_value:
            raise ValueError(
                f"{self.query} query heads cannot be divided among {self.key_value} key heads."
            )
        if not 1 <= shards <= self.query:
            raise ValueError(
                f"A model with {self.query} attention heads cannot be split "
                f"{shards} ways. Choose a tp from 1 to {self.query}."
            )

    def widths(self, parts: str) -> Tuple[int, ...]:
        """Return the features of each part on all shards together, without padding."""
        return tuple(self.size * (self.query if part == "q" else self.key_value) for part in parts)

    def width(self, parts: str) -> int:
        return sum(self.widths(parts))

    def column_split(self, parts: str, shards: int) -> Split:
        """Split the outputs of the projection that computes these parts."""
        return self._split(COLUMNS, shards, self.widths(parts))

    def row_split(self, shards: int) -> Split:
        """Split the inputs of the output projection, to match the queries."""
        return self._split(ROWS, shards, 1)

    def sharers(self, shards: int) -> int:
        """Return how many shards share each group: the number that leaves each the fewest heads."""
        divisors = (count for count in range(1, shards + 1) if shards % count == 0)
        return min(divisors, key=lambda count: sum(self._held(shards, count)))

    def per_shard(self, parts: str, shards: int) -> List[int]:
        """Return how many heads of each part a shard attends with, padding included."""
        queries, keys = self._held(shards, self.sharers(shards))
        return [queries if part == "q" else keys for part in parts]

    def _held(self, shards: int, sharers: int) -> Tuple[int, int]:
        groups = _divide_up(self.key_value, shards // sharers)
        return groups * _divide_up(self.query // self.key_value, sharers), groups

    def _split(self, axis: int, shards: int, sections: Union[int, Tuple[int, ...]]) -> Split:
        if self.query == self.key_value:
            return Split(axis, shards, self.size, sections)
        return _GroupedSplit(
            axis, shards, self.size, sections, self.key_value, self.sharers(shards)
        )


@dataclass(frozen=True)
class _GroupedSplit(Split):
    """Each section has the same `groups`. A `unit` is divided only if a group has no other."""

    groups: int = 1
    sharers: int = 1

    def widths(self, size: int) -> List[int]:
        return [self._own_groups * self._share(section) for section in self.sizes(size)]

    def _runs(self, size: int, index: int) -> Iterator[Run]:
        start, (block, sharer) = 0, divmod(index, self.sharers)
        for section in self.sizes(size):
            each, share = section // self.groups, self._share(section)
            for group in range(block * self._own_groups, (block + 1) * self._own_groups):
                real = each if group < self.groups else 0
                yield Run.within(start + group * each, real, sharer * share, share)
            start += section

    @property
    def _own_groups(self) -> int:
        return _divide_up(self.groups, self.shards // self.sharers)

    def _share(self, section: int) -> int:
        """Return the elements that one shard has of each of its groups."""
        each = section // self.groups
        unit = self.unit if each > self.unit else 1
        return _divide_up(each, unit * self.sharers) * unit


def _divide_up(count: int, parts: int) -> int:
    return -(-count // parts)
