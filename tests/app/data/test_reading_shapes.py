"""Reading YAML, pandas' shapes of JSON and Arrow's types, and advice for unknown columns."""

import io
import json
import re
import shlex
import shutil

import pyarrow
import pytest
from test_reading_sheets import SAMPLES
from test_records import as_parquet, read, read_all, refusal

PAIRS = [("a", "no"), ("b", "1.50")]


@pytest.mark.parametrize(
    "content",
    [
        "# Pairs\n- prompt: a\n  completion: no\n\n- Prompt: 'b'\n  completion: 1.50\n",
        "version: 1\nexamples:\n  - {prompt: a, completion: no}\n  - {prompt: b, completion: 1.50}",
        "---\nprompt: a\ncompletion: no\n---\nprompt: |-\n  b\ncompletion: 1.50\n---\n",
        "- &first {prompt: a, completion: no}\n- <<: [{prompt: b}, *first]\n  completion: 1.50",
        "prompt: [a, b]\ncompletion: [no, 1.50]",
    ],
)
def test_yaml_gives_records_whose_cells_are_as_typed(content):
    assert read("pairs.yaml", content) == PAIRS
    assert read("pairs.yml", content.replace("\n", "\r\n").encode("utf-16")) == PAIRS
    assert not read_all("pairs.yaml", content)[1].warnings()


@pytest.mark.parametrize(
    "content",
    [
        "name: Build\ntext: Hello\n",
        "messages:\n  - Hello\n",
        "- question: q\n  answer: a\n",
        "{{ template }}: [",
    ],
)
def test_other_yaml_stays_a_text_with_a_warning(content):
    records, tally = read_all("a.yaml", content)
    assert records == [(None, content)]
    assert "(a.yaml) is read as plain text" in tally.warnings()[0]


def test_a_cache_hit_warns_of_yaml_text_and_of_other_sheets_too(prepared, tmp_path):
    (tmp_path / "a.yaml").write_text("name: Build")
    shutil.copy(SAMPLES / "quiz.xlsx", tmp_path)
    built, cached = prepared(tmp_path), prepared(tmp_path)
    assert cached.from_cache and cached.tally.warnings() == built.tally.warnings()
    sheets, yaml, *_ = cached.tally.warnings()
    assert '"Notes"' in sheets and "is read as plain text" in yaml


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("- prompt: Q: why?\n  completion: a", "line 1: not valid YAML"),
        ("- text: a\n- text: b\n- text: c\n- text: 'd", "line 4: not valid YAML"),
        ("- text: a\n- prompt: p\n  completion:", 'line 2: "completion" has no value'),
        ("- messages:\n  - content: a\n  - role: ai", 'message 1 has no "role"'),
        ("```yaml\n- text: a\n```", "line 1: this is a fence of Markdown"),
        ("- prompt:\xa0p\n  completion: c", "line 1: this has a no-break space"),
        ("- text: a\n  text: b", '"text" appears twice'),
        ("- text: a\n- b", 'line 2: "b" is not a mapping'),
        ("- text: a\n- &a [*a]", "refers to itself"),
        ("- text: \x07", "control characters"),
    ],
)
def test_a_bad_list_in_yaml_is_refused(content, cause):
    assert cause in refusal("a.yaml", content)


@pytest.mark.parametrize(
    "content",
    [
        '{"columns":["prompt","completion"],"index":[0,1],"data":[["a","no"],["b",1.50]]}',
        '{"columns":["prompt","completion"],"data":[["a","no"],["b",1.50]]}',
        '{"index": [0, 1], "columns": ["prompt", "completion"], "data": [["a", "no"], ["b", 1.50]],'
        ' "index_names": [null], "column_names": [null]}',
        '{"schema":{"fields":[{"name":"index"}]},"data":[{"index":0,"prompt":"a","completion":"no"}'
        ',{"index":1,"prompt":"b","completion":1.50}]}',
        '{"prompt":{"q1":"a","q2":"b"},"completion":{"q1":"no","q2":1.50}}',
        '[["prompt","completion"],["a","no"],["b",1.50]]',
    ],
    ids=["split", "split with no index", "tight", "table", "columns by name", "header"],
)
def test_pandas_orients_give_the_same_records(content):
    assert read("a.json", content) == PAIRS


