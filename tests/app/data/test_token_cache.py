import errno
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models

from podtune.data import cache, corpus, json_rows, pieces, tables
from podtune.data.batches import Batches
from podtune.data.cache import Cache
from podtune.data.columns import Formats
from podtune.data.tally import Event
from podtune.errors import InputError

TABLE = "prompt,completion\nA prompt that is too long,yes\nb,no\n"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    return tmp_path / "a.csv"


@pytest.fixture
def run(prepared, tmp_path):
    return lambda *arguments, **flags: prepared(*arguments, scratch_dir=tmp_path, **flags)


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def test_the_same_content_under_another_name_is_not_tokenised_again(run, data, monkeypatch):
    first = run(data)
    monkeypatch.setattr(corpus, "tokenise", None)
    second = run(shutil.copy(data, data.with_name("b.csv")))
    assert (first.from_cache, second.from_cache) == (False, True)
    assert [each.tokens.tolist() for each in second] == [each.tokens.tolist() for each in first]
    assert str(second.tally.notes[Event.CUT_PROMPT].first).endswith("b.csv, line 2")


def test_whatever_changes_the_examples_changes_the_key(run, data):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(["yes"])
    changes = [
        {},
        {"length": 17},
        {"append_eos": False},
        {"prompt_format": "{prompt}:"},
        {"completion_format": " {completion}"},
        {"skip_rows": ["prompt=b"]},
        {"recorded": Formats("{prompt}?")},
        {"tokenizer": tokenizer},
    ]
    digests = {run(data, **change).digest for change in changes}
    stamp = data.stat()
    data.write_text(TABLE.replace("no", "on"))
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert len(digests | {run(data).digest}) == len(changes) + 1
    data.with_suffix(".txt").write_text("one\ntwo")
    assert [run(data.with_suffix(".txt"), text_split=s).records for s in ("file", "line")] == [1, 2]
    data.write_bytes(b"text\ncaf\xe9")
    assert run(data, encoding="cp1252").digest != run(data, encoding="cp1251").digest


def test_an_entry_in_an_earlier_layout_is_never_read(run, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_VERSION", 1)
        run(data)
    assert not run(data).from_cache


@pytest.mark.parametrize("name", ["tokens", "mask", "length", "group", "manifest"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: bytes(len(content)),
        # In the manifest, this byte is a digit of the digest.
        lambda content: content[:30] + (b"1" if content[30:31] == b"0" else b"0") + content[31:],
    ],
    ids=["cut", "zeroed", "one byte"],
)
def test_a_damaged_entry_is_built_again(run, data, tmp_path, name, damage):
    digest = run(data).digest
    (entry,) = entries(tmp_path / "tokens")
    (entry / name).write_bytes(damage((entry / name).read_bytes()))
    again = run(data)
    assert (again.from_cache, again.digest) == (False, digest)


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space"), InputError, "No space.*another --scratch_dir"),
        (None, InputError, "changed while it was read"),
    ],
)
def test_a_build_that_fails_leaves_nothing(run, data, monkeypatch, error, raised, message):
    def write(*arguments, write_pieces=corpus.write_pieces):
        result = write_pieces(*arguments)
        if error:
            raise error
        data.write_text(TABLE * 2)
        return result

    monkeypatch.setattr(corpus, "write_pieces", write)
    with pytest.raises(raised, match=message):
        run(data)
    assert not entries(data.parent / "tokens")


def write_one(folder):
    (folder / "file").write_text("content")
    return {}


def read_one(folder, _):
    return (folder / "file").read_text()


def test_two_that_want_one_entry_share_a_build_that_no_third_disturbs(tmp_path, monkeypatch):
    """Each opens the lock file itself, so threads contend as processes do."""
    is_building, is_waiting, builds = threading.Event(), threading.Event(), []
    monkeypatch.setattr(cache.stderr, "print", lambda _: is_waiting.set())

    def build(folder):
        builds.append(folder)
        is_building.set()
        assert is_waiting.wait(60)
        Cache(tmp_path).get("b" * 32, write_one, read_one)  # This trims the cache.
        return write_one(folder)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(Cache(tmp_path).get, "a" * 32, build, read_one)
        assert is_building.wait(60)
        second = pool.submit(Cache(tmp_path).get, "a" * 32, build, read_one)
    assert (first.result(), second.result(), len(builds)) == ("content", "content", 1)


def test_the_longest_unused_entries_and_those_of_killed_builds_go(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2 * cache._LEAST_BYTES)
    for name in (f"{'d' * 32}.x.partial", "mine"):
        (tmp_path / name).mkdir()
    for age, key in enumerate("ab"):
        Cache(tmp_path).get(key * 32, write_one, read_one)
        os.utime(tmp_path / (key * 32), (age, age))
    for key in "ac":
        Cache(tmp_path).get(key * 32, write_one, read_one)
    assert sorted(path.name for path in entries(tmp_path)) == ["a" * 32, "c" * 32, "mine"]


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_memory_hardly_grows_with_the_data(run, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(
        pieces, "_PORTION_CHARACTERS", 2**12
    )  # So that small files fill every buffer.
    monkeypatch.setattr(corpus, "_PIECES_AT_ONCE", 16)
    monkeypatch.setattr(json_rows, "_BLOCK", 2**12)
    monkeypatch.setattr(tables, "_LONGEST_START", 2**12)

    def peak(count):
        path = tmp_path / f"{count}.{suffix}"
        record = f'{{"text": "{"some words " * 100}"}}'
        path.write_text(
            f"[{','.join([record] * count)}]" if suffix == "json" else "a word " * 160 * count
        )
        tracemalloc.start()
        try:
            Batches(run(path, 128), batch_size=4, sequence_length=128, seed=0).at(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, large = peak(200), peak(700)
    assert large - small < 500_000  # Less than a byte for each further token.
