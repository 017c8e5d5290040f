"""Run a GGUF file in llama.cpp's server, which is found through PATH."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

# A float32 cache and plain attention, so that only the file can make a difference.
_FLAGS = "-t 1 -np 1 -fa off -ctk f32 -ctv f32 --fit off --no-warmup --offline --host 127.0.0.1"


class Server:
    def __init__(self, port):
        self._port = port

    def ask(self, route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, 120)) as link:
            link.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            reply = link.getresponse()
            content = json.load(reply)
        if reply.status != 200:
            raise ConnectionError(content)
        return content

    def tokenize(self, text, add_special=True):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def complete(self, prompt, count, **options):
        options = {"temperature": 0, "return_tokens": True, "cache_prompt": False, **options}
        return self.ask("/completion", prompt=prompt, n_predict=count, **options)


@contextlib.contextmanager
def serving(file):
    program = shutil.which("llama-server")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("No llama-server in PATH.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "-m", str(file), "--port", str(port), "-c", "256", *_FLAGS.split()]
    server, log = Server(port), file.with_suffix(".log")
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            while not _is_ready(server):
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


def _is_ready(server):
    with contextlib.suppress(ConnectionError):
        return server.ask("/health")
