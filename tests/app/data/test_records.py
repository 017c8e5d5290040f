"""Reading files of every format, as people really save them."""

import csv
import gzip
import io
import json
import os
import re
import threading

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podtune.data import json_rows
from podtune.data.columns import Formats
from podtune.data.files import RECORD_CHARACTERS, DataFile, find_files
from podtune.data.records import (
    PAIR_CHARACTERS,
    DataOptions,
    check_data,
    read_piped_prompts,
    read_prompts,
    reader_for,
)
from podtune.data.tally import Event, Tally
from podtune.errors import InputError
from podtune.settings import DataSettings

QA = {"prompt_format": "{question} =>", "completion_format": " {answer}"}
GOOD = '{"text": "fine"}\n'


def read_all(name, content, recorded=None, **flags):
    reader = reader_for(DataOptions(**flags), recorded or Formats())
    file = DataFile(name, content.encode() if isinstance(content, str) else content)
    return [record[:2] for record in reader.read(file)], reader.tally


def read(name, content, recorded=None, **flags):
    return read_all(name, content, recorded, **flags)[0]


def refusal(name, content, **flags):
    with pytest.raises(InputError) as error:
        read(name, content, **flags)
    return str(error.value)


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(columns):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), content)
    return content.getvalue()


ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
HEADERS = st.sampled_from(
    [("prompt", "completion"), ("Prompt", "COMPLETION"), (" prompt ", " completion")]
)
# Tables have no way to tell these three from the marks and line ends of the file.
CHARACTERS = st.characters(blacklist_categories=["Cs"], blacklist_characters="\0\r\ufeff")
CELLS = st.lists(st.sampled_from([*'",;\t\n {}\\|', "007", "NA"]) | CHARACTERS, max_size=8).map(
    "".join
)


def saved(text, encoding, newline, is_packed):
    content = text.replace("\n", newline).encode(encoding)
    return gzip.compress(content) if is_packed else content


@settings(max_examples=400)
@given(
    pairs=st.lists(st.tuples(CELLS, CELLS).filter(lambda pair: "".join(pair).strip()), min_size=1),
    header=HEADERS,
    title=st.sampled_from(["", "My examples\n\n", "sep=;\n", 'The "best, 2 of them\n']),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    way=st.tuples(ENCODINGS, NEWLINES, st.booleans()),
)
def test_any_table_comes_back_unchanged(pairs, header, title, separator, quoting, way):
    rows = [("id", *header[::-1]), *((n, *pair[::-1]) for n, pair in enumerate(pairs))]
    text = title + as_table(rows, delimiter=separator, quoting=quoting)
    assert read("data.csv", saved(text, *way)) == pairs


@settings(max_examples=150)
@given(
    records=st.lists(st.tuples(st.none() | st.text(), st.text(min_size=1)), min_size=1),
    shape=st.sampled_from(["lines", "array", "wrapped"]),
    options=st.fixed_dictionaries(
        {"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])}
    ),
    way=st.tuples(ENCODINGS, NEWLINES, st.booleans()),
    block=st.integers(1, 50),
)
def test_any_json_comes_back_unchanged(records, shape, options, way, block):
    extra = {"id": -1.5e-7, "seen": [True, None, float("-inf")]}
    entries = [
        {"text": c, **extra} if p is None else {"prompt": p, "completion": c} for p, c in records
    ]
    values = {"lines": entries, "array": [entries], "wrapped": [{"version": 1, "data": entries}]}
    text = "\n".join(json.dumps(value, **options) for value in values[shape])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)  # So that the buffer ends everywhere.
        assert read("data.json", saved(text, *way)) == records


@given(st.lists(st.tuples(st.text(), st.text(min_size=1)), min_size=1), st.booleans())
def test_any_parquet_comes_back_unchanged(pairs, is_packed):
    content = as_parquet(dict(zip(("Prompt", "completion"), zip(*pairs))))
    assert read("data", gzip.compress(content) if is_packed else content) == pairs


