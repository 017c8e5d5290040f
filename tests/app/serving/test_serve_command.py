"""The flags of `podtune serve`, its socket, and its layouts."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import made_tokenizers
import psutil
import pytest
from running_servers import CHAT, COMPLETIONS, error_of, user

import podtune
from podtune.cli import main
from podtune.serving.listening import listen
from podtune.serving.spelling import Speller
from podtune.settings import ServeSettings, resolve


def test_by_default_only_this_machine_can_connect(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert ServeSettings(model="m").port == 8000


@pytest.fixture
def asked(monkeypatch):
    """Notes each address to listen on, and listens on loopback instead."""
    addresses, create = [], socket.create_server

    def create_server(address, family):
        addresses.append(address[:2])
        return create(("127.0.0.1", 0))

    monkeypatch.setattr(socket, "create_server", create_server)
    return addresses


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize(
    ("host", "is_open"), [("0.0.0.0", True), ("::", True), ("127.0.0.2", False), ("::1", False)]
)
def test_a_network_without_a_key_gets_a_warning(asked, capsys, host, is_open, has_key):
    listen(host, 8001, has_key).close()
    assert asked == [(host, 8001)]
    assert ("open to a network" in capsys.readouterr().err) == (is_open and not has_key)


@pytest.mark.parametrize(
    ("flags", "variable", "warns"), [([], "", True), ([], "k", False), (["--api_key=k"], "", False)]
)
def test_the_key_comes_from_the_flag_or_the_environment(
    asked, capsys, monkeypatch, flags, variable, warns
):
    monkeypatch.setenv("PODTUNE_API_KEY", variable)
    assert main(["serve", "--model=tiny", "--host=0.0.0.0", "--max_context=999", *flags]) == 2
    assert asked == [("0.0.0.0", 8000)]
    assert ("open to a network" in capsys.readouterr().err) == warns


def test_a_port_that_is_taken_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model=tiny", f"--port={port}"]) == 2
    assert f"--port {port}: Address already in use." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--port=65536", "from 0 to 65535"),
        ("--host=", "--host must be an address"),
        ("--host=a..b", "No such host"),  # It cannot be encoded, so nothing is looked up.
        ("--api_key=", "--api_key must be text"),
    ],
)
def test_a_bad_flag_is_named(capsys, flag, said):
    assert main(["serve", "--model=tiny", flag]) == 2
    assert said in capsys.readouterr().err


def test_a_broken_template_is_refused_at_the_start(capsys, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}{{ raise_exception('broken') }}")
    assert main(["serve", "--model=tiny", "--port=0", f"--chat_template={tmp_path}/t.jinja"]) == 2
    assert "broken" in capsys.readouterr().err


def test_a_missing_library_names_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--model=tiny"]) == 2
    assert 'pip install ".[serve]"' in capsys.readouterr().err


def test_a_config_file_may_hold_the_servers_flags(tmp_path):
    (tmp_path / "my.yaml").write_text("model: tiny\nport: 9000\nmax_queue: 3")
    settings = resolve(ServeSettings, tmp_path / "my.yaml", max_queue="4")
    assert (settings.port, settings.max_queue) == (9000, 4)


@pytest.mark.parametrize("kind", made_tokenizers.KINDS)
def test_the_bytes_of_tokens_join_to_their_text(kind):
    tokenizer, text = made_tokenizers.tokenizer(kind), "We walked 😀 to the café</s>"
    pieces = map(Speller(tokenizer).bytes_of, tokenizer.encode(text))
    assert b"".join(pieces).decode() == " " * (kind != "bytes") + text


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tp=2", "--dp=2 --draft=ngram"])
def test_several_processes_answer_as_one_does(start, server, folder, layout):
    """They are started as torchrun does it. Its own store would listen on every interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    env.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    flags = "--model", folder, *layout.split()
    second = start(*flags, env={**env, "RANK": "1", "LOCAL_RANK": "1"}, waits=False)
    split = start(*flags, "--api_key=k", key="k", env={**env, "RANK": "0", "LOCAL_RANK": "0"})
    bodies = [
        {"temperature": 0, "max_tokens": 40},
        {"seed": 3, "logit_bias": {"97": 4}, "stop": ["zz"]},
        {"seed": 4, "regex": "[a-f]{9}"},
    ] * 3
    leaving = split.send(COMPLETIONS, {"prompt": "Hi", "max_tokens": 500, "min_tokens": 500})
    error_of(split.ask(COMPLETIONS, {"prompt": [999]}), 400)
    with ThreadPoolExecutor(4) as clients:
        texts = clients.map(lambda body: split.text("Hello", **body), bodies)
        leaving.close()
    assert list(texts) == [server.text("Hello", **body) for body in bodies]
    assert split.text("Hi", min_tokens=16) != split.text("Hi", min_tokens=16)
    split.wait_for(free_slots=8)
    second.process.send_signal(signal.SIGTERM)
    assert split.process.wait() == second.process.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_quantised_encoder_decoder_completes_but_does_not_chat_or_score(start):
    server = start("--model", "tiny-seq2seq", "--quantize", "int8")
    with podtune.load("tiny-seq2seq", quantize="int8", device="cpu", precision="float32") as model:
        (expected,) = model.generate("Hello", max_new_tokens=16)
    error_of(server.ask(CHAT, {"messages": [user("Hi")]}), 400)
    error_of(server.ask(COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": 1}), 400)
    assert server.text("Hello", temperature=0) == expected.text
