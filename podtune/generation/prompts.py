"""Turn prompts and chats into the ids that training gives them."""

from functools import cached_property
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

from modelling import ModelConfig
from podtune.console import printable, stderr
from podtune.data.chat import ChatTemplate, refuse_for_encoder_decoder
from podtune.data.long_texts import clip
from podtune.data.messages import to_chat
from podtune.data.token_rules import added_tokens, ids_after, ids_mid_text, with_start
from podtune.errors import InputError
from podtune.model_files.source import ModelSource


class Encoded(NamedTuple):
    text: str  # As the model reads it.
    ids: Optional[List[int]]  # None if the text is far too long to tokenise.
    is_chat: bool


class PromptEncoder:
    def __init__(self, source: ModelSource, config: ModelConfig) -> None:
        self._source, self._config = source, config
        self._start, self._closing = added_tokens(source.tokenizer)
        is_for_chats = source.tokenizer.chat_template and not source.formats.prompt
        self._owes_notice = bool(is_for_chats) and config.encoder is None

    @cached_property
    def template(self) -> ChatTemplate:
        return self._source.begin_chats()

    def encode(
        self, prompt: Any, label: str, capacity: int, as_chat: bool, system: Optional[str]
    ) -> Encoded:
        """Encode a text or a list of messages, or check some ids. Errors start with `label`."""
        if isinstance(prompt, list) and prompt and all(type(item) is int for item in prompt):
            return Encoded("", self._checked(prompt, label), False)
        is_chat = as_chat or (
            isinstance(prompt, (list, tuple)) and any(isinstance(m, Mapping) for m in prompt[:1])
        )
        text = self._render(prompt, label, system) if is_chat else prompt
        _require_text(text, label)
        if len(clip(text, capacity, self._ids)) < len(text):
            return Encoded(text, None, is_chat)
        if self._config.encoder:
            ids = self._ids(text, add_special_tokens=True)
        elif is_chat:  # The template writes any start token.
            ids = self._ids(text)
        else:
            ids = with_start(self._start, self._ids(text))
            self._notice_bare_prompt(ids[len(self._start) :])
        return Encoded(text, self._checked(ids or [self._source.bos_token_id], label), is_chat)

    def cut(self, ids: List[int], room: int) -> List[int]:
        """Cut as training does: a source loses its end, and any other prompt its start."""
        if self._config.encoder:
            return ids[: room - len(self._closing)] + self._closing
        kept = self._start if ids[: len(self._start)] == self._start else []
        kept = kept or (ids[:1] if ids[0] == self._source.tokenizer.bos_token_id else [])
        return (kept + ids[len(ids) - room + len(kept) :])[:room]

    def continuation(self, prompt: Encoded, text: Any, label: str, capacity: int) -> List[int]:
        """Return the ids that training would give `text` as the prompt's answer, without an end."""
        _require_text(text, label)
        text = clip(text, capacity, self._ids)  # Still too long, which the caller then finds.
        if self._config.encoder:
            ids = self._source.tokenizer(text_target=text, verbose=False)["input_ids"]
            ids = ids[: len(ids) - (ids[-1:] == [self._source.eos_token_id])]
        else:
            text = self.template.gap + text if prompt.is_chat and text else text
            ids = ids_after(prompt.text, text, self._ids) or ids_mid_text(text, self._ids)
        return self._checked(ids, label)

    def _checked(self, ids: List[int], label: str) -> List[int]:
        for token in (max(ids, default=0), min(ids, default=0)):
            if token not in range(self._config.vocab_size):
                is_known = token in self._source.tokenizer.get_vocab().values()
                name = self._source.tokenizer.convert_ids_to_tokens(token) if is_known else token
                raise InputError(
                    f"{label} holds {name}, which {self._source.name} cannot read. Remove it."
                )
        return ids

    def _render(self, prompt: Any, label: str, system: Optional[str]) -> str:
        if self._config.encoder:
            raise refuse_for_encoder_decoder(label, self._source.name)
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: List[Dict[str, str]] = list(to_chat(given, label, needs_answer=False).messages)
        if system is not None and messages[0]["role"] != "system":
            context = [{"role": "system", "content": system}]
            messages = list(to_chat(messages, label, needs_answer=False, context=context).messages)
        return self.template.prompt(messages, label)

    def _ids(self, text: str, add_special_tokens: bool = False) -> List[int]:
        encode = self._source.tokenizer.encode
        return list(encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _notice_bare_prompt(self, ids: List[int]) -> None:
        """Say once that the model expects chats, unless the user has written the markers out."""
        added = self._source.tokenizer.added_tokens_decoder if self._owes_notice else {}
        if self._owes_notice and not any(added[token].special for token in added.keys() & ids):
            self._owes_notice = False
            notice = (
                f"{self._source.name} has a chat template, but will only continue this prompt as "
                "text. To have it answered, add --chat true, or send it as a chat's message."
            )
            stderr.print(printable(notice))


def _require_text(text: Any, label: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{label} must be text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{label} is not valid text. Convert it to UTF-8.") from None
