"""Check a conversation, in any of its usual spellings, and turn it into a `Chat`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from podtune.data.columns import excerpt, folded, is_unicode, why_not_unicode
from podtune.errors import InputError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("bing", "bard"), "assistant"),
}
_TOOL_ROLE = re.compile("tool|function|observation|ipython")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SHAPE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
_NO_TOOLS = "Tools are not supported: leave such chats out."
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*['"]?\{""")
# A string, which stays, or what NumPy prints unlike Python: array(...), and no comma between items.
_NUMPY_SYNTAX = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
    r"""|array\(|,\s*dtype=object\)|(?<=[}'"])(\s+)(?=[{'"])"""
)


class Chat(NamedTuple):
    """A system message at most, and then the user and the assistant in turn."""

    messages: Tuple[Dict[str, str], ...]  # Each has just "role" and "content".
    given: int = 0  # How many leading messages are only context.


def to_chat(value: Any, place: object, *, needs_answer: bool, context: Any = None) -> Chat:
    """Return a list of messages, or the text of one, as a chat. Errors name `place`.

    A chat either `needs_answer` to learn, or is a prompt. A prompt ends with the user's turn, so a
    final answer is dropped as a reference. The messages of `context` come first, and are given.
    """
    leading = [] if context is None else _as_list(context, place)
    items = [*leading, *_as_list(value, place)]
    messages: List[Dict[str, str]] = []
    given = len(leading)
    for number, item in enumerate(items, start=1):
        where = f"{place}: message {number}"
        fields = _fields(item)
        if fields is None:
            raise InputError(f"{where} is not an object. Write a chat as {_SHAPE}.")
        role = _role(fields, where)
        _require_order(role, messages, where)
        messages.append({"role": role, "content": _content(fields, where)})
        # OpenAI's mark for an answer that is not to be learnt.
        if needs_answer and role == "assistant" and str(fields.get("weight")) in ("0", "0.0"):
            if _has_answer(messages[given:-1]):
                raise InputError(
                    f"{where} has a weight of 0, but an earlier answer is learnt. Only the first "
                    "answers can be left unlearnt: split the chat in two."
                )
            given = max(given, number)
    if needs_answer:
        if not _has_answer(messages[given:]):
            raise InputError(
                f"{place}: the chat has no answer to learn. Add the assistant's message, or leave "
                "the chat out."
            )
        return Chat(tuple(messages), given)
    if _has_answer(messages[-1:]):
        messages.pop()
    if not messages or messages[-1]["role"] != "user":
        raise InputError(f"{place}: the chat has no message from the user to answer. Add one.")
    return Chat(tuple(messages))


def is_chat(value: Any) -> bool:
    """Return whether a value is a list with a message in it, however bad the rest is."""
    items = value if isinstance(value, list) else ()
    return any(key in (_fields(item) or ()) for item in items for key in _ROLE_KEYS)


def opening_role(items: Sequence[Any]) -> Optional[str]:
    fields = (items and _fields(items[0])) or {}
    return next((role_of(str(fields[key])) for key in _ROLE_KEYS if key in fields), None)


def as_turn(role: str, side: Any) -> Any:
    """One side of a pair may be text, though the other is a list of messages."""
    return side if isinstance(side, list) else [{"role": role, "content": side}]


def parse_list(value: Any) -> Any:
    """Return the list of objects that a text spells in JSON or Python. Other values stay."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        source = _NUMPY_SYNTAX.sub(lambda match: match[1] or "," * bool(match[2]), value.strip())
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(source)
    return value


def _as_list(value: Any, place: object) -> Sequence[Any]:
    value = parse_list(value)
    if isinstance(value, (list, tuple)) and _fields(value) is None:
        return value
    found = excerpt(value) if isinstance(value, str) else "the chat"
    raise InputError(f"{place}: {found} is not a list of messages, such as {_SHAPE}.")


def _fields(item: Any) -> Optional[Dict[str, Any]]:
    """Return the fields that are not null, of a mapping or of a `Row`'s object."""
    if isinstance(item, str) and item.startswith("{"):  # As `datasets` stores uneven messages.
        with suppress(ValueError, RecursionError):
            item = json.loads(item)
    if isinstance(item, Mapping):
        item = tuple(item.items())
    if not (item and isinstance(item, tuple) and all(isinstance(pair, tuple) for pair in item)):
        return None
    return {str(pair[0]).strip().lower(): pair[-1] for pair in item if pair[-1] is not None}


def role_of(name: str) -> Optional[str]:
    return _ROLES.get(folded(name))


def _role(fields: Dict[str, Any], where: str) -> str:
    name = next((str(fields[key]) for key in _ROLE_KEYS if key in fields), None)
    if name is None:
        raise InputError(f'{where} has no "role". Write a chat as {_SHAPE}.')
    if _TOOL_ROLE.match(name.lower()):
        raise InputError(f"{where} has the role {excerpt(name)}. {_NO_TOOLS}")
    for key in ("tool_calls", "function_call"):
        if fields.get(key):
            raise InputError(f'{where} has "{key}". {_NO_TOOLS}')
    role = role_of(name)
    if role is None:
        raise InputError(
            f"{where} has the unknown role {excerpt(name)}. Use system, user or assistant."
        )
    return role


def _require_order(role: str, earlier: List[Dict[str, str]], where: str) -> None:
    due = "assistant" if earlier and earlier[-1]["role"] == "user" else "user"
    if role != due and (earlier or role != "system"):
        raise InputError(
            f"{where} is out of order: its role is {role}, but it is the {due}'s turn. After one "
            "system message at most, the user and the assistant take turns."
        )


def _content(fields: Dict[str, Any], where: str) -> str:
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    if content is None:
        raise InputError(f'{where} has no "content". Give it some text.')
    if isinstance(content, list):
        content = "".join(_part(part, where) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{where} has content that is not text.")
    if not is_unicode(content):
        raise InputError(f"{where} {why_not_unicode(content)}")
    return content


def _part(part: Any, where: str) -> str:
    fields = {"text": part} if isinstance(part, str) else _fields(part) or {}
    kind, text = fields.get("type", "text"), fields.get("text")
    if kind not in _TEXT_PARTS or not isinstance(text, str):
        named = "" if kind in _TEXT_PARTS else f": a part of type {excerpt(str(kind))}"
        raise InputError(f"{where} has content that is not text{named}.")
    return text


def _has_answer(messages: List[Dict[str, str]]) -> bool:
    return any(message["role"] == "assistant" for message in messages)
