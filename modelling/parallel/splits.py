"""What a `TPModule` can say, in `splits`, about its children and parameters."""

from fnmatch import fnmatchcase
from typing import Any, Collection, Iterable, Mapping, Optional

from .parameter import Split


class Rule:
    """`options` are the keywords of the layer that a child becomes."""

    #: The axis along which a matrix is split, in PopXL's layout of (in, out).
    axis = 0

    def __init__(self, **options: Any) -> None:
        self.options = options

    def split(self, rank: int, shards: int) -> Split:
        """For a bare parameter, which takes only the options `axis`, `unit` and `sections`."""
        options = {"axis": self.axis, **self.options}
        if not options.keys() <= {"axis", "unit", "sections"}:
            raise ValueError(f"A parameter takes axis, unit and sections, not {self.options}.")
        if not -rank <= options["axis"] < rank:
            raise ValueError(f"A parameter of {rank} axes has no axis {options['axis']}.")
        return Split(options.pop("axis") % rank, shards, **options)


class Columns(Rule):
    """By output features. `sources` are the dense layers that it joins, if it has a new name."""

    axis = -1

    def __init__(self, *sources: str, **options: Any) -> None:
        super().__init__(**options)
        self.sources = sources


class Rows(Rule):
    """By input features."""


class Vocabulary(Rule):
    """As an embedding."""


class Summed:
    """Whole, but used inside a split region, so that its gradient is summed over the shards."""


def matches(pattern: str, name: str) -> bool:
    """Dotted names. A wildcard stays within its own part."""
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
