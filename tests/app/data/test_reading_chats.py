"""Reading conversations, in each spelling and each format."""

import json

import numpy as np
import pyarrow
import pytest
import yaml
from test_records import as_parquet, as_table, read, refusal

from podtune.data.columns import Formats
from podtune.data.files import DataFile
from podtune.data.messages import Chat, to_chat
from podtune.data.records import PAIR_CHARACTERS, DataOptions, read_piped_prompts, reader_for
from podtune.errors import InputError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": 'It\'s "} {", array(é)\n\\?'}
ANSWER = {"role": "assistant", "content": "Yes, dtype=object)"}
TURNS = [SYSTEM, USER, ANSWER, USER, ANSWER]
SHARE_GPT = [
    {"from": name, "value": turn["content"]}
    for name, turn in zip(("system", "human", "gpt", "User", "chatgpt"), TURNS)
]
PARTS = [
    {
        "role": turn["role"].replace("system", "developer"),
        "content": [{"type": "text", "text": turn["content"][cut]} for cut in np.s_[:2, 2:]],
    }
    for turn in TURNS
]


def chats(name, content, recorded=None, **flags):
    reader = reader_for(DataOptions(**flags), recorded or Formats())
    file = DataFile(name, content.encode() if isinstance(content, str) else content)
    records = list(reader.read(file))
    assert all(record[:2] == (None, "") for record in records)
    return [record.chat for record in records]


def as_numpy(value):
    """Return lists as pandas holds those of a Parquet file."""
    if isinstance(value, dict):
        return {name: as_numpy(part) for name, part in value.items()}
    return np.array(list(map(as_numpy, value)), object) if isinstance(value, list) else value


def as_cells(spell):
    return lambda row: as_table([list(row), *[list(map(spell, row.values()))] * 2])


WRITERS = {
    "lines.jsonl": lambda row: f"{json.dumps(row)}\n" * 2,
    "array.json": lambda row: json.dumps([row] * 2, indent=1),
    "wrapped.json": lambda row: json.dumps({"conversations": [row] * 2}),
    "columns.json": lambda row: json.dumps({k: {"0": v, "1": v} for k, v in row.items()}),
    "structs.parquet": lambda row: as_parquet({k: [v] * 2 for k, v in row.items()}),
    "json.csv": as_cells(json.dumps),
    "python.csv": as_cells(repr),
    "numpy.csv": as_cells(lambda value: str(as_numpy(value))),
    "strings.csv": as_cells(lambda value: str(as_numpy(list(map(json.dumps, value))))),
    "strings.parquet": lambda row: as_parquet(
        {name: [list(map(json.dumps, value))] * 2 for name, value in row.items()}
    ),
    "split.json": lambda row: json.dumps({"columns": [*row], "data": [[*row.values()]] * 2}),
    "list.yaml": lambda row: yaml.safe_dump([row] * 2),
    "unnamed": as_cells(json.dumps),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("row", "given"),
    [
        ({"messages": TURNS}, 0),
        ({"Conversations": SHARE_GPT}, 0),
        ({"messages": PARTS}, 0),
        ({"prompt": TURNS[:4], "completion": TURNS[4:]}, 4),
    ],
)
def test_each_spelling_gives_the_same_chat_in_each_format(name, row, given):
    assert chats(name, WRITERS[name](row)) == [Chat(tuple(TURNS), given)] * 2


@pytest.mark.parametrize(
    ("row", "flags", "given"),
    [
        ({"messages": json.dumps(TURNS)}, {}, 0),
        ({"prompt": "As in UltraChat", "messages": TURNS}, {}, 0),
        ({"system": SYSTEM["content"], "conversations": SHARE_GPT[1:]}, {}, 1),
        ({"system": "A repeat", "conversations": SHARE_GPT}, {}, 0),
        ({"prompt": TURNS[:4], "completion": ANSWER["content"]}, {}, 4),
        ({"chosen": TURNS}, {"completion_format": "{chosen}"}, 0),
        ({"messages": [SYSTEM, USER, {**ANSWER, "weight": 0}, USER, ANSWER]}, {}, 3),
        ({"messages": [{**turn, "tool_calls": None} for turn in TURNS]}, {}, 0),
    ],
)
def test_other_shapes_of_a_record(row, flags, given):
    expected = [Chat(tuple(TURNS), given)]
    assert chats("a.json", json.dumps(row), **flags) == expected
    assert chats("a.parquet", as_parquet({k: [v] for k, v in row.items()}), **flags) == expected


def test_rows_of_chats_can_be_skipped_by_flag_or_as_the_model_recorded():
    content = "".join(json.dumps({"messages": TURNS, "ok": ok}) + "\n" for ok in (True, False))
    assert len(chats("a.jsonl", content, skip_rows=["ok=false"])) == 1
    assert len(chats("a.jsonl", content, Formats(skip_rows=("ok=false",)))) == 1


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([USER, USER, ANSWER], "message 2 is out of order: its role is user"),
        ([ANSWER], "message 1 is out of order"),
        ([USER, ANSWER, SYSTEM], "message 3 is out of order"),
        ([USER, {**ANSWER, "role": "narrator"}], 'message 2 has the unknown role "narrator"'),
        ([USER, {**ANSWER, "role": "tool"}], 'the role "tool". Tools are not supported'),
        ([USER, {"role": "assistant", "tool_calls": [{}]}], '"tool_calls". Tools are not'),
        ([SYSTEM, USER], "has no answer"),
        ([], "has no answer"),
        ([USER, {**ANSWER, "content": None}], 'message 2 has no "content"'),
        ([USER, {**ANSWER, "content": {"a": "b"}}], "message 2 has content that is not text"),
        ([{**USER, "content": [{"type": "image"}]}], 'not text: a part of type "image"'),
        ([{**USER, "content": "\ud83d"}], "half of a character"),
        ([{"content": "a"}], 'message 1 has no "role"'),
        ([USER, ANSWER, USER, {**ANSWER, "weight": 0}], "message 4 has a weight of 0"),
        (["a", "b"], "message 1 is not an object"),
        (USER, "is not a list of messages"),
        ('[{"role": "user", "cont', "is not a list of messages"),
        ([USER, {**ANSWER, "content": "a" * PAIR_CHARACTERS}], "the messages have 4,000,0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_named_by_its_line(messages, cause):
    content = "\n".join(json.dumps({"messages": each}) for each in (TURNS, messages))
    message = refusal("a.jsonl", content)
    assert message.startswith("a.jsonl, line 2: ") and cause in message


def test_a_bare_list_of_messages_is_a_chat_only_within_a_list():
    assert chats("a.json", json.dumps([TURNS] * 2)) == [Chat(tuple(TURNS))] * 2
    assert "line 1: this is one message" in refusal("a.jsonl", f"{json.dumps(TURNS)}\n" * 2)


def test_content_that_is_stored_as_json_is_decoded():
    contents = [turn["content"] for turn in (*PARTS[:2], *TURNS[2:])]
    fields = {
        "role": pyarrow.array(turn["role"] for turn in TURNS),
        "content": pyarrow.array(map(json.dumps, contents)).cast(pyarrow.json_()),
    }
    turns = pyarrow.StructArray.from_arrays(fields.values(), list(fields))
    content = as_parquet({"messages": pyarrow.ListArray.from_arrays([0, len(TURNS)], turns)})
    assert chats("a.parquet", content) == [Chat(tuple(TURNS))]


def test_an_answer_within_the_prompt_is_none_to_learn():
    row = {"prompt": [USER, ANSWER], "completion": [USER]}
    assert "no answer" in refusal("a.jsonl", json.dumps(row))


CELL = json.dumps([USER])


@pytest.mark.parametrize(
    ("name", "content", "flags", "records"),
    [
        ("a.jsonl", json.dumps({"text": "t", "messages": TURNS}), {}, [(None, "t")]),
        ("a.csv", "messages,prompt,completion\nm,p,c", {}, [("p", "c")]),
        ("a.csv", "Conversations\nprompt,completion\np,c", {}, [("p", "c")]),
        ("a.txt", "messages,calls\n1,2", {}, [(None, "messages,calls\n1,2")]),
        ("a.txt", '{"messages": []}', {}, [(None, '{"messages": []}')]),
        ("a.json", '{"messages": [{"from": "Ann", "text": "a"}]}', {}, [(None, "a")]),
        ("a.csv", as_table([("prompt", "completion"), (CELL, "spam")]), {}, [(CELL, "spam")]),
        ("a.jsonl", json.dumps({"prompt": CELL, "completion": CELL}), {}, [(CELL, CELL)]),
        (
            "a.csv",
            as_table([("prompt", "completion"), (CELL, CELL)]),
            {"prompt_format": "{prompt}"},
            [(CELL, CELL)],
        ),
        (
            "a.jsonl",
            json.dumps({"messages": TURNS}),
            {"prompt_format": "{messages.0.role}", "completion_format": "{messages.1.role}"},
            [("system", "user")],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_text_and_formats_come_before_chats(name, content, flags, records):
    assert read(name, content, **flags) == records


@pytest.mark.parametrize("write", [WRITERS["lines.jsonl"], WRITERS["json.csv"]])
@pytest.mark.parametrize(
    "row",
    [{"messages": TURNS}, {"messages": TURNS[:4]}, {"prompt": TURNS[:4], "completion": TURNS[4:]}],
)
def test_a_prompt_ends_with_the_users_turn(write, row):
    prompts = read_piped_prompts(write(row).encode())
    assert [prompt.text for prompt in prompts] == [TURNS[:4]] * 2


def test_messages_from_python_are_checked_too():
    assert to_chat((SYSTEM, USER), "messages", needs_answer=False) == Chat((SYSTEM, USER))
    for value, cause in [([SYSTEM], "no message from the user"), ("Hi", "not a list"), (None, "")]:
        with pytest.raises(InputError, match=f"^messages: .*{cause}"):
            to_chat(value, "messages", needs_answer=False)