@settings(max_examples=100)
@given(
    st.lists(
        st.lists(
            st.text(CHARACTERS, min_size=1).map(lambda s: "a" + s.replace("\n", "")), min_size=1
        ),
        min_size=1,
        max_size=4,
    ),
    st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), NEWLINES, st.booleans()),
)
def test_any_plain_text_comes_back_unchanged(paragraphs, way):
    text = "\n \n\n".join(map("\n".join, paragraphs)) + "\n"
    expected = {
        "file": [text],
        "paragraph": list(map("\n".join, paragraphs)),
        "line": [line for lines in paragraphs for line in lines],
    }
    for split, texts in expected.items():
        assert read("a.txt", saved(text, *way), text_split=split) == [(None, t) for t in texts]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café"),
        ("cp1252", "It\u2019s “fine” \u2013 £20 or 25€…"),
        ("cp1252", "Où est le café? Près de la gare"),
        ("cp1252", "São Paulo não é ação"),
        ("cp1252", "Blåbærsyltetøy på brød"),
        ("cp1252", "Crème for Børge and Señor Müller at 25°C"),
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1250", "Děkuji a přeji hezký večer"),
        ("cp1251", "Привет! Как дела?"),
        ("cp1253", "Καλημέρα τι κάνεις"),
        ("cp1254", "Günayd\u0131n! Teşekkür ederim çok sağ ol"),
        ("cp1255", "שלום עולם מה שלומך"),
        ("cp932", "こんにちは、世界。今日はいい天気ですね"),
        ("gbk", "你好世界。今天天气很好。我们去公园"),
        ("cp949", "안녕하세요 세계 오늘 날씨가 좋네요"),
        ("mac_roman", "Größe und Übung für Äpfel"),
    ],
)
def test_a_code_page_is_guessed_and_reported_however_late_it_shows(encoding, text):
    content = "text\n" + f"{'plain ' * 2000}\n" * 10 + text
    records, tally = read_all("a.csv", content.encode(encoding))
    assert records[-1] == (None, text)
    (warning,) = tally.warnings()
    guess, word = re.search(r"\(a.csv\) as (\S+), which gives (\w+)", warning).groups()
    assert text.encode(guess) == text.encode(encoding) and word in text


