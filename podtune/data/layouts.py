"""Choose, by a row's columns, how a record is built from it."""

import functools
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

from podtune.data import advice
from podtune.data.columns import Formats, Names, Row, Template, listed, locate
from podtune.data.messages import is_chat
from podtune.errors import InputError

SYSTEM_COLUMN = "system"  # Where ShareGPT's files may keep a chat's system message.
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT, _COMPLETION, _TEXT = map(Template, ("{prompt}", "{completion}", "{text}"))
_CHOSEN, _REJECTED = Template("{chosen}"), Template("{rejected}")


class Skip(NamedTuple):
    """A `--skip_rows` rule: leave out the rows in which `column` equals `value`."""

    column: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Skip":
        column, equals, value = text.partition("=")
        if not (equals and column.strip()):
            raise InputError(f"--skip_rows must be COLUMN=VALUE, as in label=-, not {text!r}.")
        return cls(column.strip(), value.strip())

    def applies(self, row: Row) -> bool:
        value = row.get(self.column)
        text = str(value).lower() if isinstance(value, bool) else value or ""
        return isinstance(text, str) and text.strip() == self.value


class Layout(NamedTuple):
    """One way to build a record from a row."""

    prompt: Optional[Template]  # None for plain text, which is supervised throughout.
    completion: Template
    skips: Tuple[Skip, ...] = ()
    is_chat: bool = False  # The completion's one column holds a whole chat.
    rejected: Optional[Template] = None  # An answer to which the completion is preferred.

    @property
    def is_usual_pair(self) -> bool:
        """Whether it reads the columns `prompt` and any `completion`, with no format given."""
        return self[:2] in ((_PROMPT, _COMPLETION), (None, _PROMPT))

    @property
    def columns(self) -> List[str]:
        return [column for template in self._templates for column in template.columns]

    @property
    def _templates(self) -> List[Template]:
        return [each for each in (self.prompt, self.completion, self.rejected) if each]

    def fits(self, names: Names) -> bool:
        return all(template.fits(names) for template in self._templates)


PLAIN_TEXT = Layout(None, _TEXT)


class Layouts:
    """The layouts that rows may have, the preferred one first. Chats are the last resort."""

    def __init__(self, choices: Sequence[Layout], advise: Callable[[Row], str]) -> None:
        """`advise` says what to do about a row that fits none."""
        self._choices = [layout for layout in choices if not layout.is_chat]
        self._chats = [layout for layout in choices if layout.is_chat]
        self._advise = advise
        self._names: Optional[Names] = None
        self._fitting: List[Layout] = []

    @functools.cached_property
    def without_chats(self) -> "Layouts":
        """For a first search, since "messages" may just as well be a title, or a list's name."""
        return Layouts(self._choices, self._advise)

    def fitting(self, names: Names) -> List[Layout]:
        """Return the layouts whose columns are all among these."""
        if names != self._names:  # Most files have the same in every row.
            self._names = names
            fitting = [layout for layout in self._choices if layout.fits(names)]
            fitting = fitting or [layout for layout in self._chats if layout.fits(names)]
            self._fitting = [self._drop_idle_skips(layout, names) for layout in fitting]
        return self._fitting

    def _drop_idle_skips(self, layout: Layout, names: Names) -> Layout:
        """Drop the skips that a model recorded for columns that this row lacks."""
        given = self._choices[-1].skips
        skips = (skip for skip in layout.skips if skip in given or locate(names, skip.column)[0])
        return layout._replace(skips=tuple(skips))

    def used(self, names: Names) -> List[int]:
        """Return the indices of the columns that will be read."""
        columns = []
        for layout in self.fitting(names):
            columns += layout.columns + [SYSTEM_COLUMN] * (layout.is_chat or bool(layout.rejected))
            columns += [skip.column for skip in layout.skips]
        return sorted({index for column in columns for index in locate(names, column)[0]})

    def takes_parts(self, names: Names) -> bool:
        """Return whether a format leads into any of these columns with a dot."""
        layouts = self.fitting(names)
        return any(locate(names, column)[1] for layout in layouts for column in layout.columns)

    def choose(self, row: Row) -> Layout:
        skips = self._choices[-1].skips  # Those of the flag, not of the model.
        if any(skip.applies(row) for skip in skips):  # Such a row need have no other column.
            return self._choices[-1]
        if not self.fitting(row.names):
            raise self.mismatch(row)
        first, *others = self._fitting
        for column, _ in skips:
            if not locate(row.names, column)[0]:
                raise InputError(
                    f'{row.place}: --skip_rows needs the column "{column}", but the columns are '
                    f"{listed(row.names)}."
                )
        others = [layout for layout in others if not layout.rejected]
        if first[:2] != (_PROMPT, _COMPLETION) or not others:
            return first
        # A table that mixes both kinds of record leaves the other kind's cells empty.
        if not row.get("text"):
            return first
        if not row.get("prompt") and not row.get("completion"):
            return others[-1]
        raise InputError(
            f'{row.place}: a record needs either "text", or "prompt" and "completion", but this '
            f"has both among {listed(row.names)}. To learn the pair, give "
            "--prompt_format '{prompt}'."
        )

    def mismatch(self, row: Row) -> InputError:
        if self._chats and is_chat([tuple(zip(row.names, row.values))]) and row.get("content"):
            return InputError(
                f"{row.place}: this is one message, but a record is a whole chat. "
                'Write each as {"messages": [...]}.'
            )
        wanted = dict.fromkeys(
            " and ".join(f'"{column}"' for column in dict.fromkeys(layout.columns))
            for layout in self._choices + self._chats[:1]
            if not layout.rejected or locate(row.names, "chosen")[0]
        )
        return InputError(
            f"{row.place}: the columns are {listed(row.names)}, but a record needs "
            f"{', or '.join(wanted)}. {self._advise(row)}"
        )


