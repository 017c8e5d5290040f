"""Find ops that use the same memory and that an IPU's scheduler may run in either order.

Sets of a graph's nodes are integers here, with one bit for each node.
"""

from collections import defaultdict
from typing import Any, Dict, Iterator, List, NamedTuple, Tuple, Union

from ..ir.aliases import Aliases
from ..ir.graph import Alias, Graph, Node, ProgramError, Value
from ..ir.notices import warn
from ..ir.state import Buffer, Stream
from ..ops import control

_ADVICE = "Put both in one popxl.in_sequence() block"
_UNKNOWN, _EVERY = "an entry that a called graph works out", "whichever entry"


class _Transfer(NamedTuple):
    channel: Union[Buffer, Stream]
    entry: Any  # a number, the tensor that holds it, or _UNKNOWN
    changes: bool  # a stream's load does, since it moves the cursor


def check_order(main: Graph, check_writes: bool) -> None:
    """Refuse the unordered writes that the SDK refuses, and warn of the others and of transfers."""
    transfers: Dict[Graph, Dict[_Transfer, None]] = {}
    for graph in main.reachable():
        uses = _Uses(graph)
        for node, ancestors in _with_ancestors(graph):
            uses.advance(ancestors)
            if check_writes and node.alias is not Alias.VIEW:
                uses.check_storage(node)
            for transfer in _transfers_of(node, transfers):
                uses.check_transfer(node, transfer)


def _with_ancestors(graph: Graph) -> Iterator[Tuple[Node, int]]:
    """Yield each node, with the set of itself and all that must run before it."""
    # A set is kept by what passes it on: a node's results, the node, or a list of nodes to follow.
    last_use: Dict[Any, Node] = {}
    for node in graph.nodes:
        last_use.update(dict.fromkeys([*node.inputs, id(node.after)], node))
    followers: Dict[Node, List[int]] = defaultdict(list)
    for identity, nodes in {id(node.after): node.after for node in graph.nodes}.items():
        for node in nodes:
            followers[node].append(identity)
    kept: Dict[Any, int] = {}
    for index, node in enumerate(graph.nodes):
        ancestors = 1 << index
        for key in {*node.inputs, id(node.after)}:
            ancestors |= kept.pop(key, 0) if last_use[key] is node else kept.get(key, 0)
        for key in (*node.outputs, *followers.get(node, ())):
            if key in last_use:
                kept[key] = kept[key] | ancestors if key in kept else ancestors
        yield node, ancestors


def _transfers_of(node: Node, known: Dict[Graph, Dict[_Transfer, None]]) -> Iterator[_Transfer]:
    if node.op in (control.HOST_LOAD, control.HOST_STORE):
        yield _Transfer(node.attrs["stream"], 0, changes=True)
    if node.op in (control.REMOTE_LOAD, control.REMOTE_STORE):
        buffer, offset = node.attrs["buffer"], node.inputs[0]
        entry = offset if offset.data is None else offset.data.item()
        yield _Transfer(buffer, entry if buffer.entries > 1 else 0, node.op is control.REMOTE_STORE)
    for callee in node.callees:
        if callee not in known:
            known[callee] = {
                t._replace(entry=_UNKNOWN) if isinstance(t.entry, Value) else t: None
                for inner in callee.nodes
                for t in _transfers_of(inner, known)
            }
        yield from known[callee]


def _returns(writer: Node, target: Value) -> bool:
    """Return whether an output aliases what the node writes. The SDK sees no other write."""
    if not writer.callees:
        return True
    (callee,) = writer.callees
    return callee.inputs[writer.inputs.index(target)] in Aliases(callee).bases(callee.outputs)


class _Uses:
    """The nodes so far that use, and that change, each piece of memory."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._aliases = graph.nodes, Aliases(graph)
        self._written = set(self._aliases.bases(v for node in graph.nodes for v in node.written))
        self._users: Dict[Any, int] = defaultdict(int)
        self._changers: Dict[Any, int] = defaultdict(int)
        self._ancestors = self._own = 0

    def advance(self, ancestors: int) -> None:
        self._ancestors, self._own = ancestors, 1 << (ancestors.bit_length() - 1)

    def check_storage(self, node: Node) -> None:
        written = set(self._aliases.bases(node.written))
        for base in filter(self._written.__contains__, self._aliases.bases(node.inputs)):
            for rival in self._unordered(base, base in written):
                self._check_pair(node, rival, base)
            self._note(base, base in written)

    def _check_pair(self, node: Node, rival: Node, base: Value) -> None:
        unseen = ""
        for writer, other in ((node, rival), (rival, node)):
            for target in writer.written:
                if any(self._aliases.overlap(target, used, base) for used in other.inputs):
                    race = (
                        f"{writer.op.name} at {writer.location} writes {base.name!r} in place, "
                        f"{other.op.name} at {other.location} uses it, and nothing orders the two."
                    )
                    if _returns(writer, target):
                        raise ProgramError(
                            f"Inplacing ambiguity detected. {race} {_ADVICE}, or use the tensor "
                            "that the write returns."
                        )
                    unseen = race
        if unseen:
            warn(
                f"{unseen} The SDK does not notice, and may run them in either order. {_ADVICE}.",
                node.location,
            )

    def check_transfer(self, node: Node, transfer: _Transfer) -> None:
        channel, entry, changes = transfer
        entries = [_EVERY] if entry is _UNKNOWN else [entry, _UNKNOWN]
        rival = next((n for e in entries for n in self._unordered((channel, e), changes)), None)
        if rival:
            what = (
                f"the stream {channel.name}" if isinstance(channel, Stream) else "a remote buffer"
            )
            warn(
                f"{rival.op.name} at {rival.location} and {node.op.name} at {node.location} both "
                f"use {what}, and an IPU may run them in either order. {_ADVICE}.",
                node.location,
            )
        self._note((channel, entry), changes)
        self._note((channel, _EVERY), changes)

    def _unordered(self, memory: Any, changes: bool) -> Iterator[Node]:
        earlier = (self._users if changes else self._changers).get(memory, 0)
        rivals = earlier ^ (earlier & self._ancestors)
        while rivals:
            index = rivals.bit_length() - 1
            rivals ^= 1 << index
            yield self._nodes[index]

    def _note(self, memory: Any, changes: bool) -> None:
        self._users[memory] |= self._own
        if changes:
            self._changers[memory] |= self._own
