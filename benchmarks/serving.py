"""`podtune serve` in int8, beside llama.cpp's server and podtune's engine with no HTTP.

Each client streams greedy answers, one after another. OMP_NUM_THREADS sets the threads.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple

from .batching import _WORDS
from .harness import Measurement, race
from .peers import llama_server

_OURS, _OFFLINE, _PEER = "podtune serve", "podtune, offline", "llama.cpp"
_LOOPBACK, _CONTEXT = "127.0.0.1", 1024

#: Does one round, and returns each request's seconds to its first token, for every round so far.
_Work = Callable[[], List[List[float]]]


class Load(NamedTuple):
    model: str
    clients: int
    requests: int  # From each client, in each round.
    words: int  # In an average prompt.
    tokens: int

    def rounds(self) -> Iterator[List[str]]:
        """Every round has new prompts, or the servers would read them from their caches."""
        for draw in map(random.Random, itertools.count()):
            count = self.clients * self.requests
            lengths = [draw.randint(self.words // 2 + 1, self.words * 3 // 2) for _ in range(count)]
            yield [" ".join(draw.choices(_WORDS, k=length)) for length in lengths]


def clients(load: Load, port: int, fields: Mapping[str, Any]) -> _Work:
    rounds, waits = load.rounds(), []
    body = {"max_tokens": load.tokens, "temperature": 0, "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}

    def ask(prompt: str) -> float:
        start = time.perf_counter()
        with closing(HTTPConnection(_LOOPBACK, port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({**body, "prompt": prompt}))
            response = connection.getresponse()
            text, wait = response.readline(), time.perf_counter() - start
            text += response.read()
        last = text.split(b"\n\ndata: [DONE]")[0].rpartition(b"\n\ndata: ")[2]
        if response.status != 200 or json.loads(last)["usage"]["completion_tokens"] != load.tokens:
            raise RuntimeError(f"The reply does not have {load.tokens} tokens: {text[-500:]!r}")
        return wait

    def work() -> List[List[float]]:
        with ThreadPoolExecutor(load.clients) as threads:
            waits.append(list(threads.map(ask, next(rounds))))
        return waits

    return work


def offline(load: Load) -> _Work:
    """As `podtune generate` does it: a prompt joins the batch whenever another has ended."""
    from podtune.generation.engine import Engine
    from podtune.generation.request import Options, RequestBuilder
    from podtune.job import Job
    from podtune.settings import GenerateSettings

    job = Job.open(
        GenerateSettings(model=load.model, device="cpu", quantize="int8", max_context=_CONTEXT)
    )
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], load.tokens)
    options = Options(batch_size=load.clients, **lengths)
    builder = RequestBuilder(job, options)
    engine, rounds, waits = Engine.load(job, builder, options), load.rounds(), []

    def work() -> List[List[float]]:
        unsent, running, first = builder.build(next(rounds), options), {}, {}
        while unsent or running:
            while unsent and len(running) < load.clients:
                running[engine.submit(unsent.pop(0))] = time.perf_counter()
            engine.step()
            for continuation, start in running.items():
                if continuation.tokens:
                    first.setdefault(continuation, time.perf_counter() - start)
            running = {each: start for each, start in running.items() if not each.is_done}
        waits.append(list(first.values()))
        return waits

    return work


@contextmanager
def _serving(command: List[str]) -> Iterator[int]:
    """Start a server on loopback, and give its port once it is ready."""
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command, "--host", _LOOPBACK, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(words)} failed:\n{log.read()}")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()
            process.wait()


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection(_LOOPBACK, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _report(found: Dict[str, Measurement], tokens: int) -> None:
    """A ratio is the median over the rounds, and above 1 `podtune serve` is the faster."""
    waits = {name: list(map(statistics.mean, m.last_result[1:])) for name, m in found.items()}

    def ratio(theirs: List[float], ours: List[float]) -> str:
        return f"{statistics.median(a / b for a, b in zip(theirs, ours)):.2f}"

    print("| Program | Tokens a second | Server's speed | First token, ms | Server's speed |")
    print("|---" * 5 + "|")
    for name, own in found.items():
        rate = f"{tokens / own.median:.0f} | {ratio(own.seconds, found[_OURS].seconds)}"
        wait = f"{1000 * statistics.median(waits[name]):.0f} | {ratio(waits[name], waits[_OURS])}"
        print(f"| {name} | {rate} | {wait} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=3, help="From each client, in a round.")
    parser.add_argument("--words", type=int, default=64, help="In an average prompt.")
    parser.add_argument("--tokens", type=int, default=64, help="In each answer.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not shutil.which(llama_server.PROGRAM):
        parser.error(f"{llama_server.PROGRAM} is not on PATH. Install llama.cpp.")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.pop("PODTUNE_API_KEY", None)
    import torch

    load = Load(*(getattr(options, name) for name in Load._fields))
    ours = [sys.executable, "-m", "podtune", "serve", "--model", load.model, "--device", "cpu"]
    ours += ["--quantize", "int8", f"--batch_size={load.clients}", f"--max_context={_CONTEXT}"]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sizes = load.clients, _CONTEXT, torch.get_num_threads()
        peer = llama_server.command(load.model, scratch, *sizes)
        peer_port, our_port = (stack.enter_context(_serving(each)) for each in (peer, ours))
        contenders = {
            _PEER: partial(clients, load, peer_port, llama_server.FIELDS),
            _OFFLINE: partial(offline, load),
            _OURS: partial(clients, load, our_port, {"min_tokens": load.tokens}),
        }
        found = race(contenders, options.rounds)
    _report(found, load.clients * load.requests * load.tokens)


if __name__ == "__main__":
    main()
