"""Respell a message for Python: `--resume true` becomes `resume=True`."""

import re
from typing import Mapping, Match, Optional

from .kinds import NAME, NAMES, PATH, SOURCE, Kind
from .resolving import SETTINGS

_KINDS = {"config": NAME, **{name: each.metadata["kind"] for name, each in SETTINGS.items()}}
_QUOTED = r"""(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")+"""
_COMMAND = r"`[^`]*`|podtune \w+(?: --\w+ \S+)+"
_WORD = r"(?!--)\S*[^\s.,;:?)]"
_NAME = re.compile(r"[\w./~,-]+")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def as_keywords(message: str, given: Mapping[str, str]) -> str:
    """Respell the flags, except in quotes, in shell commands and in the caller's own values."""
    texts = sorted(
        (text for text in given.values() if text and text in message), key=len, reverse=True
    )
    own = [re.escape(text) for text in texts if "--" in text[1:]]
    kept = [_COMMAND, rf"(?<!\w){_QUOTED}", *own]
    whole = [rf"{re.escape(text)}(?=[.,;:?)]*(?:\s|$))" for text in texts]
    value = "|".join([_QUOTED, *whole, _WORD])
    flag = rf"(?<![^\s(])--(?P<name>{'|'.join(_KINDS)})(?![\w/-]|\.\w)"

    def respell(match: Match[str]) -> str:
        name, text, joint = match.group("name", "value", "joint")
        if name is None:
            return match[0]
        literal = text and _literal(text, _KINDS[name], text == given.get(name))
        return f"{name}={literal}{', ' if joint else ''}" if literal else match[0][2:]

    pattern = "|".join([*kept, rf"{flag}(?: (?P<value>{value})(?P<joint> (?=--))?)?"])
    return re.sub(pattern, respell, message)


def _literal(text: str, kind: Kind, is_given: bool) -> Optional[str]:
    """Return a flag's value in Python, or None if `text` is only the sentence's next word."""
    if kind.type is bool:
        return {"true": "True", "false": "False"}.get(text)
    if kind.type is not str:
        return text if _NUMBER.fullmatch(text) else None
    if re.fullmatch(_QUOTED, text):
        return text
    is_choice = kind.metavar.startswith("{") and kind.allows(text)
    is_name = kind in (NAME, NAMES, PATH, SOURCE) and not text.isalpha() and _NAME.fullmatch(text)
    return repr(text) if is_given or is_choice or is_name else None
