"""Read a YAML list, or a series of documents, one record at a time."""

import re
from itertools import chain, islice
from typing import IO, Any, Dict, Iterator, Tuple

import yaml
from yaml.composer import Composer
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

from podtune.data.columns import Row
from podtune.data.encoding import TextFile
from podtune.data.layouts import Layouts
from podtune.data.messages import is_chat
from podtune.data.shapes import as_rows, unwrapped
from podtune.data.tally import Place, Tally
from podtune.errors import InputError
from podtune.pasted_yaml import pasting_error

_SHAPE = 'Start each record with a dash, as in `- prompt: "..."`, and put its texts in quotes.'
_KEY = re.compile(r"^[ -]*([^\s#:][^\n:]*):", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"


def holds_records(text: TextFile, start: str, layouts: Layouts) -> bool:
    """Tell a file of records from YAML that is itself a text to learn. `start` is its beginning."""
    has_list = bool(re.search("^ *- ", start, re.MULTILINE))
    try:
        rows = list(islice(read_yaml(text, layouts, Tally()), 2))
    except InputError:  # A list of records with a mistake is to be refused.
        return has_list and bool(layouts.fitting(tuple(_KEY.findall(start))))
    if not rows:
        return False
    _, names, values = rows[0]
    # Any file of settings may have a key called "messages", or one called "text".
    if any(map(is_chat, values)):
        return bool(layouts.fitting(names))
    used = layouts.without_chats.used(names)
    return len(used) > 1 or (bool(used) and (has_list or len(rows) > 1))


def read_yaml(text: TextFile, layouts: Layouts, tally: Tally) -> Iterator[Row]:
    with text.open() as stream:
        values = _values(text, stream)
        first = list(islice(values, 2))
        inner = unwrapped(*first[0], layouts) if len(first) == 1 else []
        yield from as_rows(inner or chain(first, values), layouts, tally, "a mapping", _SHAPE)


class _Nodes(CParser, Composer, Resolver):
    """libyaml's parser under PyYAML's composer, which can build one item of a list at a time."""

    def __init__(self, stream: IO[str]) -> None:
        CParser.__init__(self, stream)
        Composer.__init__(self)
        Resolver.__init__(self)

    def __iter__(self) -> Iterator[Any]:
        """Yield the items of each document that is a list, and any other document whole."""
        while not self.check_event(yaml.StreamEndEvent):
            if self.check_event(yaml.DocumentStartEvent):
                self.get_event()
                self.anchors = {}
                if self.check_event(yaml.SequenceStartEvent):
                    self.get_event()
            elif self.check_event(
                yaml.StreamStartEvent, yaml.SequenceEndEvent, yaml.DocumentEndEvent
            ):
                self.get_event()
            else:
                yield self.compose_node(None, 0)


def _values(text: TextFile, stream: IO[str]) -> Iterator[Tuple[Place, Any]]:
    name = text.name
    try:
        for node in _Nodes(stream):
            yield Place(name, node.start_mark.line + 1), _value(node, {})
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if mark and (pasted := pasting_error(name, text.lines(), mark)):
            raise pasted from None
        place = Place(name, mark.line + 1 if mark else 0)
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{place}: not valid YAML ({problem}). {_SHAPE}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name} is not valid YAML ({error.reason}). Remove them.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply, or an alias refers to itself.") from None


def _value(node: Any, known: Dict[Any, Any]) -> Any:
    """Return a node as a `Row`'s value. Scalars stay as typed, so `no` and `1.10` are text."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == f"{_TAG}null" else node.value
    if node not in known:  # Aliases may repeat a node a great many times.
        if isinstance(node, yaml.SequenceNode):
            known[node] = [_value(item, known) for item in node.value]
        else:
            known[node] = _pairs(node, known)
    return known[node]


def _pairs(node: Any, known: Dict[Any, Any]) -> Tuple[Tuple[str, Any], ...]:
    own = []
    merged: Dict[str, Any] = {}
    for key, part in node.value:
        value = _value(part, known)
        if key.tag == f"{_TAG}merge":
            for other in reversed(value if isinstance(value, list) else [value]):
                merged.update(other if isinstance(other, tuple) else ())
        elif isinstance(key, yaml.ScalarNode):
            own.append((key.value, value))
    return (*own, *(pair for pair in merged.items() if pair[0] not in dict(own)))
