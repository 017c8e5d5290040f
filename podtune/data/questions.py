"""See a record as a prompt to answer, and the reference to compare that answer with."""

from typing import Any, NamedTuple, Optional

from podtune.data.records import Record


class Question(NamedTuple):
    prompt: Any  # A text, or the messages before a chat's last answer.
    reference: str


def question_of(record: Record) -> Optional[Question]:
    """Return None for plain text, which has no prompt."""
    if record.chat:
        messages = record.chat.messages
        last = max(n for n, message in enumerate(messages) if message["role"] == "assistant")
        return Question(list(messages[:last]), messages[last]["content"].strip())
    return None if record.prompt is None else Question(record.prompt, record.completion.strip())
