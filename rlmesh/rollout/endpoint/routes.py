"""The server's routes: check a request's key and size, and carry its call to the driver's loop."""

import asyncio
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rlmesh.errors import describe_error
from rlmesh.rollout.endpoint import deadlock
from rlmesh.rollout.endpoint.bodies import Body
from rlmesh.rollout.endpoint.calls import Call
from rlmesh.rollout.endpoint.chat_completions import ChatCompletionBody
from rlmesh.rollout.endpoint.episode import Attempt, EpisodeEndpoint
from rlmesh.rollout.endpoint.errors import MAX_TURNS_CODE, ApiError, invalid_key
from rlmesh.rollout.endpoint.responses import ResponseBody
from rlmesh.rollout.endpoint.server import MODEL, Grant, Server
from rlmesh.rollout.endpoint.turns import Turn

MAX_BODY_BYTES = 8 * 2**20
_DEADLOCK_S = 0.5  # for which a call waits before a deadlock is looked for, and the look takes
_KNOWN_DEADLOCK_S = 0.02  # the same, once an episode of the run has had one


def application(server: Server) -> Starlette:
    routes = [
        Route("/v1/chat/completions", partial(_answer, ChatCompletionBody), methods=["POST"]),
        Route("/v1/responses", partial(_answer, ResponseBody), methods=["POST"]),
        Route("/v1/models", _models),
        Route("/v1/models/{name:path}", _models),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], _refusal)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.server = server
    return app


async def _models(request: Request) -> Response:
    """Any name stands for the policy. `max_model_len` is vLLM's, which agents size summaries by."""
    model = {
        "id": request.path_params.get("name", MODEL),
        "object": "model",
        "created": 0,
        "owned_by": "rlmesh",
        "max_model_len": _grant_of(request).endpoint.config.max_context,
    }
    return _json(model if request.path_params else {"object": "list", "data": [model]})


async def _answer(body_type: type[Body], request: Request) -> Response:
    endpoint, is_trained, on_max_turns = _grant_of(request)
    data = await _read(request)
    body = _parse(body_type, data)
    call = body.call(endpoint.responses)
    _warn_of_settings(request.app.state.server, endpoint, call)
    try:
        turns = await _ask(request, endpoint, call, _attempt(request, data), is_trained)
    except ApiError as error:
        if error.code == MAX_TURNS_CODE and on_max_turns is not None:
            on_max_turns()
        raise
    answer = body.answer(turns, endpoint.responses)
    if body.stream:
        return Response(_server_sent(body.events(answer)), media_type="text/event-stream")
    return _json(answer)


def _grant_of(request: Request) -> Grant:
    """Find the episode by its key, or by the session that a `verifiers` environment names."""
    grants = request.app.state.server.grants
    key = request.headers.get("authorization", "").partition(" ")[2].strip()
    grant = grants.get(key) or grants.get(request.headers.get("x-session-id"))
    if grant is None:
        raise invalid_key()
    return grant


async def _read(request: Request) -> bytes:
    """Return the body. One that is too long is refused as soon as that is known."""
    limit = f"The request's body is longer than {MAX_BODY_BYTES // 2**20} MiB."
    too_long = ApiError(limit, 413, "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_long
    return bytes(data)


def _parse(body_type: type[Body], data: bytes) -> Body:
    try:
        # Pydantic's own parser refuses the lone surrogates that a cut text may hold.
        return body_type.model_validate(json.loads(data))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'The body'}: {cause}", param=param or None) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None


def _attempt(request: Request, data: bytes) -> Attempt:
    key = request.headers.get("idempotency-key", "")
    count = request.headers.get("x-stainless-retry-count", "")
    fingerprint = f"{request.scope['path']} {key} {hashlib.blake2b(data).hexdigest()}"
    return Attempt(fingerprint, int(count[:9]) if count.isdecimal() else 0, bool(key))


def _warn_of_settings(server: Server, endpoint: EpisodeEndpoint, call: Call) -> None:
    own = vars(endpoint.sampling)
    if differing := [name for name, value in call.sampling.items() if value != own[name]]:
        asked = ", ".join(f"{name}={call.sampling[name]:g}" for name in differing)
        used = ", ".join(f"{name}={own[name]:g}" for name in differing)
        if (in_training := endpoint.config.temperature) != own["temperature"]:
            used += f" in an evaluation, and temperature={in_training:g} in training"
        server.warn_once(
            "sampling", f"a client asks for {asked}, and the run's own settings apply: {used}"
        )
    for name in call.unsupported:
        server.warn_once(name, f"a client sets {name}, which has no effect on the policy")


async def _ask(
    request: Request, endpoint: EpisodeEndpoint, call: Call, attempt: Attempt, is_trained: bool
) -> list[Turn]:
    """Wait for the driver's loop to answer, unless the client hangs up or blocks that loop."""
    server = request.app.state.server
    has_begun = Future[None]()

    async def answer() -> list[Turn]:
        has_begun.set_result(None)
        return await endpoint.answer(call, attempt, is_trained)

    answering = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer(), endpoint.loop))
    hanging_up = asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [answering, hanging_up]
    try:
        while True:
            patience_s = _KNOWN_DEADLOCK_S if server.has_seen_deadlock else _DEADLOCK_S
            await asyncio.wait(
                either,
                timeout=None if has_begun.done() else patience_s,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if answering.done():
                return answering.result()
            if hanging_up.done():
                raise ClientDisconnect
            if has_begun.done():
                continue
            if endpoint.deadlock or await deadlock.is_blocked_by(
                endpoint, endpoint.loop_thread, patience_s
            ):
                server.has_seen_deadlock = True
                endpoint.deadlock = deadlock.DESCRIPTION
                raise ApiError(f"The episode cannot be answered: {deadlock.DESCRIPTION}.")
    finally:
        answering.cancel()
        hanging_up.cancel()


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"There is no {request.method} {request.scope['path']}. The policy is served at "
            "/v1/chat/completions, /v1/responses and /v1/models.",
            error.status_code,
        )
    elif not isinstance(error, ApiError):
        error = ApiError(describe_error(error), 500)
    return _json(error.body(), error.status, {"x-should-retry": "false"})


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _server_sent(events: Iterable[dict[str, Any] | str]) -> str:
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines)