def test_the_neighbours_of_those_orients():
    assert read("a.json", '{"name":null,"index":[0],"data":["a"]}') == [(None, "a")]
    assert "a list with no header" in refusal("a.json", '[["a","no"],["b",1.5]]')
    assert "record 2: the row does not" in refusal("a.json", '{"columns":["text"],"data":[[1],[]]}')
    one = '{"q": {"en": "a", "fr": "b"}, "r": {"en": "c", "fr": "d"}}'
    assert read("a.json", one, completion_format="{q.en}{r.fr}") == [(None, "ad")]


MOMENT = 1_700_000_000 * 10**9


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (pyarrow.timestamp("ns"), MOMENT + 123456789, "2023-11-14 22:13:20.123456789"),
        (pyarrow.timestamp("ns"), -1, "1969-12-31 23:59:59.999999999"),
        (pyarrow.timestamp("ns", "+05:30"), MOMENT + 1, "2023-11-15 03:43:20.000000001+05:30"),
        (pyarrow.time64("ns"), 3600 * 10**9 + 1001, "01:00:00.000001001"),
        (pyarrow.duration("ns"), 90_000 * 10**9 + 1, "1 day, 1:00:00.000000001"),
    ],
    ids=str,
)
def test_nanoseconds_are_kept_wherever_they_lie(kind, value, text):
    times = pyarrow.array([value, 0], "int64").view(kind)
    columns = {
        "flat": times,
        "list": pyarrow.ListArray.from_arrays([0, 1, 2], times),
        "struct": pyarrow.StructArray.from_arrays([times], ["at"]),
        "map": pyarrow.MapArray.from_arrays([0, 1, 2], ["a", "b"], times),
    }
    flags = {"completion_format": "{flat}|{list.0}|{struct.at}|{map.0.1}"}
    # A value that Python can hold is spelt as Python does, even where pandas is installed.
    micro = (
        pyarrow.timestamp("us", kind.tz) if hasattr(kind, "tz") else str(kind).replace("ns", "us")
    )
    whole = str(times[1:].cast(micro)[0].as_py())
    expected = [(None, "|".join([each] * 4)) for each in (text, whole)]
    assert read("a.parquet", as_parquet(columns), **flags) == expected


def test_a_date_beyond_the_calendar_is_refused():
    content = as_parquet({"text": pyarrow.array([2**62], pyarrow.timestamp("us"))})
    assert "a.parquet cannot be read as Parquet" in refusal("a.parquet", content)


@pytest.mark.parametrize("new", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_arrow_is_read_as_a_file_or_a_stream(new):
    texts = [str(number) for number in range(700)]
    table, content = pyarrow.table({"id": texts, "Text": texts}), io.BytesIO()
    with new(content, table.schema) as writer:
        writer.write_table(table, 400)
    assert read("a.arrow", content.getvalue()) == [(None, text) for text in texts]
    assert "cannot be read as Arrow" in refusal("a.arrow", content.getvalue()[:-900])


@pytest.mark.parametrize(
    ("row", "record"),
    [
        ({"id": "7", "mr": "m", "ref": "r"}, ("m", " r")),
        ({"output": "o", "input": "i", "instruction": "s"}, ("s i", " o")),
        ({"label": "l", "text": "t"}, ("t", " l")),
        ({"translation": {"de": "d", "en": "e"}}, ("d", " e")),
        ({"question": "q", "answers": {"text": ["a"]}}, ("q", " a")),
        ({"User's words": "u", "Bot": "b"}, ("u", " b")),
        ({"Unnamed: 0": "0", "body": "b"}, (None, "b")),
        ({"n": "1", "chosen": [{"role": r, "content": "c"} for r in ("user", "ai")]}, (None, "")),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_the_formats_that_an_error_suggests_work(name, row, record):
    content = json.dumps({"data": [row]})
    if name == "a.parquet":
        content = as_parquet({column: [value] for column, value in row.items()})
    message = refusal(name, content, prompt_format="{mistyped}" if "text" in row else None)
    advice = re.split("as in |These fit: |. A table", message)[1]
    words = shlex.split(advice.rstrip("."))
    flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2])}
    assert read(name, content, **flags) == [record]
