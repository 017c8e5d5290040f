"""Reading workbooks. The samples were saved by openpyxl, xlwt, odfpy and pandas."""

import gzip
from pathlib import Path

import pytest
from test_reading_chats import chats
from test_records import read, read_all, refusal

SAMPLES = Path(__file__).parent / "samples"
QUIZZES = ["quiz.xlsx", "quiz.xls", "quiz.ods"]
QUIZ = {
    "whole": "42",
    "fraction": "0.3",  # The sum of 0.1 and 0.2.
    "large": "12345678901234",
    "small": "0.00001",
    "zeros": "007",
    "yes": "TRUE",
    "date": "2024-02-01",
    "moment": "2024-02-01 09:30:00",
    "time": "09:30:00",
    "lines": "Crème\nbrûlée ",
    "a": "b",  # From a further sheet, with its columns the other way round.
}


def sample(name):
    return name, (SAMPLES / name).read_bytes()


@pytest.mark.parametrize("name", QUIZZES)
def test_visible_sheets_with_the_columns_give_their_cells_as_text(name):
    records, tally = read_all(*sample(name))
    assert records == list(QUIZ.items())
    assert tally.omissions() == "1 line above a header, 2 empty rows"
    assert 'sheets without the wanted columns are left out: "Notes".' in tally.warnings()[0]


@pytest.mark.parametrize("name", QUIZZES)
def test_a_workbook_is_known_by_its_content(name):
    assert read("data.csv.gz", gzip.compress(sample(name)[1])) == list(QUIZ.items())


def test_a_table_away_from_the_corner_keeps_its_row_numbers():
    records, tally = read_all(*sample("odd.xlsx"))
    cells = dict(records)
    assert (cells["dur"], cells["cr"], cells["esc"]) == ("30:05:00", "a\nb", "a\nb")
    # An error, a formula that was never calculated, and the rest of a merged cell.
    assert 'empty in 3 records (first: odd.xlsx, sheet "Sheet", row 4)' in tally.warnings()[0]


def test_a_cell_may_hold_a_chat():
    first, _ = chats(*sample("chat.xlsx"))
    assert [message["content"] for message in first.messages] == ["Hi", "It's me"]


def test_missing_columns_are_named_with_their_sheet():
    message = refusal(*sample("quiz.ods"), prompt_format="{question}")
    assert message.startswith('quiz.ods, sheet "Quiz", row 3: the columns are "Prompt"')


def test_sheets_that_are_splits_are_not_mixed():
    assert 'has splits as its sheets: "train", "test"' in refusal(*sample("splits.ods"))


@pytest.mark.parametrize("name", QUIZZES)
def test_a_damaged_workbook_is_refused(name):
    assert "no spreadsheet that can be read" in refusal(name, sample(name)[1][:1500])


def test_a_web_page_under_a_spreadsheets_name_is_no_text_to_learn():
    assert "but a record needs" in refusal("a.xls", "<table><tr><td>text</td></tr></table>")
    assert read("a.xls", "prompt\tcompletion\np\tc") == [("p", "c")]
