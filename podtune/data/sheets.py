"""Read the sheets of a workbook, by the rules of any other table."""

import datetime
import io
import re
from decimal import Decimal
from typing import Any, Dict, Iterator, List

from podtune.data import tables
from podtune.data.columns import Row, excerpt, listed
from podtune.data.files import EXPORT_ADVICE, DataFile
from podtune.data.layouts import Layouts
from podtune.data.splits import split_named
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

_Cells = List[List[str]]
_DIGITS = 15  # What spreadsheets keep of a number, so that 0.1 + 0.2 shows as 0.3.
_LINE_END = re.compile("(?:\r|_x000D_)\n?")  # Older readers leave Excel's escape in.


def read_workbook(file: DataFile, layouts: Layouts, tally: Tally) -> Iterator[Row]:
    """Yield the rows of each visible sheet that has the wanted columns."""
    sheets = _visible_sheets(file)
    if not sheets:
        tally.add(Event.EMPTY_FILE, Place(file.name))
        return
    starts = {name: tables.headers_among(cells) for name, cells in sheets.items()}
    headers = {
        name: header
        for name, start in starts.items()
        if (header := tables.choose_header(start, layouts, is_sure=True))
    }
    if not headers:
        longest = max(sheets, key=lambda name: len(sheets[name]))
        raise tables.missing_header(_place(file, longest), starts[longest], layouts)
    splits = {split_named(name) for name in headers} - {None}
    if "train" in splits and len(splits) > 1:
        raise InputError(
            f"{file.name} has splits as its sheets: {listed(list(headers))}. "
            "Hide those that are not wanted, or save each in a file of its own."
        )
    if others := [name for name in sheets if name not in headers]:
        tally.add(Event.OTHER_SHEETS, Place(file.name), listed(others))
    for name, header in headers.items():
        place = _place(file, name)
        rows = [(place._replace(number=n), cells) for n, cells in enumerate(sheets[name], start=1)]
        for above, cells in rows[: header.start]:
            tally.add(Event.TITLE_LINE if any(map(str.strip, cells)) else Event.EMPTY_ROW, above)
        yield from tables.rows_under(header, rows[header.end :], layouts, tally)


def _place(file: DataFile, sheet: str) -> Place:
    return Place(file.name, 0, f"sheet {excerpt(sheet)}, row")


def _visible_sheets(file: DataFile) -> Dict[str, _Cells]:
    """Return the cells of each that has any, from A1 on."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with file.open() as stream:
        content = io.BytesIO(stream.read())
    try:
        book = CalamineWorkbook.from_filelike(content)
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }
    except BaseException as error:
        # Older versions panic at a damaged file, with an exception that cannot be imported.
        if not (isinstance(error, CalamineError) or type(error).__name__ == "PanicException"):
            raise
        raise InputError(
            f"{file.name} is a zip archive or an Office file, but no spreadsheet that can be read "
            f"({str(error).rstrip('.')}). Unpack an archive, and remove any password. "
            + EXPORT_ADVICE
        ) from None
    return {name: [list(map(_text, row)) for row in rows] for name, rows in sheets.items() if rows}


def _text(value: Any) -> str:
    """Spell a value as a spreadsheet does by default, with dates as in ISO 8601."""
    if isinstance(value, str):
        return _LINE_END.sub("\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        text = f"{value:.{_DIGITS}G}"
        return f"{Decimal(text):f}" if 1e-9 <= abs(value) < 1e21 else text
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
