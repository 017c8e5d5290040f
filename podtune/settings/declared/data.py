"""The settings of the commands that read examples."""

from dataclasses import dataclass
from typing import Optional, Tuple, Union

from podtune.errors import InputError
from podtune.settings.kinds import (
    BOOLEAN,
    CELLS,
    ENCODING,
    FORMAT,
    LENGTH,
    SIZE,
    SOURCE,
    one_of,
)

from . import flags
from .base import require
from .model import Templated

_DEFAULT_SEQUENCE_LENGTH = 512


@dataclass(frozen=True)
class _Files(Templated):
    """A base of its own, so that --data is listed before the flags of `Reading`."""

    data: Union[str, Tuple[str, ...]] = flags.data(
        None, SOURCE, "A file, folder or glob, or OWNER/NAME:SPLIT on the Hub. May be repeated."
    )


@dataclass(frozen=True)
class Reading(Templated):
    """How records become tokens."""

    encoding: Optional[str] = flags.data(
        None, ENCODING, "For files that are not Unicode, as in cp1252. Default: guessed."
    )
    prompt_format: Optional[str] = flags.data(
        None, FORMAT, "Builds each prompt from columns, as in '{question} =>'."
    )
    completion_format: Optional[str] = flags.data(
        None, FORMAT, "Builds each answer, as in ' {answer}'."
    )
    text_split: str = flags.data(
        "file", one_of("file", "paragraph", "line"), "What one example of plain text is."
    )
    skip_rows: Tuple[str, ...] = flags.data(
        (), CELLS, "Leave out, and count, rows that have this value. May be repeated."
    )
    append_eos: bool = flags.data(True, BOOLEAN, "End each example with an end-of-text token.")
    sequence_length: Optional[int] = flags.data(
        None, LENGTH, "Tokens in one packed row. Default: 512, or the model's limit if lower."
    )

    def row_length(self, max_positions: int) -> int:
        """Return `sequence_length` or its default, and raise if the model cannot take it."""
        length = self.sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, max_positions)
        if length > max_positions:
            raise InputError(
                f"--sequence_length {length} is more than the model can take. "
                f"Give at most {max_positions}."
            )
        return length


@dataclass(frozen=True)
class DataSettings(Reading, _Files):
    """Which files hold the examples, and how their records become tokens."""

    max_examples: Optional[int] = flags.data(
        None, SIZE, "Take only this many examples of --data, chosen by --seed."
    )

    def _require_data(self) -> None:
        require(self.data, "--data", "a file, folder or glob of text, JSON, CSV, TSV or Parquet")
