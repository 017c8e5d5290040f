"""Which columns of a row make the prompt and the completion, and which rows are skipped."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from podtune.data.formats import Formats, Template
from podtune.data.rows import Names, Row, listed, locate
from podtune.data.tally import Place
from podtune.errors import InputError

_CHAT_COLUMNS = ("messages", "conversations")
_PROMPT, _COMPLETION, _TEXT = map(Template, ("{prompt}", "{completion}", "{text}"))


class Skip(NamedTuple):
    """Leaves out the rows in which a column has a value."""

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
    prompt: Optional[Template]  # None for a text, of which everything is learnt.
    completion: Template
    skips: Tuple[Skip, ...] = ()

    @property
    def columns(self) -> List[str]:
        return [*(self.prompt.columns if self.prompt else ()), *self.completion.columns]

    def fits(self, names: Names) -> bool:
        return self.completion.fits(names) and (self.prompt is None or self.prompt.fits(names))


PLAIN_TEXT = Layout(None, _TEXT)


class Layouts:
    """The layouts that rows may have, the preferred one first."""

    def __init__(self, choices: Sequence[Layout], advice: str) -> None:
        self._choices = choices
        self._advice = advice
        self._names: Optional[Names] = None
        self._fitting: List[Layout] = []

    def fitting(self, names: Names) -> List[Layout]:
        if names != self._names:  # Most files have the same in every row.
            self._names = names
            fitting = (layout for layout in self._choices if layout.fits(names))
            self._fitting = [self._for_columns(layout, names) for layout in fitting]
        return self._fitting

    def _for_columns(self, layout: Layout, names: Names) -> Layout:
        """A skip that a model has recorded needs its column, which a flag's does not."""
        given = self._choices[-1].skips
        skips = (skip for skip in layout.skips if skip in given or locate(names, skip.column)[0])
        return layout._replace(skips=tuple(skips))

    def used(self, names: Names) -> List[int]:
        """The indices of the columns that will be read."""
        columns = []
        for layout in self.fitting(names):
            columns += layout.columns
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
        for column in _CHAT_COLUMNS:
            if locate(names, column)[0]:
                return InputError(
                    f'{place}: chat records ("{column}") are not supported. '
                    'Write them as "text", or as "prompt" and "completion".'
                )
        wanted = dict.fromkeys(
            " and ".join(f'"{column}"' for column in dict.fromkeys(layout.columns))
            for layout in self._choices
        )
        return InputError(
            f"{place}: the columns are {listed(names)}, but a record needs "
            f"{', or '.join(wanted)}. {self._advice}"
        )


def for_examples(given: Formats, recorded: Formats) -> Layouts:
    """A model's `recorded` formats apply where no flag is given and a row has their columns."""
    merged = Formats(
        recorded.prompt if given.prompt is None else given.prompt,
        recorded.completion if given.completion is None else given.completion,
        given.skip_rows or tuple(recorded.skip_rows or ()),
    )
    choices = _pairs(given)
    if not choices[-1].columns:
        raise InputError(
            "The formats name no column, so every example would be the same. "
            "Write columns in braces, as in --completion_format ' {answer}'."
        )
    if merged != given:
        choices = _pairs(merged) + choices
    advice = (
        "Name its columns in formats, as in --prompt_format '{question}' "
        "--completion_format ' {answer}'. A table needs a header."
    )
    if given[:2] != (None, None):
        advice = "Check the names in --prompt_format and --completion_format."
    return Layouts(choices, advice)


def for_prompts(given: Optional[str], recorded: Optional[str]) -> Layouts:
    """Each prompt is read as a text."""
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
    return Layouts([Layout(None, template) for template in templates], advice)


def _pairs(formats: Formats) -> List[Layout]:
    prompt, completion, _ = formats
    skips = tuple(map(Skip.parse, formats.skip_rows))
    answer = _COMPLETION if completion is None else Template(completion, "--completion_format")
    if prompt is not None:
        return [Layout(Template(prompt, "--prompt_format"), answer, skips)]
    if completion is None:
        return [Layout(_PROMPT, _COMPLETION, skips), Layout(None, _TEXT, skips)]
    text = Layout(None, answer, skips)
    holds_prompt = locate(tuple(answer.columns), "prompt")[0]
    return [text] if holds_prompt else [Layout(_PROMPT, answer, skips), text]
