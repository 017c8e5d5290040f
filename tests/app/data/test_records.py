import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podtune.data.records import Record, read_prompts, read_records
from podtune.errors import InputError

CLEAN = '{"prompt": "Café?", "completion": " a\u2028b\x85c", "id": 7}\n{"text": "007\\n{x}"}\n'
RECORDS = [Record("Café?", " a\u2028b\x85c"), Record(None, "007\n{x}")]
GOOD = b'{"text": "fine"}\n'


def write(folder, content, name="data.jsonl"):
    (folder / name).write_bytes(content)
    return str(folder / name)


SAVED_AS = {
    "clean": CLEAN.encode(),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \t\n")).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "joined files": CLEAN.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "other case": CLEAN.replace('"prompt"', '" Prompt "').encode(),
    "null columns": CLEAN.replace('"id": 7', '"text": null').encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_give_the_same_records(tmp_path, way):
    assert read_records(write(tmp_path, SAVED_AS[way])) == RECORDS


@pytest.mark.parametrize("name", ["data.json", "data.txt", "data", "DATA.JSONL.GZ"])
def test_json_lines_are_read_under_any_name(tmp_path, name):
    assert read_records(write(tmp_path, CLEAN.encode(), name)) == RECORDS


@given(
    records=st.lists(st.builds(Record, st.none() | st.text(), st.text()), min_size=1),
    ensure_ascii=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_any_records_come_back_unchanged(
    tmp_path_factory, records, ensure_ascii, encoding, newline
):
    entries = [{"text": r.completion} if r.prompt is None else r._asdict() for r in records]
    text = newline.join(json.dumps(entry, ensure_ascii=ensure_ascii) for entry in entries)
    assert read_records(write(tmp_path_factory.mktemp("any"), text.encode(encoding))) == records


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON near"),
        (b'{"text": "a"}{"text": "b"}', "column 14"),
        (b'"just text"', "is not a JSON object"),
        (b'{"question": "q", "answer": "a"}', 'this has "question", "answer"'),
        (b'{"prompt": "p", "completion": null}', '"completion" (null)'),
        (b'{"text": "t", "prompt": "p", "completion": "c"}', 'either "text", or'),
        (b'{"prompt": "p", "completion": 4}', '"completion" must be a string in quotes, not 4'),
        (b'{"text": "a", "text": "b"}', '"text" appears twice'),
        (b'{"messages": [{"role": "user"}]}', 'chat records ("messages")'),
        (b'{"prompt": [{"role": "user"}], "completion": "c"}', "Chat messages"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "Save the file as UTF-8"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, cause):
    path = write(tmp_path, GOOD + b"\r\n" + line + b"\n" + GOOD)
    with pytest.raises(InputError) as error:
        read_records(path)
    assert str(error.value).startswith(f"{path}, line 3: ")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b"\xef\xbb\xbf\n \n", "is empty"),
        ("a.csv", b"prompt,completion\na,b\n", "is CSV"),
        ("a.tsv.gz", gzip.compress(b"text\tid\n"), "is TSV"),
        ("a.txt", b"Once upon a time\n", "is plain text"),
        ("a.json", b'[{"text": "a"}]', "is a JSON array"),
        ("a.json", b'{\n "text": "a"\n}', "is indented JSON"),
        ("a.parquet", b"PAR1\x15\x04\xff", "is Parquet"),
        ("a.xlsx", b"PK\x03\x04\xff", "spreadsheet"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-9], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        read_records(write(tmp_path, content, name))


@pytest.mark.parametrize(
    ("name", "cause"), [("", "is a folder"), ("no.jsonl", "No such"), ("*.jsonl", "not a pattern")]
)
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_records(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.jsonl", CLEAN, ["Café?", "007\n{x}"]),
        ("p", '{"prompt": "a", "text": "b"}', ["a"]),
        ("p.txt", '\ufeff{"prompt": "a"}\r\n\r\n two \r\n', ['{"prompt": "a"}', " two "]),
        ("p", "[1] is\n{a: b}", ["[1] is", "{a: b}"]),
    ],
)
def test_prompts_come_from_json_lines_or_plain_lines(tmp_path, name, content, prompts):
    assert read_prompts(write(tmp_path, content.encode(), name)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.jsonl", GOOD + b'{"question": "q"}', 'line 2: a record needs "prompt" or "text"'),
        ("p.csv", b"prompt\na\n", "is CSV"),
        ("p.txt", b"\n", "is empty"),
    ],
)
def test_unusable_prompts_are_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_prompts(write(tmp_path, content, name))
