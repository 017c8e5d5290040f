"""Which tensors of a graph share storage, as the user's program sees it."""

import math
from typing import Dict, Iterable, List, Set

import torch

from .graph import Alias, Graph, Node, Value


class Aliases:
    def __init__(self, graph: Graph) -> None:
        self._nodes: Dict[Value, Node] = {}
        self._bases: Dict[Value, List[Value]] = {}
        self._whole: Set[Value] = set()  # the aliases that hold all of one base
        for node in graph.nodes:
            if node.alias is not Alias.NONE:
                result, sources = node.outputs[0], _sources(node)
                self._nodes[result], self._bases[result] = node, self.bases(sources)
                if len(sources) == 1 and _size(result) == _size(sources[0]):
                    self._whole.update([result] if self._is_whole(sources[0]) else [])

    def bases(self, values: Iterable[Value]) -> List[Value]:
        """Return the tensors that own the values' storage."""
        return list(dict.fromkeys(base for v in values for base in self._bases.get(v, [v])))

    def overlap(self, first: Value, second: Value, base: Value) -> bool:
        """Return whether both values share some element of `base`."""
        if any(base not in self._bases.get(value, [value]) for value in (first, second)):
            return False
        if self._is_whole(first) or self._is_whole(second):
            return True
        ours, theirs = (self._elements(value, base) for value in (first, second))
        return bool(torch.isin(ours[ours >= 0], theirs).any())

    def _is_whole(self, value: Value) -> bool:
        return value in self._whole or value not in self._nodes

    def _elements(self, value: Value, base: Value) -> torch.Tensor:
        """Return the flat index in `base` of each of the value's elements, or -1."""
        if value is base:
            return torch.arange(_size(base)).view(base.shape)
        if value not in self._nodes:
            return torch.full(value.shape, -1)
        node = self._nodes[value]
        sources = [self._elements(source, base) for source in _sources(node)]
        assert node.op.run
        return sources[0] if node.alias is Alias.WRITE else node.op.run(*sources, **node.attrs)


def _sources(node: Node) -> List[Value]:
    return node.inputs if node.alias is Alias.VIEW else node.inputs[:1]


def _size(value: Value) -> int:
    return math.prod(value.shape)
