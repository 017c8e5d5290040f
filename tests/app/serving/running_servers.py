"""`podtune serve` as a user starts it, on loopback, and the checks on the shapes of its replies."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[3]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE = 120


class Client:
    def __init__(self, address, key=None):
        self.address, self.key = address, key

    def send(self, route, body=None, headers=None):
        """Return the connection, without waiting for the response."""
        connection = HTTPConnection(*self.address, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection.request("GET" if body is None else "POST", route, data, headers)
        return connection

    def ask(self, route, body=None, headers=None):
        """Return the status, and the body as text."""
        return read(self.send(route, body, headers))

    def whole(self, route, **body):
        status, text = self.ask(route, body)
        assert status == 200, text
        return checked(json.loads(text), route)

    def text(self, prompt, **body):
        return self.whole(COMPLETIONS, prompt=prompt, **body)["choices"][0]["text"]

    def streamed(self, route, **body):
        status, text = self.ask(route, {**body, "stream": True})
        assert status == 200, text
        return chunks_of(text, route)

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {
            " ".join([sample.name.replace("podtune_", ""), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **figures):
        wait_until(lambda: figures.items() <= self.metrics().items())


class Server(Client):
    def __init__(self, log, *flags, key=None, env=()):
        env = {**os.environ, **dict(env), "PYTHONPATH": str(ROOT), "PODTUNE_API_KEY": key or ""}
        words = [sys.executable, "-m", "podtune", "serve", "--port", 0, *flags]
        words += ["--device", "cpu", "--precision", "float32"]
        self._log, self.key = log, key
        with log.open("w") as file:
            self.process = subprocess.Popen(map(str, words), env=env, stdout=file, stderr=file)

    def wait_for_start(self):
        wait_until(lambda: "/v1\n" in self.log or self.process.poll() is not None)
        found = re.search(r"Serving at (http://(.*):(\d+)/v1)", self.log)
        assert found, self.log
        self.url = found[1]
        super().__init__((found[2], int(found[3])), self.key)
        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "timeout": PATIENCE, "http_client": direct}
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key or "none", **options)
        return self

    def close(self):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text()


def read(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def question(route, text):
    return {"prompt": text} if route == COMPLETIONS else {"messages": [user(text)]}


def user(text):
    return {"role": "user", "content": text}


def text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else choice.get("delta", choice.get("message"))["content"]
    )


def chunks_of(text, route):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and "\n" not in event for event in events)
    chunks = [checked(json.loads(event[6:]), route, is_chunk=True) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    return chunks


def checked(reply, route, is_chunk=False):
    """Check a reply against the client's types, which the client itself never does."""
    copy = json.loads(json.dumps(reply, allow_nan=False))
    kind = ChatCompletionChunk if is_chunk else ChatCompletion
    if route == COMPLETIONS:
        kind = Completion  # It lacks the nulls that OpenAI sends in chunks and to begin an echo.
        for choice in copy["choices"]:
            if is_chunk:
                choice["finish_reason"] = choice["finish_reason"] or "stop"
            if lists := choice["logprobs"]:
                assert len(lists) == 4 and len(set(map(len, lists.values()))) == 1
                if lists["token_logprobs"][:1] == [None]:
                    del lists["token_logprobs"][0], lists["top_logprobs"][0]
    kind.model_validate(copy, strict=True)
    assert is_chunk or reply["usage"]
    return reply


def error_of(answer, status):
    assert answer[0] == status, answer
    (error,) = json.loads(answer[1]).values()
    assert set(error) == {"message", "type", "param", "code"} and error["message"]
    return error
