"""The rules in a `TPModule`'s `splits`, which say how its children and parameters are split."""

from fnmatch import fnmatchcase
from typing import Any, Collection, Iterable, Mapping, Optional

from .parameter import Split


class Rule:
    """A way to split. `options` are passed to the split layer that replaces the child."""

    #: The axis along which a matrix is split, in PopXL's layout of (in, out).
    axis = 0

    def __init__(self, **options: Any) -> None:
        self.options = options

    def split(self, rank: int, shards: int) -> Split:
        """Return the split of a bare parameter, whose options are `axis`, `unit` and `sections`."""
        options = {"axis": self.axis, **self.options}
        if not options.keys() <= {"axis", "unit", "sections"}:
            raise ValueError(f"A parameter takes axis, unit and sections, not {self.options}.")
        if not -rank <= options["axis"] < rank:
            raise ValueError(f"A parameter of {rank} axes has no axis {options['axis']}.")
        return Split(options.pop("axis") % rank, shards, **options)


class Columns(Rule):
    """Split by output features. `sources` name sibling linears to fuse into this one."""

    axis = -1

    def __init__(self, *sources: str, **options: Any) -> None:
        super().__init__(**options)
        self.sources = sources


class Rows(Rule):
    """Split by input features."""


class Vocabulary(Rule):
    """Split an embedding by vocabulary."""


class Summed:
    """Do not split, but sum the gradient over the shards: for use inside a split region."""


def matches(pattern: str, name: str) -> bool:
    """Match a dotted name. A wildcard does not match across dots."""
    parts, patterns = name.split("."), pattern.split(".")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def check_patterns(patterns: Iterable[str], names: Collection[str], owner: str) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            shallowest = sorted(filter(None, names), key=lambda name: (name.count("."), name))
            raise ValueError(
                f"splits names {pattern}, which {owner} lacks. It has {shallowest[:12]}."
            )


def rule_for(name: str, rules: Mapping[str, Any]) -> Optional[Any]:
    found = [pattern for pattern in rules if matches(pattern, name)]
    if len(found) > 1:
        raise ValueError(f"splits declares {name} twice, as {found[0]} and as {found[1]}.")
    return rules[found[0]] if found else None
