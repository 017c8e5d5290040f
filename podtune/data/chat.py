"""Render chats with a tokenizer's template, and find the answers in the rendered text."""

import re
from functools import cached_property
from itertools import product
from typing import Any, Dict, List, Sequence, Tuple

from podtune.data.columns import shared_start
from podtune.data.messages import Chat
from podtune.data.token_rules import added_tokens
from podtune.errors import InputError

Messages = Sequence[Dict[str, str]]

_DEFAULT = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% else %}{{ '\\n' }}{% endif %}"
    "{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_MARK = "\ufdd0{}\ufdd1"  # Unicode sets these two aside, so no text should have them.
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_LINE = re.compile(r"\s*[^\n]*\S")
_HALF_A_TAG = re.compile("<[^<>]*$")
_PROBE = [
    {"role": role, "content": _MARK.format(number)}
    for number, role in enumerate(["user", "assistant"] * 2)
]


def refuse_for_encoder_decoder(place: object, model: str) -> InputError:
    return InputError(
        f"{place}: {model} is an encoder-decoder, which takes no chats. Give it plain prompts, or "
        "choose a decoder-only model."
    )


class ChatTemplate:
    """The tokenizer's template, or a plain default if it has none."""

    def __init__(self, tokenizer: Any, model: str) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._title = f"the chat template for {model}"

    @cached_property
    def text(self) -> str:
        own = self._tokenizer.chat_template
        if isinstance(own, dict) and "default" not in own:
            raise InputError(
                f"{self._model} has no default chat template, only {', '.join(own)}. "
                "Give the file of one as --chat_template."
            )
        has_start = bool(added_tokens(self._tokenizer)[0])
        default = "{{ bos_token }}" * has_start + _DEFAULT
        return own["default"] if isinstance(own, dict) else own or default

    def prompt(self, messages: Messages, place: object) -> str:
        """Render the messages, and the header of the answer to come."""
        return self._render(messages, place, add_generation_prompt=True)

    def turns(self, chat: Chat, place: object) -> List[str]:
        """Split the rendered chat into texts that are given and learnt in turn, given first.

        A template may rewrite earlier turns, so the rendering of a chat's start need not begin
        that of the whole. Instead, a second rendering has a mark at the end of each message.
        """
        whole = self._render(chat.messages, place)
        ends = self._ends(chat, whole, place)
        texts: List[str] = []
        done = 0
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant" or number < chat.given:
                continue
            if not done <= ends.get(number - 1, -1) <= ends.get(number, -1):
                raise self._no_answers(place)
            asked, end = ends[number - 1], ends[number]
            start = asked + self._header_length(whole[asked:end], message["content"])
            ending = self._ending(whole, end, message["content"])
            if number >= len(chat.messages) - 2 and not (ending and self.end_ids):
                # Only the next turn's marker would close the last answer, or no token does.
                closed = whole[start:ending] if ending else whole[start:end] + self._closings[0]
                return [*texts, whole[done:start], closed]
            if not ending:
                raise self._no_answers(place)
            texts += [whole[done:start], whole[start:ending]]
            done = ending
        return [*texts, whole[done:]]

    @cached_property
    def gap(self) -> str:
        """What an answer has between a prompt's header and its own first word, such as a space."""
        prompt, whole = self.prompt(_PROBE[:3], self._model), self._render(_PROBE, self._model)
        rest = whole[len(prompt) :] if whole.startswith(prompt) else ""
        return rest.rpartition(_PROBE[3]["content"])[0]

    @cached_property
    def end_ids(self) -> List[int]:
        """The tokens that close an answer. There are none if ordinary text does."""
        added = self._tokenizer.get_added_vocab()
        return [added[name] for name in map(str.strip, self._closings) if name in added]

    @cached_property
    def stops(self) -> Tuple[str, ...]:
        """The ordinary text that closes an answer, where no token does."""
        added = self._tokenizer.get_added_vocab()
        return tuple(text for text in self._closings if text and text.strip() not in added)

    @cached_property
    def _closings(self) -> List[str]:
        """What closes an answer before the user's next turn, and any token that closes the last."""
        between, last = (self._after(number, _PROBE) for number in (1, 3))
        added = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})")
        shared = shared_start(between, last)
        first = token.match(between) or _LINE.match(shared if shared.strip() else between)
        final = token.match(last)
        return list(dict.fromkeys([first[0] if first else "", *([final[0]] if final else [])]))

    @cached_property
    def _header(self) -> str:
        """What a prompt has after the user's last word."""
        return self._after(2, _PROBE[:3], add_generation_prompt=True)

    def _header_length(self, turn: str, content: str) -> int:
        """Count the characters before an answer, in the text from the user's last word on."""
        # The user's message may end in space.
        header = self._header.lstrip()
        space = len(turn) - len(turn.lstrip()) if header else 0
        shared = shared_start(turn[space:], header or self._header)
        # A prompt's header may go on with <think>, where an answer has nothing or </think>.
        length = space + len(shared if shared == header else _HALF_A_TAG.sub("", shared))
        words = content.strip()
        return min(length, len(turn) - len(words)) if turn.endswith(words) else length

    def _ending(self, whole: str, last_word: int, content: str) -> int:
        """Return where the text that closes an answer ends, or 0 if there is none."""
        # The template may or may not trim the space at the answer's end.
        options = product(
            [content[len(content.rstrip()) :], ""], sorted(self._closings, key=len, reverse=True)
        )
        found = (text for text in map("".join, options) if whole.startswith(text, last_word))
        return next((last_word + len(text) for text in found), 0)

    def _ends(self, chat: Chat, whole: str, place: object) -> Dict[int, int]:
        """Map the number of each message to where its last word ends in the rendered text."""
        marked = [_marked(message, number) for number, message in enumerate(chat.messages)]
        parts = _MARKS.split(self._render(marked, place))
        if "".join(parts[::2]) != whole:
            raise self._no_answers(place)
        ends, position = {}, 0
        for text, number in zip(parts[::2], parts[1::2]):
            position += len(text)
            ends[int(number)] = position
        return ends

    def _after(self, number: int, probe: Messages, **options: bool) -> str:
        """Return what the template writes between a message of the probe and the next."""
        parts = _MARKS.split(self._render(probe, "A trial chat", **options))
        following = dict(zip(parts[1::2], parts[2::2]))
        if str(number) not in following:
            raise InputError(
                f"Messages are left out by {self._title}. Give another --chat_template."
            )
        return following[str(number)]

    def _render(self, messages: Messages, place: object, **options: bool) -> str:
        text = self.text
        try:
            apply = self._tokenizer.apply_chat_template
            return str(apply(list(messages), chat_template=text, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"{place}: {self._title} fails on it ({' '.join(str(error).split())}). "
                "Change the chat, or give another --chat_template."
            ) from error

    def _no_answers(self, place: object) -> InputError:
        return InputError(
            f"{place}: {self._title} drops or reworks the messages, so the answers cannot be "
            "found in its text. Change the chat, or give another --chat_template."
        )


def _marked(message: Dict[str, str], number: int) -> Dict[str, str]:
    """Put a mark after a turn's last word, so that a template still trims the same space."""
    words = message["content"].rstrip()
    content = words + _MARK.format(number) + message["content"][len(words) :]
    return message if message["role"] == "system" else {**message, "content": content}
