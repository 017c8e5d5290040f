"""Nested maps addressed by dotted paths."""

import inspect
import re
from typing import (
    Any,
    Callable,
    Dict,
    Generic,
    Iterable,
    List,
    Mapping,
    Tuple,
    Type,
    TypeVar,
    Union,
)

Key = Union[str, int]
Leaf = TypeVar("Leaf")
OtherLeaf = TypeVar("OtherLeaf")
Tree = TypeVar("Tree", bound="DotTree[Any]")


def sanitise(name: str) -> str:
    """Turn a name into an identifier, so that it can be a key."""
    identifier = re.sub(r"\W", "_", name)
    return identifier if identifier.isidentifier() else f"_{identifier}"


def to_mapping(key: "DotTree[Leaf]", value: "DotTree[OtherLeaf]") -> Dict[Leaf, OtherLeaf]:
    """Pair the leaves that have the same path in both trees."""
    values = value.to_dict()
    return {leaf: values[path] for path, leaf in key.to_dict().items() if path in values}


class _HidingMethod:
    """A method with the name of an entry. It works as the method, and explains any other use."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __repr__(self) -> str:
        name = self._method.__name__
        return f"tree.{name} is a method, which hides the entry. Write tree[{name!r}]."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(repr(self))

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(repr(self))

    __array__ = __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse


class DotTree(Generic[Leaf]):
    """An insertion-ordered map whose values are leaves or further trees."""

    def __init__(self, **kwargs: Any) -> None:
        self._entries: Dict[str, Any] = {}
        for key, value in kwargs.items():
            self.insert(key, value)

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        is_method = not name.startswith("_") and inspect.ismethod(found)
        return _HidingMethod(found) if is_method and name in self._entries else found

    def __getattr__(self, key: str) -> Any:
        try:
            # Going through __dict__ keeps copying and unpickling from recursing.
            return self.__dict__["_entries"][key]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no entry {key!r}.") from None

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __contains__(self, key: Key) -> bool:
        try:
            self._locate(key)
        except KeyError:
            return False
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._entries!r})"

    def get(self, key: Key) -> Any:
        """The leaf or subtree at a path. -1 is the largest numeric key, and -2 that less one."""
        entries, name = self._locate(key)
        return entries[name]

    def pop(self, key: Key) -> Any:
        """Remove and return the leaf or subtree at a path."""
        entries, name = self._locate(key)
        return entries.pop(name)

    def insert(self, key: Key, value: Any, overwrite: bool = False) -> None:
        """Store a value by reference. The path's first part must be new unless `overwrite`."""
        path = str(key).split(".")
        if not all(part.isidentifier() or part.isdigit() for part in path):
            raise ValueError(
                f"Key {key!r} must be identifiers or non-negative integers joined by dots."
            )
        if path[0] in self._entries and not overwrite:
            raise ValueError(f"{path[0]!r} already exists; pass overwrite=True to write under it.")
        entries = self._entries
        for part in path[:-1]:
            if not isinstance(entries.get(part), DotTree):
                entries[part] = type(self)()
            entries = entries[part]._entries
        entries[path[-1]] = value

    def update(self, values: "DotTree[Leaf]", overwrite: bool = False) -> None:
        """Insert a copy of each top-level entry of another tree."""
        for key, value in values.copy()._entries.items():
            self.insert(key, value, overwrite)

    def copy(self: Tree) -> Tree:
        """A tree with its own structure and the same leaves."""
        return self.map(lambda leaf: leaf)

    def map(self: Tree, fn: Callable[[Any], Any]) -> Tree:
        """A tree of the same structure with `fn` applied to every leaf."""
        tree = type(self)()
        for key, value in self._entries.items():
            tree._entries[key] = value.map(fn) if isinstance(value, DotTree) else fn(value)
        return tree

    def filter_keys(self: Tree, keys: Iterable[Key]) -> Tree:
        """A tree with only the given paths."""
        source = self.copy()
        return self.from_dict({key: source.get(key) for key in keys})

    def keys(self) -> List[str]:
        return list(self._entries)

    def keys_flat(self) -> List[str]:
        return list(self.to_dict())

    def values(self) -> List[Any]:
        return list(self._entries.values())

    def values_flat(self) -> List[Leaf]:
        return list(self.to_dict().values())

    def len(self) -> int:
        return len(self._entries)

    def len_flat(self) -> int:
        return len(self.to_dict())

    def to_mapping(self, values: "DotTree[OtherLeaf]") -> Dict[Leaf, OtherLeaf]:
        """Map each leaf to the other tree's leaf at the same path, where it has one."""
        return to_mapping(self, values)

    def to_dict(self) -> Dict[str, Leaf]:
        """The leaves by dotted path, depth first in insertion order."""
        flat = {}
        for key, value in self._entries.items():
            if isinstance(value, DotTree):
                flat.update({f"{key}.{path}": leaf for path, leaf in value.to_dict().items()})
            else:
                flat[key] = value
        return flat

    @classmethod
    def from_dict(cls: Type[Tree], d: Mapping[Any, Any]) -> Tree:
        """A tree from dotted paths, whose shared prefixes merge."""
        tree = cls()
        for key, value in d.items():
            if isinstance(value, DotTree) and key in tree:
                for path, leaf in value.to_dict().items():
                    tree.insert(f"{key}.{path}", leaf, overwrite=True)
            else:
                tree.insert(key, value, overwrite=True)
        return tree

    def unpack(self) -> Tuple[List[str], List[Leaf]]:
        """The paths, sorted as strings, and their leaves."""
        flat = self.to_dict()
        paths = sorted(flat)
        return paths, [flat[path] for path in paths]

    @classmethod
    def pack(cls: Type[Tree], keys: Iterable[Key], values: Iterable[Any]) -> Tree:
        """The inverse of `unpack`."""
        keys, values = list(keys), list(values)
        if len(keys) != len(values):
            raise ValueError(f"Cannot pack {len(values)} values under {len(keys)} keys.")
        return cls.from_dict(dict(zip(keys, values)))

    def _locate(self, key: Key) -> Tuple[Dict[str, Any], str]:
        """The map that holds the end of a path, and the name within it."""
        node: Any = self
        for name in str(key).split("."):
            entries = node._entries if isinstance(node, DotTree) else {}
            if re.fullmatch(r"-\d+", name):
                numbered = {int(entry): entry for entry in entries if entry.isdigit()}
                name = numbered.get(max(numbered, default=0) + 1 + int(name), name)
            if name not in entries:
                raise KeyError(f"No entry {key!r}: found {list(entries)} instead of {name!r}.")
            node = entries[name]
        return entries, name

    def _drop_leaves(self) -> None:
        """Empty every level but keep the subtrees, which their owners still refer to."""
        for key, value in list(self._entries.items()):
            if isinstance(value, DotTree):
                value._drop_leaves()
            else:
                del self._entries[key]
