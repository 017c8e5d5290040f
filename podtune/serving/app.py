"""The routes, the check of the key, and errors in OpenAI's form."""

import asyncio
import hmac
import json
import re
import time
from typing import Any, AsyncIterator, Dict, Optional, Set, Tuple, Type

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from podtune.errors import ConstraintError, InputError, RunError
from podtune.serving.bodies import Body, ChatBody, CompletionBody, parse
from podtune.serving.replies import ChatReply, CompletionReply, Json, Reply
from podtune.serving.scheduler import Call, ClosingError, QueueFullError, Scheduler, Update
from podtune.serving.spelling import Speller

LARGEST_BODY = 2 * 2**20
_STATUSES = {
    InputError: 400,
    ConstraintError: 400,
    ClientDisconnect: 400,
    QueueFullError: 429,
    ClosingError: 503,
}
_FLAGS_OF_FIELDS = re.compile("--(json_schema|regex|choices)")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class App:
    """The ASGI application. It answers as `model`, whichever model a request names."""

    def __init__(
        self, scheduler: Scheduler, speller: Speller, model: str, key: Optional[str]
    ) -> None:
        self._scheduler, self._speller, self._model = scheduler, speller, model
        self._key = key and key.encode(errors="surrogateescape")
        created = int(time.time())
        self._card = {"id": model, "object": "model", "created": created, "owned_by": "podtune"}
        self._watchers: Set[asyncio.Future[None]] = set()  # The loop keeps only weak references.
        routes = [
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        errors = (*_STATUSES, RunError, HTTPException, Exception)  # Only the last is logged.
        self._routed = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._scheduler.metrics.responses.labels(message["status"]).inc()
            await send(message)

        if scope["path"] == "/health" or self._has_key(Headers(scope=scope)):
            await self._routed(scope, receive, count_and_send)
        else:
            advice = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
            refusal = _response(_error(401, advice), 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, count_and_send)

    def _has_key(self, headers: Headers) -> bool:
        if not self._key:
            return True
        scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)

    async def _health(self, request: Request) -> Response:
        if self._scheduler.is_closing:
            raise ClosingError("The server is shutting down.")
        return _response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        text = generate_latest(self._scheduler.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        return _response({"object": "list", "data": [self._card]})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self._model:
            raise HTTPException(404, f"The only model here is {self._model}.")
        return _response(self._card)

    async def _completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, CompletionReply)

    async def _chat_completions(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, ChatReply)

    async def _answer(self, request: Request, asked: Type[Body], answered: Type[Reply]) -> Response:
        body = parse(asked, await _read(request))
        call = self._scheduler.accept(body.order(), body.stream)
        watcher = asyncio.ensure_future(self._cancel_once_left(request, call))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        assert call.updates
        first = await call.updates.get()  # Even a stream waits, since this decides the status.
        if first.error:
            raise first.error
        reply = answered(body, call, self._model, self._speller)
        if not body.stream:  # With the scores of long prompts, this takes a while.
            return await run_in_threadpool(lambda: _response(reply.whole(first.tokens)))
        events = _events(reply, first, call.updates)
        return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def _cancel_once_left(self, request: Request, call: Call) -> None:
        """ASGI also reports a disconnection once the response is complete, so this always ends."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(call)


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > LARGEST_BODY:
            raise HTTPException(413, f"The body is larger than {LARGEST_BODY // 2**20} MiB.")
    return bytes(data)


async def _events(
    reply: Reply, update: Update, later: "asyncio.Queue[Update]"
) -> AsyncIterator[str]:
    """A stream that just ended would pass for complete, so a failure is an event too."""
    while not update.error:
        text = "".join(map(_event, reply.chunks(update.tokens, update.is_last)))
        if update.is_last:
            yield text + "data: [DONE]\n\n"
            return
        yield text
        update = await later.get()
    yield _event(_error(*_explain(update.error)))


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _response(_error(error.status_code, error.detail), error.status_code, error.headers)
    status, message = _explain(error)
    return _response(_error(status, message, getattr(error, "param", None)), status)


def _explain(error: BaseException) -> Tuple[int, str]:
    """Return the status and the message for a client, who retries after a 500."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if not isinstance(error, (InputError, RunError)):
        return status, f"The request failed with {type(error).__name__}."
    return status, _FLAGS_OF_FIELDS.sub(r"\1", str(error))


def _error(status: int, message: str, param: Optional[str] = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": _CODES.get(status)}}


def _response(content: Dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
