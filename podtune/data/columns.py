"""Look up a row's columns, and build its prompt and completion from them."""

import functools
import json
import re
import unicodedata
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from podtune.data.tally import Place
from podtune.errors import InputError

Names = Tuple[str, ...]
_SHOWN_NAMES = 20


class Row(NamedTuple):
    """A value is text, None, a list, or an object: a tuple of (name, value) pairs."""

    place: Place
    names: Names
    values: Sequence[Any]

    def get(self, column: str) -> Any:
        """Return a column's value, or None if it is missing. Dots lead into objects and lists."""
        indices, rest = locate(self.names, column)
        if len(indices) > 1:
            raise InputError(
                f'{self.place}: "{column}" appears twice among {listed(self.names)}. Rename one.'
            )
        if not indices:
            return None
        value = self.values[indices[0]]
        if not rest:
            return value
        if isinstance(value, list):
            return Row(self.place, tuple(map(str, range(len(value)))), value).get(rest)
        return row_of(self.place, value).get(rest) if isinstance(value, tuple) else None


def row_of(place: Place, pairs: Tuple[Tuple[str, Any], ...]) -> Row:
    return Row(place, *zip(*pairs)) if pairs else Row(place, (), ())


@functools.lru_cache(maxsize=1024)
def locate(names: Names, column: str) -> Tuple[List[int], str]:
    """Return the indices of the columns that match a name, and any dotted path left over."""
    first, _, rest = column.partition(".")
    for wanted, inner in ((column, ""), (first, rest)):
        indices = [index for index, name in enumerate(names) if name == wanted]
        indices = indices or [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
        if indices:
            return indices, inner
    return [], ""


def folded(name: str) -> str:
    """Normalise a column's name, so that case and spacing do not matter."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", " ", re.sub("[\ufeff\u200b]", "", name).strip())


def listed(names: Sequence[str]) -> str:
    shown = [excerpt(name) for name in names[:_SHOWN_NAMES]]
    if len(names) > _SHOWN_NAMES:
        shown.append(f"and {len(names) - _SHOWN_NAMES:,} more")
    return ", ".join(shown) or "none"


def excerpt(text: str) -> str:
    return json.dumps(text if len(text) <= 40 else f"{text[:40]}...", ensure_ascii=False)


_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Formats(NamedTuple):
    """How rows become examples: `--prompt_format`, `--completion_format` and `--skip_rows`."""

    prompt: Optional[str] = None
    completion: Optional[str] = None
    skip_rows: Tuple[str, ...] = ()  # Each is COLUMN=VALUE.


NO_FORMATS = Formats()


class Template:
    """A parsed format. Unlike `str.format`, it has no attributes, indices or conversions."""

    def __init__(self, text: str, flag: str = "A format") -> None:
        self.text = text
        self.columns: List[str] = []
        self._literals = [""]  # Before, between and after the columns.
        end = 0
        for match in _BRACES.finditer(text):
            self._literals[-1] += text[end : match.start()]
            end = match.end()
            if match[0] in ("{{", "}}"):
                self._literals[-1] += match[0][0]
            elif match[1] and match[1].strip():
                self.columns.append(match[1].strip())
                self._literals.append("")
            else:
                raise InputError(
                    f"{flag} {text!r} has a {match[0]} that names no column, at character "
                    f"{match.start() + 1}. "
                    "Write {name} for a column, and {{ or }} for a brace."
                )
        self._literals[-1] += text[end:]
        if not is_unicode(text):
            raise InputError(f"{flag} {text!a} is not valid text. Type it in UTF-8.")

    @property
    def only_column(self) -> Optional[str]:
        """The column's name, if the format is nothing else."""
        return self.columns[0] if self._literals == ["", ""] else None

    def fits(self, names: Names) -> bool:
        return all(locate(names, column)[0] for column in self.columns)

    def fill(self, row: Row) -> str:
        text = self._literals[0]
        for column, literal in zip(self.columns, self._literals[1:]):
            text += _cell(row, column) + literal
        return text


def _cell(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, str) and is_unicode(value):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    raise InputError(f'{row.place}: "{column}" {_why_not_text(column, value)}')


def _why_not_text(column: str, value: Any) -> str:
    if value is None:
        return f"has no value. Fill it in, or leave such rows out with --skip_rows '{column}='."
    if isinstance(value, str):
        return why_not_unicode(value)
    kind, part = ("a list", "0") if isinstance(value, list) else ("an object", "NAME")
    return f"is {kind}, not text. In a format, {{{column}.{part}}} takes one part of it."


def why_not_unicode(text: str) -> str:
    half = next(character for character in text if not is_unicode(character))
    return f"holds {half!a}, which is half of a character. Remove it or restore the other half."


def is_unicode(text: str) -> bool:
    """Return False for lone surrogates, which JSON's escapes and shell arguments can hold."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True


SYSTEM_COLUMN = "system"  # Where ShareGPT's files may keep a chat's system message.
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT, _COMPLETION, _TEXT = map(Template, ("{prompt}", "{completion}", "{text}"))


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

    @property
    def is_usual_pair(self) -> bool:
        """Whether it reads the columns `prompt` and any `completion`, with no format given."""
        return self[:2] in ((_PROMPT, _COMPLETION), (None, _PROMPT))

    @property
    def columns(self) -> List[str]:
        return [*(self.prompt.columns if self.prompt else ()), *self.completion.columns]

    def fits(self, names: Names) -> bool:
        return self.completion.fits(names) and (self.prompt is None or self.prompt.fits(names))


PLAIN_TEXT = Layout(None, _TEXT)


class Layouts:
    """The layouts that rows may have, the preferred one first. Chats are the last resort."""

    def __init__(self, choices: Sequence[Layout], advice: str) -> None:
        self._choices = [layout for layout in choices if not layout.is_chat]
        self._chats = [layout for layout in choices if layout.is_chat]
        self._advice = advice
        self._names: Optional[Names] = None
        self._fitting: List[Layout] = []

    @functools.cached_property
    def without_chats(self) -> "Layouts":
        """For a first search, since "messages" may just as well be a title, or a list's name."""
        return Layouts(self._choices, self._advice)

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
            columns += layout.columns + [SYSTEM_COLUMN] * layout.is_chat
            columns += [skip.column for skip in layout.skips]
        return sorted({index for column in columns for index in locate(names, column)[0]})

    def choose(self, row: Row) -> Layout:
        skips = self._choices[-1].skips  # Those of the flag, not of the model.
        if any(skip.applies(row) for skip in skips):  # Such a row need have no other column.
            return self._choices[-1]
        if not self.fitting(row.names):
            raise self.mismatch(row.place, row.names)
        first, *others = self._fitting
        for column, _ in skips:
            if not locate(row.names, column)[0]:
                raise InputError(
                    f'{row.place}: --skip_rows needs the column "{column}", but the columns are '
                    f"{listed(row.names)}."
                )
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

    def mismatch(self, place: Place, names: Names) -> InputError:
        wanted = dict.fromkeys(
            " and ".join(f'"{column}"' for column in dict.fromkeys(layout.columns))
            for layout in self._choices + self._chats[:1]
        )
        return InputError(
            f"{place}: the columns are {listed(names)}, but a record needs "
            f"{', or '.join(wanted)}. {self._advice}"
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
    advice = (
        "Name its columns in formats, as in --prompt_format '{question}' "
        "--completion_format ' {answer}'. A table needs a header."
    )
    if given[:2] != (None, None):
        advice = "Check the names in --prompt_format and --completion_format."
    return Layouts(choices, advice)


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
    advice = "Name its columns in a format, as in --prompt_format '{question}'."
    chats = _chat_layouts() if given is None else []
    return Layouts([Layout(None, template) for template in templates] + chats, advice)


def _chat_layouts(skips: Tuple[Skip, ...] = ()) -> List[Layout]:
    return [Layout(None, Template(f"{{{name}}}"), skips, is_chat=True) for name in _CHAT_COLUMNS]


def _layouts_of(formats: Formats) -> List[Layout]:
    prompt, completion, _ = formats
    skips = tuple(map(Skip.parse, formats.skip_rows))
    answer = _COMPLETION if completion is None else Template(completion, "--completion_format")
    if prompt is not None:
        return [Layout(Template(prompt, "--prompt_format"), answer, skips)]
    if completion is None:
        return [
            Layout(_PROMPT, _COMPLETION, skips),
            Layout(None, _TEXT, skips),
            *_chat_layouts(skips),
        ]
    text = Layout(None, answer, skips)
    holds_prompt = locate(tuple(answer.columns), "prompt")[0]
    return [text] if holds_prompt else [Layout(_PROMPT, answer, skips), text]
