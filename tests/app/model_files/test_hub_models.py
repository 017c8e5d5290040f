"""The real Hub client against a small Hub of our own, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import tiny_models
from peft_reference import edit_options, make_adapter
from torch.testing import assert_close

from podtune.errors import InputError
from podtune.model_files.source import open_model

NAME = "someone/model"


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if not hub.reachable:
            return
        path = self.path.partition("?")[0]
        for revision, folder in hub.revisions.items():
            commit = digest(revision.encode())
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

    do_HEAD = do_GET

    def reply(self, status, content, headers=()):
        self.send_response(status)
        for name, value in dict(headers, ETag=digest(content)).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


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