@pytest.mark.parametrize(
    ("saved_as", "given"),
    [
        ("koi8-r", "KOI8-R"),
        ("iso2022_jp", "iso-2022-jp"),
        ("utf-16-be", "utf-16-be"),
        ("utf-16-be", "utf-16"),
        *((unicode, "cp1251") for unicode in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")),
    ],
)
def test_a_given_encoding_overrules_the_guess_but_not_unicode(saved_as, given, capsys):
    content = "text\nЯ".encode(saved_as)
    records, tally = read_all("a.csv", content, encoding=given)
    assert (records, tally.notes) == ([(None, "Я")], {})
    assert read_piped_prompts(content, encoding=given)[-1].text == "Я"
    assert capsys.readouterr().err == ""


def test_a_given_encoding_overrules_a_file_that_passes_for_damaged_utf8():
    content = "text\n目录\n中文\n".encode("gbk")
    assert "not valid UTF-8" in refusal("a.csv", content)
    assert read("a.csv", content, encoding="gbk") == [(None, "目录"), (None, "中文")]


@pytest.mark.parametrize("given", ["cp1252", "ascii", "iso2022_jp"])
def test_a_given_encoding_that_does_not_fit_is_refused_by_line(given):
    message = refusal("a.csv", b"text\nfine\n\x1b$B\x7f\x81\n", encoding=given)
    assert re.match(f"a.csv, line 3: the text is not valid {given.upper()}.*--encoding", message)


@pytest.mark.parametrize("name", ["cp9999", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match="--encoding must be the name of an encoding"):
        DataSettings(encoding=name)


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.csv", 'prompt,completion\n007,NA\n"1,5",{x}', [("007", "NA"), ("1,5", "{x}")]),
        ("a.csv", "prompt;completion;;\n1,5;a, b;;\n", [("1,5", "a, b")]),
        ("a.csv", "prompt, completion\nColour:, red\n", [("Colour:", " red")]),
        ("a.csv", '"prompt", "completion"\n"a", "b, c"\n', [("a", "b, c")]),
        ("a.csv", 'prompt,completion\n5" nail, "so" he said\n', [('5" nail', ' "so" he said')]),
        ("a.csv", 'text\nOne, text\n"Two\nlines"\n', [(None, "One, text"), (None, "Two\nlines")]),
        ("a.csv", "text,prompt,completion\nt,,\n,p,c\n", [(None, "t"), ("p", "c")]),
        (
            "a.tsv",
            'prompt\tcompletion\n"Hi," I said\t"a\nb\t"c"',
            [('"Hi," I said', '"a'), ("b", '"c"')],
        ),
        ("a.txt", "prompt\tcompletion\r\np\tc\r\n".encode("utf-16"), [("p", "c")]),
        ("a.csv", '"prompt", "completion"\n"a", "b"\n', [("a", "b")]),
        ("a.csv", 'prompt,completion\na, b\nc," ""d"", ""e"""', [("a", " b"), ("c", ' "d", "e"')]),
        ("a.csv", "```csv\ntext\na\n```\n", [(None, "a")]),
        ("a.md", "|prompt|completion|\n|-|-|", [(None, "|prompt|completion|\n|-|-|")]),
        ("a.txt", "Sound, text, image\n", [(None, "Sound, text, image\n")]),
        ("a.txt", '{"any": "JSON"} is text', [(None, '{"any": "JSON"} is text')]),
        ("a.txt", "A stray\0 zero in text", [(None, "A stray\0 zero in text")]),
        ("a.txt", GOOD, [(None, "fine")]),
        ("a.jsonl", '{"prompt": 1.50, "completion": true}', [("1.50", "true")]),
        ("a.jsonl", '{" Prompt ": "p", "completion": "c", "text": null}', [("p", "c")]),
        ("a.jsonl", f"\ufeff{GOOD}\ufeff{GOOD}", [(None, "fine")] * 2),
        ("a.json", '["a", "b"]', [(None, "a"), (None, "b")]),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', [(None, "a"), (None, "b")]),
        ("a.json", '{"prompt": ["a", "b"], "completion": [1, 2]}', [("a", "1"), ("b", "2")]),
        ("a.json", '{"x": {"text": "a"}, "y": {"text": "b"}}', [(None, "a"), (None, "b")]),
        (
            "a.parquet",
            as_parquet({"prompt": [7], "completion": pyarrow.array([0.1], "float32")}),
            [("7", "0.1")],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_cells_stay_the_text_that_was_typed(name, content, records):
    assert read(name, content) == records


def test_everything_that_is_passed_over_is_counted():
    header = "prompt,completion,label,id"
    content = f"Export,,\n\n{header}\na,b,x,1\n,,\nc,d,-,2\n{header}\ne,,x\n"
    records, tally = read_all("a.csv", content, skip_rows=["Label=-"])
    assert records == [("a", "b"), ("e", "")]
    assert tally.omissions() == (
        "1 line above a header, 1 repeated header, 2 empty rows, 1 row with Label=-"
    )
    short, empty = tally.warnings()
    assert "fewer cells than columns in 1 row (a.csv, line 8)" in short
    assert "(a.csv, line 8). --skip_rows 'completion='" in empty


def test_rows_with_a_null_or_missing_value_can_be_skipped():
    content = (
        '{"prompt": "a"}\n{"prompt": "b", "completion": null}\n{"prompt": "c", "completion": 0}'
    )
    records, tally = read_all("a.jsonl", content, skip_rows=["completion="])
    assert (records, tally[Event.SKIPPED_ROW]) == ([("c", "0")], 2)


def test_spaces_after_separators_are_reported_where_the_header_has_them_too():
    assert read_all("a.csv", "prompt, completion\na, b\n")[1][Event.SPACED_CELL] == 1
    assert not read_all("a.csv", "prompt,completion\na, b\n")[1].notes


@pytest.mark.parametrize(
    ("flags", "record"),
    [
        (QA, ("{answer} =>", " {0}")),
        ({"completion_format": "{{{ Question }}}\\n"}, (None, "{{answer}}\\n")),
        ({"prompt_format": "", "completion_format": "{a.b.1} {Gold Label}"}, ("", "y z")),
    ],
)
def test_formats_fill_in_columns_and_never_look_inside_cells(flags, record):
    entry = {"question": "{answer}", "answer": "{0}", "a": {"b": ["x", "y"]}, "gold_label": "z"}
    assert read("a.jsonl", json.dumps(entry), **flags) == [record]
    assert read("a.parquet", as_parquet({k: [v] for k, v in entry.items()}), **flags) == [record]


def test_one_format_leaves_the_other_side_to_its_usual_column():
    content = "prompt,completion\np,c\n"
    assert read("a.csv", content, prompt_format="Q: {prompt}") == [("Q: p", "c")]
    assert read("a.csv", content, completion_format=" {completion}") == [("p", " c")]
    assert read("a.csv", content, completion_format="{prompt}{completion}") == [(None, "pc")]


def test_recorded_formats_apply_only_where_they_fit_and_no_flag_is_given():
    recorded, table = Formats(*QA.values(), ("answer=-",)), "question,answer\nq,a\nr,-\n"
    assert read("a.csv", table, recorded) == [("q =>", " a")]
    assert read("a.csv", table, recorded, prompt_format="{question}?") == [("q?", " a")]
    assert read("a.csv", "prompt,completion\np,-\n", recorded) == [("p", "-")]
    assert read("a.txt", "A story", recorded) == [(None, "A story")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"prompt_format": "{question"}, "has a { that names no column, at character 1"),
        ({"completion_format": "a {}"}, "has a {} that names no column"),
        ({"prompt_format": "Q", "completion_format": "A"}, "name no column"),
        (
            {**QA, "prompt_format": "{query}"},
            'line 2: the columns are "question", "answer", but a record needs "query"',
        ),
        ({**QA, "skip_rows": ["label=-"]}, '--skip_rows needs the column "label"'),
        ({}, "as in --prompt_format '{question}'"),
    ],
)
def test_formats_that_do_not_fit_are_refused(flags, cause):
    assert cause in refusal("a.csv", "A title\nquestion,answer\nq,a\nr,text\n", **flags)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON near"),
        (b'{"text": "a",}', "not valid JSON near"),
        (b'"just text"', "is not a JSON object"),
        (b'{"question": "q", "answer": "a"}', 'the columns are "question", "answer"'),
        (b'{"prompt": "p", "completion": null}', "--skip_rows 'completion='"),
        (b'{"text": "t", "prompt": "p", "completion": "c"}', 'either "text", or'),
        (b'{"text": ["a"]}', "{text.0} takes one part"),
        (b'{"text": "a", "text": "b"}', '"text" appears twice'),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8, as the rest of the file is"),
        pytest.param(b'{"a": ' * 100_000, "nested more than 100", id="very deep"),
        pytest.param(b'{"text": "", "a": %b%b}' % (b"[" * 100, b"]" * 100), "nested", id="deep"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(line, cause):
    good = '{"text": "thé\ufffd"}\n'.encode()
    message = refusal("a.jsonl", good + b"\r\n" + line + b"\n" + good)
    assert message.startswith("a.jsonl, line 3: ")
    assert cause in message


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,b, and c", "has 3 cells"),
        ("the end of a cell", "has 1 cell"),
        ('a,"b', "never closed"),
        ('a,"b" said c', "followed by more text"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_columns(row, cause):
    message = refusal("a.csv", f'prompt,completion\n"two\nlines",x\n{row}\ny,z\n')
    assert message.startswith("a.csv, line 4: ")
    assert cause in message
    assert 'columns are "prompt", "completion"' in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK\x03\x04\xff", "Office file"),
        ("a.png", b"\x89PNG\0\0\0\0\0\rIHDR\0\0\0\0", "is not text"),
        ("a.csv", b"version https://git-lfs", "Git LFS"),
        ("a.parquet", b"PAR1\x15\x04\xff", "cannot be read as Parquet"),
        ("a.parquet", as_parquet({"x": [1]}), 'the columns are "x"'),
        ("a.parquet", as_parquet({"prompt": ["p"] * 2, "completion": ["c", None]}), "row 2"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "damaged gzip"),
        ("a.json", f"[{GOOD},", "never closed"),
        ("a.json", f'{{"train": [{GOOD}], "test": [{GOOD}]}}', 'each of "train", "test"'),
        ("a.csv", "Text,TEXT\na,b", '"text" appears twice'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_by_name(name, content, cause):
    assert re.match(f"{name}.*{cause}", refusal(name, content))


def test_records_at_the_limits_are_read_and_larger_ones_refused():
    assert read("a.jsonl", '{"text": "a", "b": %s}' % ("[" * 99 + "]" * 99)) == [(None, "a")]
    pair = "prompt,completion\na," + "b" * (PAIR_CHARACTERS - 1)
    assert len(read("a.csv", pair)) == 1
    assert "line 2: the prompt and completion have 4,000,001" in refusal("a.csv", pair + "b")
    huge = "a" * (RECORD_CHARACTERS + 1)
    for name, start in [("a.jsonl", GOOD + '{"text": "'), ("a.csv", "text\n")]:
        assert "line 2: a record has more than 32,000,000" in refusal(name, start + huge)
    assert "".join(part for _, part in read("a.txt", huge)) == huge


def test_a_folder_or_glob_gives_its_data_files_in_order(tmp_path):
    names = ["b.CSV", "a[1].jsonl.gz", "sub/c.txt", "README.md", "x.png", ".git/d.txt", "~$b.csv"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)

    def found(path, tally=None):
        return [os.path.relpath(f.name, tmp_path) for f in find_files(f"{tmp_path}/{path}", tally)]

    tally = Tally()
    assert found("", tally) == ["a[1].jsonl.gz", "b.CSV", "sub/c.txt"]
    assert tally[Event.OTHER_FILE] == 2
    assert found("a[1].jsonl.gz") == found("a*") == ["a[1].jsonl.gz"]
    assert found("*/*.txt") == ["sub/c.txt"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("no.jsonl", None, "There is no file"),
        ("*.jsonl", None, "No file matches"),
        ("", None, "holds no data file"),
        ("a.jsonl", "\ufeff\n \n", "is empty"),
        ("a.csv", "text\n", "is empty"),
        ("a.csv", "text\n-\n", "Skipped 1 row with text=-"),
    ],
)
def test_the_first_check_refuses_a_path_without_records(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(InputError, match=cause):
        check_data(str(tmp_path / name), DataOptions(skip_rows=("text=-",)))


@pytest.mark.parametrize(
    ("name", "content", "formats", "prompts"),
    [
        ("p", '{"prompt": "a", "text": "b"}\n{"text": "c"}', (), ["a", "c"]),
        ("p.txt", '\ufeff{"prompt": "a"}\r\n\r\n two \r\n', (), ['{"prompt": "a"}', " two "]),
        ("p", "[1] is\n{a: b}", (), ["[1] is", "{a: b}"]),
        ("p.txt", "a\nb", ("Q: {text}",), ["Q: a", "Q: b"]),
        ("p.txt", "a\nb", (None, "{mr} =>"), ["a", "b"]),
        ("p", "mr,ref\na,b", (None, "{mr} =>"), ["a =>"]),
        ("p.csv", "prompt;completion\na;b", (None, "{mr} =>"), ["a"]),
    ],
)
def test_prompts_come_from_any_format(tmp_path, name, content, formats, prompts):
    (tmp_path / name).write_bytes(content.encode())
    assert [prompt.text for prompt in read_prompts(str(tmp_path / name), *formats)] == prompts


def test_a_pipe_serves_for_prompts_but_not_for_data(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(InputError, match="is a pipe"):
        find_files(str(pipe))
    threading.Thread(target=pipe.write_text, args=[GOOD], daemon=True).start()
    assert read_prompts(str(pipe)) == [("fine", f"{pipe}, line 1")]
    assert read_piped_prompts(GOOD.encode("utf-16")) == [("fine", "standard input, line 1")]
    assert read_piped_prompts(b" \n") == []


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.jsonl"])
def test_a_run_among_the_data_is_not_data(tmp_path, pattern):
    (tmp_path / "run/model").mkdir(parents=True)
    for name in ("a.jsonl", "run/.podtune-run", "run/metrics.jsonl", "run/model/merges.txt"):
        (tmp_path / name).touch()
    assert [file.name for file in find_files(f"{tmp_path}/{pattern}")] == [f"{tmp_path}/a.jsonl"]
    assert len(find_files(f"{tmp_path}/run/*.jsonl")) == 1


def test_a_recorded_skip_of_empty_cells_spares_files_without_that_column():
    recorded = Formats(skip_rows=("checked=",))
    assert read("a.csv", "text,checked\na,yes\nb,\n", recorded) == [(None, "a")]
    assert read("a.csv", "prompt,completion\np,c\n", recorded) == [("p", "c")]
    assert read("a.txt", "A story", recorded) == [(None, "A story")]


def test_stray_quotes_cannot_join_the_rows_of_a_tsv_in_silence():
    _, tally = read_all("a.tsv", 'prompt\tcompletion\n"Wait\ta\nfor me"\tb\nc\td\n')
    assert "(a.tsv, line 2), a quoted cell holds both" in "".join(tally.warnings())
    assert not read_all("a.tsv", 'prompt\tcompletion\n"Wait\nfor me"\tb\n')[1].notes


def test_the_end_mark_that_windows_copy_adds_is_no_row():
    assert read("a.csv", "prompt,completion\r\np,c\r\n\x1a") == [("p", "c")]
    assert read("a.txt", "a\r\n\x1a", text_split="line") == [(None, "a")]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_note_beside_a_spreadsheets_table_is_left_out_with_a_warning(separator):
    rows = [("prompt", "completion", "", ""), ("p", "c", "", ""), ("q", 'a "d"', "", "check")]
    records, tally = read_all("a.csv", as_table(rows, delimiter=separator))
    assert records == [("p", "c"), ("q", 'a "d"')]
    assert "1 row (a.csv, line 3), a cell after the last" in "".join(tally.warnings())
    spilt = as_table([*rows, ("r", "one", " two", "", "")], delimiter=separator)
    assert "line 4" in refusal("a.csv", spilt)
