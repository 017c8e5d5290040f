"""The real Hub client against a small Hub of our own, on loopback, with data sets."""

import json
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
from loopback_hub import HubHandler, digest

import podtune
from podtune.data.files import find_files
from podtune.data.records import DataOptions, reader_for
from podtune.data.tally import Tally

NAME = "someone/sums"
CARD = """---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: ["a/*.jsonl", "extra.jsonl"]}
  - {split: held_out, path: "b/**"}
- config_name: hard
  data_files: "**/y.jsonl"
- config_name: folder
  data_dir: c
---
"""
LISTED = ["a/x.jsonl", "a/y.jsonl", "a/deep/z.jsonl", "a/.hidden.jsonl", "b/deep/y.jsonl"]
LISTED += ["extra.jsonl", "c/train.jsonl", "c/test.jsonl", "c/test.py"]
SHARDS = [f"data/train-0000{n}-of-00002.jsonl" for n in (0, 1)] + ["data/test-00000-of-00001.jsonl"]


def files(names, card="# Sums"):
    """Each data file has one record, whose text is its name."""
    made = {name: json.dumps({"text": name}).encode() for name in names}
    return {**made, "README.md": card.encode(), ".gitattributes": b"*.bin lfs"}


class Handler(HubHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requested.append(path)
        if not hub.reachable:
            return
        if hub.refused and hub.refused in path:
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        for revision, content in hub.revisions.items():
            commit, info = digest(repr(content).encode()), f"/api/datasets/{NAME}"
            names = [f"{info}/revision/{at}" for at in (revision, commit)]
            if path in names or (path, revision) == (info, "main"):
                siblings = [{"rfilename": name} for name in content]
                found = {"id": NAME, "sha": commit, "siblings": siblings}
                return self.reply(200, json.dumps(found).encode())
            name = path.removeprefix(f"/datasets/{NAME}/resolve/{commit}/")
            if name in content:
                return self.reply(200, content[name], {"X-Repo-Commit": commit})
        self.reply(
            404, b"", {"X-Error-Code": "RevisionNotFound" if NAME in path else "RepoNotFound"}
        )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions = {"main": files(SHARDS), "listed": files(LISTED, CARD)}
        server.revisions["twice"] = files(["all.csv", "all.jsonl", "config.json"])
        server.reachable, server.refused, server.requested = True, None, []
        client = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        for name in ("dataset_info", "hf_hub_download"):
            monkeypatch.setattr(huggingface_hub, name, getattr(client, name))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def read(name):
    reader = reader_for(DataOptions())
    return [record.completion for file in find_files(name, Tally()) for record in reader.read(file)]


@pytest.mark.parametrize(
    ("revision", "subset", "split"),
    [
        ("main", None, "train"),
        ("main", None, "test"),
        ("twice", None, "train"),
        ("listed", None, "train"),
        ("listed", "easy", "held_out"),
        ("listed", "hard", "train"),
        ("listed", "folder", "test"),
    ],
)
def test_a_split_has_the_files_that_datasets_finds(
    hub, tmp_path, monkeypatch, revision, subset, split
):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # That is a request.
    for name, content in hub.revisions[revision].items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    local = datasets.load_dataset(str(tmp_path / "copy"), subset, split=split, cache_dir="built")
    found = read(f"{NAME}{f'/{subset}' if subset else ''}@{revision}:{split}")
    assert found == list(local["text"])
    fetched = {path.split("/", 6)[6] for path in hub.requested if "/resolve/" in path}
    assert fetched == {"README.md", *found}


def test_the_cache_serves_only_a_whole_split(hub, capsys):
    assert read(f"{NAME}:test") == SHARDS[2:]
    hub.refused = SHARDS[1]
    with pytest.raises(podtune.InputError, match=f"{NAME} is gated"):
        read(f"{NAME}:train")
    hub.reachable = False
    assert read(f"{NAME}:test") == SHARDS[2:]
    assert "from the cache" in capsys.readouterr().err
    with pytest.raises(
        podtune.InputError, match="no file or folder, and the Hub cannot be reached"
    ):
        read(f"{NAME}:train")


def test_a_run_resumes_on_the_commit_that_it_began_with(hub):
    data = {"data": f"{NAME}:train", "eval_data": f"{NAME}:test", "sequence_length": 64}
    first = podtune.finetune(model="tiny", output="run", steps=1, **data)
    hub.revisions = {"old": hub.revisions["main"], "main": files(["train.jsonl", "test.jsonl"])}
    with pytest.raises(podtune.InputError, match="holds other examples"):
        podtune.finetune(model="tiny", output="run", steps=2, resume=True, **data)
    assert podtune.finetune("run/settings.yaml", steps=2, resume=True).steps == 2
    assert read(first.settings.data) == SHARDS[:2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{NAME}:dev", f"the splits are test, train. Name one, as in {NAME}:test"),
        (f"{NAME}/other@listed:train", "has the subsets easy, hard, folder"),
        (f"{NAME}@v9:train", "no such revision"),
        ("someone/else:train", "no such data set.*HF_TOKEN"),
        (f"{NAME}:train[:10]", "--max_examples"),
        (f"{NAME}@script:train", "runs no loading script"),
        (f"{NAME}@odd:train", "does not list its files in the usual way"),
        (f"{NAME}@bad:train", f"^{NAME}/train.jsonl, line 2: not valid JSON"),
    ],
)
def test_refusals(hub, name, message):
    hub.revisions["script"] = files(["sums.py"])
    hub.revisions["odd"] = files(SHARDS, "---\nconfigs: [easy]\n---\n")
    hub.revisions["bad"] = {"train.jsonl": b'{"text": "a"}\n{"text": }'}
    with pytest.raises(podtune.InputError, match=message):
        read(name)


def test_a_path_never_goes_to_the_hub(hub, tmp_path):
    (tmp_path / "notes:old").write_text("Mine.")
    assert read("notes:old") == ["Mine."]
    for path, ending in [
        ("dta/a.csv", "path"),
        ("a/10:30.csv", "path"),
        (NAME, f"as in {NAME}:train"),
    ]:
        with pytest.raises(podtune.InputError, match=rf"no file or folder {path}\..* {ending}\.$"):
            read(path)
    assert hub.requested == []
