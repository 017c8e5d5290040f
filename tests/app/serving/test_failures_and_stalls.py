"""A server in this process, so that a step can be made to fail, and a build to stall."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from running_servers import COMPLETIONS, PATIENCE, Client, error_of, read, wait_until

from podtune.generation.engine import Engine
from podtune.generation.request import Options, RequestBuilder
from podtune.job import Job
from podtune.programs.generation import GenerationProgram
from podtune.serving.app import App
from podtune.serving.listening import answering, listen
from podtune.serving.scheduler import Call, Scheduler
from podtune.serving.spelling import Speller
from podtune.settings import ServeSettings

GREEDY = {"prompt": "Hi", "temperature": 0}


@pytest.fixture(scope="module")
def server():
    job, options = Job.open(ServeSettings(model="tiny", device="cpu")), Options(batch_size=2)
    builder = RequestBuilder(job, options)
    with closing(Engine.load(job, builder, options)) as engine, ThreadPoolExecutor(1) as thread:
        scheduler = Scheduler(engine, builder, job.cluster, max_queue=4)
        app = App(scheduler, Speller(builder.tokenizer), "tiny", key=None)
        listener = listen("127.0.0.1", 0, has_key=False)
        with listener, answering(app, listener, scheduler.close):
            running = thread.submit(scheduler.run)
            yield Client(listener.getsockname())
        running.result()


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_that_fails_is_reported_and_the_server_goes_on(server, monkeypatch, stream):
    expected, extend, steps = server.text(**GREEDY), GenerationProgram.extend, iter(range(99))

    def fail_once(*arguments, **keywords):
        if next(steps) == 3:
            raise MemoryError
        return extend(*arguments, **keywords)

    monkeypatch.setattr(GenerationProgram, "extend", fail_once)
    status, text = server.ask(COMPLETIONS, {**GREEDY, "stream": stream})
    if stream:
        *chunks, failure, rest = text.split("\n\n")
        assert (status, len(chunks), rest) == (200, 3, "")
        status, text = 500, failure[len("data: ") :]
    assert "MemoryError" in error_of((status, text), 500)["message"]
    assert server.text(**GREEDY) == expected
    assert server.metrics()["free_slots"] == 2


def test_a_slow_build_holds_up_no_other_request(server, monkeypatch):
    build, has_begun, may_end = RequestBuilder.build, threading.Event(), threading.Event()

    def stall(builder, prompts, options, **more):
        if options.regex:
            has_begun.set()
            may_end.wait(PATIENCE)
        return build(builder, prompts, options, **more)

    monkeypatch.setattr(RequestBuilder, "build", stall)
    slow = [server.send(COMPLETIONS, {**GREEDY, "regex": "abc"}) for _ in range(5)]
    assert has_begun.wait(PATIENCE)
    server.whole(COMPLETIONS, **GREEDY)
    assert server.metrics()["running_sequences"] == 0
    may_end.set()
    assert [json.loads(read(each)[1])["choices"][0]["text"] for each in slow] == ["abc"] * 5


def test_nothing_keeps_a_call_that_has_ended(server):
    for stream in [False, True] * 2:
        server.send(COMPLETIONS, {**GREEDY, "stream": stream}).close()
        assert server.ask(COMPLETIONS, {**GREEDY, "stream": stream})[0] == 200
        assert server.ask(COMPLETIONS, {"prompt": [999], "stream": stream})[0] == 400

    def are_gone():
        gc.collect()
        return not any(type(each) is Call for each in gc.get_objects())

    wait_until(are_gone)
