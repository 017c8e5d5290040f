"""Write CSV and TSV whose text a spreadsheet neither runs nor converts."""

import csv
import io
import re
from typing import Iterable, Sequence

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# Numbers that are shown as they were written. Spreadsheets keep 15 digits, and show 11.
_PLAIN_NUMBER = re.compile(r"(?=.{1,11}$)(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]{0,4}[1-9])")
_FORMULA = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r']"
)  # Or our own mark, so that it can be undone.
_CONSTANT = re.compile(r"\s*(true|false|#[a-z/0]+[!?]?)\s*", re.IGNORECASE)
# What numbers, dates, times and sums of money may have besides digits and signs.
_UNITS = re.compile(rf"{_MONTH}|(?<=\d)[et](?=[-+]?\d)|[ap]\.?m\b", re.IGNORECASE)


def as_table(rows: Iterable[Sequence[str]], separator: str) -> bytes:
    text = io.StringIO()
    # Every cell is quoted, since a spreadsheet may split at other separators too.
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([f"'{cell}" if _would_change(cell) else cell for cell in row] for row in rows)
    # Without the byte-order mark, Excel takes the file for the system's code page.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _would_change(cell: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(cell):
        return False
    if _FORMULA.match(cell) or _CONSTANT.fullmatch(cell):
        return True
    return any(map(str.isdigit, cell)) and not any(map(str.isalpha, _UNITS.sub("", cell)))