def for_examples(given: Formats, recorded: Formats) -> Layouts:
    """Return the flags' layouts, after any that a model's `recorded` formats complete."""
    merged = Formats(
        recorded.prompt if given.prompt is None else given.prompt,
        recorded.completion if given.completion is None else given.completion,
        given.skip_rows or tuple(recorded.skip_rows or ()),
    )
    choices = _layouts_of(given)
    if not all(layout.columns for layout in choices):
        raise InputError(
            "The formats name no column, so every example would be the same. "
            "Write columns in braces, as in --completion_format ' {answer}'."
        )
    if merged != given:
        choices = _layouts_of(merged) + choices

    def advise(row: Row) -> str:
        formats = advice.example_formats(row)
        if given[:2] == (None, None):
            return f"Name its columns in formats, as in {formats}. A table needs a header."
        return f"Check the names in --prompt_format and --completion_format. These fit: {formats}."

    return Layouts(choices, advise)


def for_prompts(given: Optional[str], recorded: Optional[str]) -> Layouts:
    """Return layouts that read each prompt as a record's completion."""
    templates = [_PROMPT, _TEXT]
    if given is not None:
        templates = [Template(given, "--prompt_format")]
        if not templates[0].columns:
            raise InputError(
                f"--prompt_format {given!r} names no column, so every prompt would be the same. "
                "Write a column in braces. A line of plain text is {text}."
            )
    elif recorded is not None and Template(recorded).columns:
        templates.insert(0, Template(recorded))
    chats = _chat_layouts() if given is None else []
    return Layouts(
        [Layout(None, template) for template in templates] + chats,
        lambda row: f"Name its columns in a format, as in {advice.prompt_format(row)}.",
    )


def _chat_layouts(skips: Tuple[Skip, ...] = ()) -> List[Layout]:
    return [Layout(None, Template(f"{{{name}}}"), skips, is_chat=True) for name in _CHAT_COLUMNS]


def _layouts_of(formats: Formats) -> List[Layout]:
    prompt, completion, _ = formats
    skips = tuple(map(Skip.parse, formats.skip_rows))
    answer = _COMPLETION if completion is None else Template(completion, "--completion_format")
    if prompt is not None:
        question = Template(prompt, "--prompt_format")
        preference = Layout(question, _CHOSEN, skips, rejected=_REJECTED)
        return [Layout(question, answer, skips), *[preference] * (completion is None)]
    if completion is None:
        return [
            Layout(_PROMPT, _COMPLETION, skips),
            Layout(None, _TEXT, skips),
            *(Layout(each, _CHOSEN, skips, rejected=_REJECTED) for each in (_PROMPT, None)),
            *_chat_layouts(skips),
        ]
    text = Layout(None, answer, skips)
    holds_prompt = locate(tuple(answer.columns), "prompt")[0]
    return [text] if holds_prompt else [Layout(_PROMPT, answer, skips), text]
