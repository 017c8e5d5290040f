"""A server with one slot, whose model always gives the same answer."""

import json
import signal

import openai
import pytest
import tiny_models
import torch
from running_servers import (
    CHAT,
    COMPLETIONS,
    chunks_of,
    error_of,
    question,
    read,
    text_of,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ANSWER = "A😀é!"
SHORT = {"prompt": "\n", "temperature": 0}
LONG = {**SHORT, "max_tokens": 16000, "min_tokens": 16000}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model in which each token decides the next: a line break, `ANSWER`, and the end."""
    model = tiny_models.build("gptj", max_position_embeddings=16384)
    chain = [*f"\n{ANSWER}".encode(), tiny_models.EOS]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        for feature, (token, following) in enumerate(zip(chain, chain[1:])):
            model.transformer.wte.weight[token, feature] = 1
            model.lm_head.weight[following, feature] = 1
    return tiny_models.save(model, tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(start, scripted):
    return start("--model", scripted, "--batch_size", 1, "--max_queue", 1, "--host", "localhost")


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("stop", [None, "é!"])
def test_the_end_of_a_stream(server, route, stop):
    client, size = server.client, len(ANSWER.encode())
    create = (client.completions if route == COMPLETIONS else client.chat.completions).create
    for most in range(1, size + 3):
        body = {**question(route, "\n"), "model": "m", "temperature": 0}
        body.update(max_tokens=most, stop=stop)
        whole = create(**body).to_dict()
        ended = most >= size + (stop is None)
        expected = ANSWER.encode()[:most].decode(errors="replace").replace(stop or "\0", "")
        assert text_of(whole["choices"][0]) == expected
        assert whole["choices"][0]["finish_reason"] == ("stop" if ended else "length")
        whole = server.whole(route, **body)  # Now the cache has as much as for the streams.
        body["stream_options"] = {"include_usage": True}
        decoded = [chunk.to_dict() for chunk in create(**body, stream=True)]
        for *chunks, last in (decoded, server.streamed(route, **body)):
            choices = [chunk["choices"][0] for chunk in chunks]
            assert "".join(map(text_of, choices)) == expected
            *early, final = (choice["finish_reason"] for choice in choices)
            assert not any(early) and final == whole["choices"][0]["finish_reason"]
            assert (last["choices"], last["usage"]) == ([], whole["usage"])
            assert all(chunk["usage"] is None for chunk in chunks)
            assert route == COMPLETIONS or choices[0]["delta"]["role"] == "assistant"


def test_a_stream_has_no_usage_unless_asked(server):
    chunks = server.streamed(COMPLETIONS, **SHORT)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot(server, stream):
    before = server.metrics()["generated_tokens_total"]
    connection = server.send(COMPLETIONS, {**LONG, "stream": stream})
    server.wait_for(free_slots=0)
    connection.close()
    server.ask("/health")  # By its answer, the event loop has seen the connection close.
    at_leaving = server.metrics()["generated_tokens_total"]
    assert server.text(**SHORT) == ANSWER
    assert at_leaving - before < LONG["max_tokens"]
    assert server.metrics()["generated_tokens_total"] - at_leaving <= len(ANSWER.encode()) + 1 + 3


def test_a_full_queue_gets_429_until_someone_leaves(server):
    running = server.send(COMPLETIONS, LONG)
    server.wait_for(running_sequences=1)
    leaving = server.send(COMPLETIONS, LONG)
    server.wait_for(waiting_sequences=1)
    error_of(server.ask(COMPLETIONS, SHORT), 429)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model="m", **SHORT, stream=True)
    leaving.close()
    server.wait_for(waiting_sequences=0)
    waiting = server.send(COMPLETIONS, SHORT)
    server.wait_for(waiting_sequences=1)
    running.close()
    assert json.loads(read(waiting)[1])["choices"][0]["text"] == ANSWER


def test_a_client_that_leaves_during_its_upload_is_no_error(server):
    server.send(COMPLETIONS, b"{", {"Content-Length": "100"}).close()
    assert server.text(**SHORT) == ANSWER
    assert "Traceback" not in server.log and "responses_total 500" not in server.metrics()


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--tp", 2, "--instances", 2), marks=pytest.mark.slow)], ids=len
)
def test_sigterm_finishes_what_was_accepted_and_refuses_the_rest(start, scripted, flags):
    server = start("--model", scripted, "--batch_size", 1, *flags)
    holding = server.send(COMPLETIONS, LONG)
    server.wait_for(running_sequences=1)
    streamed = server.send(COMPLETIONS, {**SHORT, "stream": True})
    whole = server.send(COMPLETIONS, {**SHORT, "max_tokens": 200, "min_tokens": 200})
    server.wait_for(waiting_sequences=2)
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.ask("/health")[0] == 503)
    error_of(server.ask(COMPLETIONS, SHORT), 503)
    assert server.metrics()["running_sequences"] == 1
    holding.close()
    chunks = chunks_of(read(streamed)[1], COMPLETIONS)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == ANSWER
    assert json.loads(read(whole)[1])["usage"]["completion_tokens"] == 200
    assert server.process.wait() == 128 + signal.SIGTERM
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_second_signal_ends_a_stream_with_an_error(start, scripted):
    server = start("--model", scripted)
    stream = server.client.completions.create(model="m", extra_body=LONG, stream=True, **SHORT)
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: server.ask("/health")[0] == 503)
    server.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="The server has stopped"):
        list(stream)
    assert server.process.wait() == 128 + signal.SIGINT
