import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from running_servers import CHAT, COMPLETIONS, error_of, question, text_of

pytestmark = pytest.mark.slow

BAD = [{"n": 0}, {"regex": "("}, {"logit_bias": {"9999": 1}}, {"stop": 5}, {"prompt": "x" * 600}]
OPTIONS = [{}, {"n": 3}, {"stop": "e"}, {"regex": "[a-z]+"}, {"top_p": 0.5, "presence_penalty": 1}]
KINDS = ["whole"] * 4 + ["streamed"] * 3 + ["greedy", "scored", "bad", "left", "left mid-stream"]


def test_2000_mixed_requests_leak_nothing(start, folder):
    server = start("--model", folder)
    expected = server.text("Hello", temperature=0)

    def visit(number):
        draw = random.Random(number)
        kind, route = draw.choice(KINDS), draw.choice([COMPLETIONS, CHAT])
        text = "A shared start. " * draw.randrange(12) + str(number)
        body = {**question(route, text), "max_tokens": draw.randint(1, 12), **draw.choice(OPTIONS)}
        endless = {**question(route, text), "max_tokens": 250, "min_tokens": 250}
        if kind == "whole":
            assert len(server.whole(route, **body)["choices"]) == body.get("n", 1)
        elif kind == "streamed":
            choices = [chunk["choices"][0] for chunk in server.streamed(route, **body)]
            assert sum(bool(choice["finish_reason"]) for choice in choices) == body.get("n", 1)
            assert all(isinstance(text_of(choice), str) for choice in choices)
        elif kind == "greedy":
            assert server.text("Hello", temperature=0) == expected
        elif kind == "scored":
            assert server.text(text, echo=True, logprobs=2, max_tokens=0) == text
        elif kind == "bad":
            error_of(server.ask(COMPLETIONS, {"prompt": text, **draw.choice(BAD)}), 400)
        elif kind == "left":
            server.send(route, endless).close()
        else:
            connection = server.send(route, {**endless, "stream": True})
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
            connection.close()
        return kind

    kinds, sizes = Counter(), []
    with ThreadPoolExecutor(16) as clients:
        for first in range(0, 2000, 500):
            kinds.update(clients.map(visit, range(first, first + 500)))
            server.wait_for(free_slots=8, running_sequences=0, waiting_sequences=0)
            sizes.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    assert set(kinds) == set(KINDS)
    statuses = {name.split()[1] for name in server.metrics() if name.startswith("responses_total")}
    assert statuses == {"200", "400"} and "Traceback" not in server.log
    assert sizes[-1] - sizes[0] < 5, sizes
    # The whole queue is free again, or some of these would get 429.
    with ThreadPoolExecutor(3) as clients:
        list(clients.map(lambda n: server.text("Hi", n=n, max_tokens=4), [88] * 3))
