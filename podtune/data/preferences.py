"""Read a row that has a prompt, a chosen answer and a rejected one, as text or as messages."""

import re
from typing import Any, List, NamedTuple, Optional

from podtune.data.columns import Row, Template, shared_start
from podtune.data.layouts import SYSTEM_COLUMN, Layout
from podtune.data.messages import Chat, as_turn, is_chat, opening_role, parse_list, to_chat
from podtune.errors import InputError

_LAST_WORD = re.compile(r"\S*\s*")  # In reversed text.


class Side(NamedTuple):
    """A prompt and its answer, or else a chat."""

    prompt: Optional[str] = None
    answer: str = ""
    chat: Optional[Chat] = None


def read_preference(row: Row, layout: Layout, are_cells: bool) -> List[Side]:
    """Return the chosen side and the rejected one. Both have the same prompt."""
    prompt, *answers = (
        _value(row, each, are_cells) for each in (layout.prompt, layout.completion, layout.rejected)
    )
    if any(map(is_chat, (prompt, *answers))):
        return _chats(row, prompt, [as_turn("assistant", answer) for answer in answers])
    if prompt is None:  # Then each answer begins with it.
        shared = shared_start(*answers)
        length = len(shared) - len(_LAST_WORD.findall(shared[::-1])[0])
        prompt, answers = shared[:length], [answer[length:] for answer in answers]
        if not prompt:
            raise InputError(
                f'{row.place}: there is no "prompt", and "chosen" and "rejected" do not start '
                "alike. Name its column in a format, as in --prompt_format '{question}'."
            )
    return [Side(prompt, answer) for answer in answers]


def _value(row: Row, template: Optional[Template], are_cells: bool) -> Any:
    """Return the messages in a template's one column, or else its text."""
    if template is None:
        return None
    value = template.only_column and row.get(template.only_column)
    value = parse_list(value) if are_cells else value
    return value if is_chat(value) else template.fill(row)


def _chats(row: Row, prompt: Any, answers: List[Any]) -> List[Side]:
    """Answers may be whole conversations, and then any prompt only repeats their start."""
    chats = []
    for answer in answers:
        is_whole = opening_role(answer) in ("system", "user")
        context = [] if is_whole or prompt is None else as_turn("user", prompt)
        system = row.get(SYSTEM_COLUMN)
        if system and opening_role([*context, *answer]) != "system":
            context = [*as_turn("system", system), *context]
        chats.append(to_chat(answer, row.place, needs_answer=True, context=context))
    chosen, rejected = (chat.messages for chat in chats)
    last = min(len(chosen), len(rejected)) - 1
    given = next((n for n in range(last) if chosen[n] != rejected[n]), last)
    if chosen[given]["role"] != "assistant" or rejected[given]["role"] != "assistant":
        raise InputError(
            f'{row.place}: "chosen" and "rejected" must be the same up to an answer of the '
            f"assistant, but they part at message {given + 1}, which is not one."
        )
    return [Side(chat=chat._replace(given=given)) for chat in chats]
