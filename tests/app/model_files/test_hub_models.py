"""The real Hub client against a small Hub of our own, on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import tiny_models
from loopback_hub import HubHandler, digest
from peft_reference import edit_options, make_adapter
from torch.testing import assert_close

from podtune.errors import InputError, RunError
from podtune.model_files.source import open_model

NAME = "someone/model"


class Handler(HubHandler):
    def do_GET(self):
        hub = self.server
        if not hub.reachable:
            return
        path = self.path.partition("?")[0]
        if hub.refusal and hub.refused in path:
            return self.reply(hub.refusal, b"")
        for revision, folder in hub.revisions.items():
            commit = digest(revision.encode() + hub.edits)
            info_paths = [f"/api/models/{NAME}/revision/{revision}"]
            if path in info_paths or (path, revision) == (f"/api/models/{NAME}", "main"):
                siblings = [{"rfilename": file.name} for file in folder.iterdir()]
                info = {"id": NAME, "sha": commit, "siblings": siblings}
                return self.reply(200, json.dumps(info).encode())
            for file in folder.iterdir():
                if path in (f"/{NAME}/resolve/{at}/{file.name}" for at in (revision, commit)):
                    hub.requested.add(file.name)
                    return self.reply(200, file.read_bytes(), {"X-Repo-Commit": commit})
        fault = "RevisionNotFound" if NAME in path else "RepoNotFound"
        self.reply(404, b"", {"X-Error-Code": fault})


@pytest.fixture
def hub(copy_model, tmp_path, monkeypatch):
    main = copy_model("gptj")
    (main / "pytorch_model.bin").write_text("A second format, which is not needed.")
    sharded = tmp_path / "sharded"
    tiny_models.build("gptj", seed=1).save_pretrained(sharded, max_shard_size="50KB")
    tiny_models.tokenizer().save_pretrained(sharded)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions = {"main": main, "sharded": sharded}
        server.reachable, server.requested = True, set()
        server.refusal, server.refused, server.edits = None, "", b""
        client = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", client.model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", client.hf_hub_download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def parameters(seed):
    return dict(tiny_models.build("gptj", seed).named_parameters())


def test_only_what_is_needed_is_downloaded(hub, read_model):
    open_model(NAME)
    assert "model.safetensors" not in hub.requested
    assert_close(read_model(NAME), parameters(0), rtol=0, atol=0)
    assert "pytorch_model.bin" not in hub.requested


def test_a_sharded_revision_then_its_cache_with_no_network(hub, read_model):
    assert_close(read_model(NAME, "sharded"), parameters(1), rtol=0, atol=0)
    hub.reachable = False
    assert_close(read_model(NAME, "sharded"), parameters(1), rtol=0, atol=0)


def test_no_network_and_nothing_cached(hub):
    hub.reachable = False
    with pytest.raises(InputError, match=f"{NAME} .*Hub cannot be reached"):
        open_model(NAME)


def test_no_network_and_no_weights_cached(hub, read_model):
    open_model(NAME)
    hub.reachable = False
    with pytest.raises(InputError, match=r"Hub cannot be reached.*no weights"):
        read_model(NAME)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_the_cache_serves_whatever_the_hub_answers(hub, read_model, capsys, status):
    read_model(NAME)
    hub.refusal = status
    assert_close(read_model(NAME), parameters(0), rtol=0, atol=0)
    assert f"Warning: The Hub answers {status} for {NAME}" in capsys.readouterr().err


def test_the_cache_serves_when_a_newer_commit_is_listed_but_refused(hub, read_model):
    read_model(NAME)
    hub.refusal, hub.refused, hub.edits = 401, "/resolve/", b"newer"
    assert_close(read_model(NAME), parameters(0), rtol=0, atol=0)
    assert open_model(NAME).reference == (NAME, digest(b"main"))


@pytest.mark.parametrize(
    "status, message",
    [(429, "too many requests.*Try again later"), (503, "503.*Try again later"), (401, "HF_TOKEN")],
)
def test_an_answer_that_the_cache_cannot_make_up_for(hub, read_model, status, message):
    hub.refusal = status
    with pytest.raises(InputError, match=message):
        open_model(NAME)
    hub.refusal = None
    open_model(NAME)
    hub.refusal = status
    with pytest.raises(InputError, match=message) as caught:
        read_model(NAME)
    assert "no weights" in str(caught.value)


def test_too_many_requests_for_a_file(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client tries again, for a while.
    hub.refusal, hub.refused = 429, "/resolve/"
    with pytest.raises(RunError, match=r"config\.json .*too many requests.*Try again later\.$"):
        open_model(NAME)


def test_a_download_that_cannot_be_stored(hub, tmp_path):
    (tmp_path / "cache").write_text("A file, in the folder's place.")
    with pytest.raises(RunError, match=r"cache cannot be used .*Not a directory.*Set HF_HOME"):
        open_model(NAME)


@pytest.mark.slow
@pytest.mark.parametrize("home", ["none", "unwritable", "unwritable, with the file"])
def test_a_user_with_no_home_to_write_in(hub, tmp_path, home):
    """Under another id in a user namespace, even root must obey a folder's permissions."""
    program = f"""
import podtune
from podtune.model_files.repository import open_repository
try:
    print(open_repository("--model", {NAME!r}).read_json("config.json")["model_type"])
except (podtune.InputError, podtune.RunError) as error:
    print(error)
"""
    folder = tmp_path / "home"
    folder.mkdir()
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": Path(__file__).parents[3]}
    env["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    env.update({} if home == "none" else {"HOME": folder})
    if home.endswith("file"):
        huggingface_hub.hf_hub_download(
            NAME, "config.json", cache_dir=folder / ".cache/huggingface/hub"
        )
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    words = ["unshare", "--map-user=54321", sys.executable, "-c", program]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ("gptj" if home.endswith("file") else "Set HF_HOME") in done.stdout, done
    assert (done.stderr, (tmp_path / "~").exists()) == ("", False)


def test_unknown_names(hub):
    with pytest.raises(InputError, match="--model someone/else is neither a folder nor a model"):
        open_model("someone/else")
    with pytest.raises(InputError, match="--tokenizer someone/else is neither"):
        open_model(NAME, tokenizer="someone/else")
    with pytest.raises(InputError, match="no revision float8"):
        open_model(NAME, "float8")


def test_an_adapter_and_its_base_at_their_own_revisions(hub, read_model, tmp_path):
    folder = hub.revisions["adapter"] = tmp_path / "adapter"
    merged = make_adapter(hub.revisions["sharded"], folder).merge_and_unload()
    edit_options(folder, base_model_name_or_path=NAME, revision="sharded")
    expected = dict(merged.named_parameters())
    assert_close(read_model(NAME, "adapter"), expected)
    edit_options(folder, revision="main")
    assert_close(read_model(folder, "sharded"), expected)
    pinned = (NAME, digest(b"sharded"))
    assert open_model(NAME, "adapter").reference == pinned

    hub.reachable = False
    assert open_model(NAME, "adapter").reference == pinned
    assert_close(read_model(*pinned), parameters(1))
