"""The two routes that generate, against Transformers and through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from running_servers import CHAT, COMPLETIONS, error_of, question, user
from tiny_models import EOS, tokenizer

from podtune.serving.app import LARGEST_BODY

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
BOTH = pytest.mark.parametrize("route", [COMPLETIONS, CHAT])


@torch.no_grad()
def logprobs_of(reference, ids):
    return reference(torch.tensor([list(ids)])).logits[0].log_softmax(-1)


def greedy(reference, prompt, count):
    ids = list(prompt.encode())
    for _ in range(count):
        ids.append(int(logprobs_of(reference, ids)[-1].argmax()))
        if ids[-1] == EOS:
            break
    return ids[len(prompt.encode()) :]


def name_of(token):
    return "<|endoftext|>" if token == EOS else chr(token) if token < 128 else f"bytes:\\x{token:x}"


def test_the_client_gets_the_models_greedy_text(server, reference, folder):
    (model,) = server.client.models.list()
    assert model.id == str(folder) == server.client.models.retrieve(model.id).id
    reply = server.client.completions.create(model=model.id, prompt="Hello", temperature=0)
    assert reply.choices[0].text == tokenizer().decode(greedy(reference, "Hello", 16))
    assert (reply.model, reply.choices[0].finish_reason) == (model.id, "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 21)


def test_a_chat_goes_through_the_template_and_has_its_tokens_bytes(server, reference):
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": "developer", "content": "Be brief"}, user(parts)]
    options = {"temperature": 0, "max_completion_tokens": 6, "logprobs": True, "top_logprobs": 3}
    prompt = "System:\nBe brief\n\nUser:\nHi\n\nAssistant:\n"
    ids = greedy(reference, prompt, 6)
    expected = logprobs_of(reference, [*prompt.encode(), *ids])[len(prompt) - 1 : -1].topk(3)
    (choice,) = server.whole(CHAT, messages=messages, **options)["choices"]
    entries = choice["logprobs"]["content"]
    assert [(e["token"], e["bytes"]) for e in entries] == [(name_of(i), [i]) for i in ids]
    for entry, values, indices in zip(entries, *expected):
        assert [e["bytes"] for e in entry["top_logprobs"]] == indices[:, None].tolist()
        assert [e["logprob"] for e in entry["top_logprobs"]] == pytest.approx(values, abs=1e-4)
    reply = server.client.chat.completions.create(model="any", messages=messages, **options)
    assert reply.choices[0].message.content == tokenizer().decode(ids)


@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_scores_the_prompt(server, reference, new, as_ids):
    prompt = "Café " + "and more " * 16
    ids = [*prompt.encode(), *greedy(reference, prompt, new)]
    body = {"prompt": list(prompt.encode()) if as_ids else prompt, "temperature": 0}
    body.update(echo=True, logprobs=1, max_tokens=new)
    reply = server.whole(COMPLETIONS, **body)
    (choice,), expected = reply["choices"], logprobs_of(reference, ids)[:-1]
    lists = choice["logprobs"]
    assert choice["text"] == tokenizer().decode(ids)
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", new)
    assert lists["tokens"] == list(map(name_of, ids))
    assert lists["text_offset"] == [0, 1, 2, 3, *range(3, len(ids) - 1)]
    assert lists["token_logprobs"][0] is lists["top_logprobs"][0] is None
    own = expected[range(len(ids) - 1), ids[1:]]
    assert lists["token_logprobs"][1:] == pytest.approx(own.tolist(), abs=1e-4)
    peaks = [max(top.values()) for top in lists["top_logprobs"][1:]]
    assert peaks == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    is_greedy = [a == b for a, b in zip(peaks, lists["token_logprobs"][1:])]
    assert is_greedy == (own == expected.amax(1)).tolist()
    assert [c["choices"] for c in server.streamed(COMPLETIONS, **body)] == [[choice]]


def test_streamed_scores_add_up_to_the_whole(server):
    body = {"prompt": "Hi", "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 9}
    whole = server.whole(COMPLETIONS, **body)["choices"][0]["logprobs"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in server.streamed(COMPLETIONS, **body)]
    assert {name: [x for part in parts for x in part[name]] for name in whole} == whole


def test_choices_run_through_each_prompt_in_turn(server):
    body = {"prompt": ["One", list(b"Three")], "n": 3, "seed": -5, "echo": True, "min_tokens": 16}
    reply = server.whole(COMPLETIONS, **body)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [text[:3] for text in texts] == ["One"] * 3 + ["Thr"] * 3 and len(set(texts)) == 6
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8, 96)
    parts = [chunk["choices"][0] for chunk in server.streamed(COMPLETIONS, **body)]
    assert ["".join(p["text"] for p in parts if p["index"] == i) for i in range(6)] == texts


def test_only_a_seed_repeats_a_sample(server):
    assert len({server.text("Hi", min_tokens=16) for _ in range(3)}) == 3
    assert len({server.text("Hi", min_tokens=16, seed=2**40) for _ in range(3)}) == 1


@pytest.mark.parametrize(
    "narrow", [{"top_p": 0}, {"top_k": 1}, {"temperature": 0, "top_p": 0.5, "n": 2}]
)
def test_filters_narrow_the_sample_without_a_warning(server, narrow):
    assert server.text("Hi", **narrow) == server.text("Hi", temperature=0)
    assert "Warning" not in server.log


def test_biases_penalties_and_stops(server):
    body = {"temperature": 0, "logit_bias": {"97": 100, "98": 85}, "max_tokens": 20}
    assert server.text("Hi", **body) == "a" * 20
    penalised = server.text("Hi", frequency_penalty=2, **body)
    assert "b" in penalised
    cut = penalised[: penalised.index("ab")]
    assert server.text("Hi", frequency_penalty=2, stop="ab", **body) == cut
    greedily = {"temperature": 0, "max_tokens": 64}
    assert server.text("Hi", presence_penalty=-2, **greedily) != server.text("Hi", **greedily)


@BOTH
def test_null_and_unknown_fields_are_ignored(server, route):
    names = "model n stop seed logprobs logit_bias max_tokens stream stream_options tools top_p"
    server.whole(route, **question(route, "Hi"), **dict.fromkeys(names.split()), user="me")


def test_response_format_gives_json_of_the_schema(server):
    team = {"enum": ["billing", "sales"]}
    schema = {"type": "object", "properties": {"team": team, "urgent": {"type": "boolean"}}}
    schema.update(required=["team", "urgent"], additionalProperties=False)
    form = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema}}
    create = server.client.chat.completions.create
    for choice in create(model="m", messages=[user("Hi")], response_format=form, n=4).choices:
        found = json.loads(choice.message.content)
        assert found["team"] in team["enum"] and isinstance(found["urgent"], bool)
        assert choice.finish_reason == "stop"
    closing = {"logit_bias": {str(ord("}")): 100}, "response_format": {"type": "json_object"}}
    assert json.loads(server.text("Hi", **closing)) == {}
    assert server.text("Hi", choices=["yes", "no"]) in ("yes", "no")
    assert server.text("Hi", choices=["yes, sir"]) == "yes, sir"
    assert server.text("Hi", regex="[0-9]{3}").isdigit()


def test_16_clients_at_once_get_the_tokens_that_each_gets_alone(server):
    def ask(number):
        prompt = "A start that they share. " * (number % 3 * 4) + f"Client {number}"
        options = {"temperature": 0, "max_tokens": 10 + 2 * number, "logprobs": 0}
        reply = server.client.completions.create(model="m", prompt=prompt, **options)
        return reply.choices[0].logprobs.tokens

    with ThreadPoolExecutor(16) as clients:
        together = list(clients.map(ask, range(16)))
    assert together == list(map(ask, range(16)))


def test_a_shared_start_is_read_once(server):
    system = {"role": "system", "content": "Answer in the fewest words that will do. " * 4}
    before = server.metrics()["cached_tokens_total"]
    replies = [server.whole(CHAT, messages=[system, user(x)], max_tokens=1) for x in "AB"]
    first, second = (r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies)
    assert first < 16 and second >= 160
    assert server.metrics()["cached_tokens_total"] == before + first + second


SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "said"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt: Field required"),
        (COMPLETIONS, {"prompt": []}, "prompt: Input should be a text"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt: Input should be a text"),
        (COMPLETIONS, {"prompt": [True]}, "prompt: Input should be a text"),
        (COMPLETIONS, {"prompt": [[user("Hi")]]}, "prompt: Input should be a text"),
        (COMPLETIONS, {"prompt": [257]}, "257"),
        (COMPLETIONS, {"prompt": [-1]}, "-1"),
        (COMPLETIONS, {"prompt": [10**30]}, "0000"),
        (COMPLETIONS, {"prompt": "confidential " * 50}, "holds 512"),
        (COMPLETIONS, {"prompt": "\ud800"}, "not valid JSON"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "at most 128"),
        (COMPLETIONS, {"n": 25}, "holds only 24"),
        (COMPLETIONS, {"n": 129}, "n: "),
        (COMPLETIONS, {"max_tokens": 0}, "unless echo"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens: "),
        (COMPLETIONS, {"min_tokens": 17}, "at most max_tokens"),
        (COMPLETIONS, {"temperature": float("nan")}, "not valid JSON"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature: "),
        (COMPLETIONS, {"logprobs": 21}, "logprobs: "),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"257": 1}}, "257"),
        (COMPLETIONS, {"stop": [""]}, "stop.0: "),
        (COMPLETIONS, {"stop": ["a"] * 17}, "at most 16"),
        (COMPLETIONS, {"best_of": 2}, "not supported"),
        (COMPLETIONS, {"suffix": "end"}, "not supported"),
        (COMPLETIONS, {"regex": "("}, "regex"),
        (COMPLETIONS, {"regex": "a", "choices": ["a"]}, "either regex or choices"),
        (COMPLETIONS, {"regex": r"[^\s\S]"}, "no token can come next"),
        (CHAT, {"messages": []}, "messages: "),
        (CHAT, {"messages": ["Hi"]}, "messages.0: "),
        (CHAT, {"messages": [{}]}, "message 1"),
        (CHAT, {"messages": [{"role": "pilot", "content": "Hi"}]}, "unknown role"),
        (CHAT, {"messages": [user([{"type": "image_url"}])]}, "not text"),
        (CHAT, {"messages": [user("Hi"), {"role": "assistant", "content": "A"}]}, "last message"),
        (CHAT, {"tools": [{"type": "function"}]}, "not supported"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"response_format": "json"}, "should be an object"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema: Field required"),
        (CHAT, {"response_format": SCHEMA}, "nothing"),
    ],
)
def test_bad_input_gets_400(server, route, fields, said, stream):
    error = error_of(server.ask(route, {**question(route, "Hi"), **fields, "stream": stream}), 400)
    assert said in error["message"] and error["type"] == "invalid_request_error"
    assert "confidential" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 9999], ids=range(5))
def test_a_body_that_is_no_json_object_gets_400(server, body):
    error_of(server.ask(CHAT, body), 400)


def test_the_client_raises_with_the_field_at_fault(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(model="m", messages=[user("Hi")], top_p=2)
    assert caught.value.param == "top_p"


def test_a_body_has_a_limit(server):
    body = b'{"prompt": "Hi"}'.ljust(LARGEST_BODY)
    assert server.ask(COMPLETIONS, body)[0] == 200
    assert "2 MiB" in error_of(server.ask(COMPLETIONS, body + b" "), 413)["message"]


def test_other_routes_and_methods_get_errors_of_the_same_form(server):
    error_of(server.ask("/v1/embeddings?prompt=confidential", {}), 404)
    error_of(server.ask("/v1/models/other"), 404)
    error_of(server.ask(CHAT), 405)
    assert "confidential" not in server.log


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", "Bearer sésame", "Basic sesame", "Bearer"]
)
def test_the_key_guards_all_but_health(server, header):
    headers = {"Authorization": header} if header else {}
    for route, body in [("/v1/models", None), ("/metrics", None), ("/none", None), (CHAT, {})]:
        assert error_of(server.ask(route, body, headers), 401)["code"] == "invalid_api_key"
    assert server.ask("/health", None, headers)[0] == 200
    assert "sesame" not in server.log


@BOTH
def test_metrics_count_what_was_served(server, route):
    before = server.metrics()
    reply = server.whole(route, **question(route, "Hi"), max_tokens=5)
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["prompt_tokens_total"] == reply["usage"]["prompt_tokens"]
    assert grown["generated_tokens_total"] == reply["usage"]["completion_tokens"]
    assert (grown["responses_total 200"], grown["time_to_first_token_seconds_count"]) == (2, 1)
    assert before["free_slots"] == 8
