"""The kinds of value that settings take, and how text becomes one."""

import math
import numbers
import os
from contextlib import suppress
from dataclasses import Field
from itertools import islice
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sized

from podtune.errors import InputError
from podtune.sources import Paths, Records, Source, is_table, to_records


class Kind(NamedTuple):
    """The values that a setting takes."""

    type: type
    description: str
    metavar: str
    allows: Callable[[Any], bool] = lambda value: True
    many: bool = False  # The flag may be repeated, and its values make a tuple.


def one_of(*names: str) -> Kind:
    return Kind(str, f"one of {', '.join(names)}", f"{{{','.join(names)}}}", names.__contains__)


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except (LookupError, ValueError):
        return False


TEXT = Kind(str, "text", "TEXT")
NAME = Kind(str, "a name", "NAME", lambda text: text != "" and "\0" not in text)
PATH = NAME._replace(description="a path", metavar="PATH")
SOURCE = PATH._replace(many=True)  # Or, from Python, records.
BOOLEAN = Kind(bool, "true or false", "true|false")
COUNT = Kind(int, "a whole number of 0 or more", "N", lambda n: n >= 0)
SIZE = Kind(int, "a whole number of 1 or more", "N", lambda n: n >= 1)
LENGTH = Kind(int, "a whole number of 2 or more", "N", lambda n: n >= 2)
DRAFT_TOKENS = Kind(int, "a whole number from 1 to 31", "N", lambda n: 1 <= n <= 31)
SEED = Kind(int, f"a whole number from 0 to {2**32 - 1}", "N", lambda n: 0 <= n < 2**32)
AMOUNT = Kind(float, "a number of 0 or more", "X", lambda x: 0 <= x < math.inf)
POSITIVE = Kind(float, "a number above 0", "X", lambda x: 0 < x < math.inf)
BELOW_ONE = Kind(float, "a number of 0 or more and below 1", "X", lambda x: 0 <= x < 1)
UP_TO_ONE = Kind(float, "a number above 0 and at most 1", "X", lambda x: 0 < x <= 1)
EPSILON = Kind(float, "a number of 1e-30 or more", "X", lambda x: 1e-30 <= x < math.inf)
FRACTION = Kind(float, "a number above 0 and below 1", "X", lambda x: 0 < x < 1)
NUMBER = Kind(float, "a number", "X", math.isfinite)
FORMAT = TEXT._replace(metavar="FORMAT")
ENCODING = Kind(str, "the name of an encoding, such as cp1252 or shift_jis", "NAME", _is_encoding)
STOPS = Kind(str, "text that is not empty", "TEXT", bool, many=True)
NAMES = Kind(str, "names with commas between them", "NAME,...", bool, many=True)
CELLS = Kind(str, "COLUMN=VALUE", "COLUMN=VALUE", lambda text: text.find("=") > 0, many=True)
HOST = Kind(str, "an address or a host's name", "ADDRESS", lambda text: text.split() == [text])
PORT = Kind(int, "a whole number from 0 to 65535", "N", lambda n: 0 <= n < 2**16)
KEY = HOST._replace(description="text without spaces", metavar="KEY")
CHOICES = STOPS._replace(metavar="TEXT,...")
SCHEMA = Kind(
    object, "a file, or in Python a dict", "FILE", lambda x: isinstance(x, (str, Mapping))
)
_LARGEST_SIZE = 2**31 - 1


def convert(setting: "Field[Any]", given: Any) -> Any:
    kind: Kind = setting.metadata["kind"]
    if kind is SOURCE:
        return _convert_source(setting, given)
    if not kind.many:
        return _convert_one(setting, given)
    items = given if isinstance(given, (list, tuple)) else () if given is None else [given]
    values = [_convert_one(setting, item) for item in items]
    if kind is NAMES:
        values = [name for value in values for name in value.replace(",", " ").split()]
    if kind is CHOICES and isinstance(given, str):
        values = [choice.strip() for choice in values[0].split(",") if choice.strip()] or values
    return tuple(values)


def _convert_source(setting: "Field[Any]", given: Any) -> Source:
    """One path stays a string, several become `Paths`, and anything else must hold records."""
    if isinstance(given, Records):
        return given
    if isinstance(given, (str, bytes)) or not (isinstance(given, Iterable) or is_table(given)):
        given = [given]
    elif isinstance(given, (set, frozenset)):
        raise InputError(f"{setting.name} is a set, whose order may change. Give a list.")
    elif not _starts_with_path(given):
        return to_records(setting.name, given)
    paths = Paths(_convert_one(setting, path) for path in given)
    return paths if len(paths) > 1 else paths[0]


def _starts_with_path(given: Any) -> bool:
    is_list = isinstance(given, Sized) and not (is_table(given) or isinstance(given, Mapping))
    return is_list and any(isinstance(first, (str, os.PathLike)) for first in islice(given, 1))


def _convert_one(setting: "Field[Any]", given: Any) -> Any:
    """Check a value. Text becomes a number or a boolean only where the setting asks for one."""
    kind: Kind = setting.metadata["kind"]
    value: Any = os.fspath(given) if isinstance(given, os.PathLike) else given
    if kind.type is bool and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower())
    elif kind.type in (int, float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if isinstance(value, (str, numbers.Integral if kind.type is int else numbers.Real)):
                value = kind.type(given)
    elif kind in (NAME, PATH, SOURCE) and isinstance(value, str) and kind.allows(value):
        value = _as_path(setting.name, value)
    if kind in (COUNT, SIZE, LENGTH) and isinstance(value, int) and value > _LARGEST_SIZE:
        raise InputError(f"--{setting.name} must be at most {_LARGEST_SIZE:,}.")
    if isinstance(value, bool) is not (kind.type is bool) or not (
        isinstance(value, kind.type) and kind.allows(value)
    ):
        raise InputError(f"--{setting.name} must be {kind.description}, not {given!r}.")
    return value


def _as_path(name: str, text: str) -> str:
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise InputError(
            f"--{name} {text!r} has a character that file names in {error.encoding.upper()} "
            "cannot hold. Change the name, or set PYTHONUTF8=1."
        ) from None
    return os.path.expanduser(text)
