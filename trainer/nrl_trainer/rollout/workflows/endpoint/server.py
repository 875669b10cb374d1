"""The HTTP server, on loopback. An API key belongs to one try of one episode."""

import asyncio
import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from nrl_api.errors import UserError, one_line
from nrl_trainer.rollout.workflows.endpoint.access import EpisodeAccess
from nrl_trainer.rollout.workflows.endpoint.anthropic_messages import CountTokensCall, MessagesCall, anthropic_error
from nrl_trainer.rollout.workflows.endpoint.api import ApiCall, ApiError, CallContext, openai_error
from nrl_trainer.rollout.workflows.endpoint.chat_completions import ChatCompletionsCall
from nrl_trainer.rollout.workflows.endpoint.responses import ResponsesCall
from nrl_trainer.rollout.workflows.request_queue import ChatResponse, EpisodeAborted, RequestQueue
from nrl_trainer.rollout.workflows.threads import EventLoopThread

log = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 3.0  # Until the first, a stream has not begun, and an error can still have its HTTP status.
_LOOPBACK = "127.0.0.1"
_CLOSE_SECONDS = 1
_CallType = Callable[[bytes, CallContext], ApiCall]
_CALL_TYPES: dict[str, _CallType] = {
    "/chat/completions": ChatCompletionsCall,
    "/responses": ResponsesCall,
    "/messages": MessagesCall,
    "/messages/count_tokens": CountTokensCall,
}
_PREFIXES = ("", "/v1", "/v1/v1")  # Some clients add /v1 to their base URL, and some expect it there.
_WRONG_KEY = "The key is not that of an episode under way; pass episode.api_key"


class EndpointServer:
    """Serves the APIs by putting each request into the queue that its key belongs to."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._accesses: dict[str, EpisodeAccess] = {}
        self._keys: dict[RequestQueue, str] = {}
        self._warned_names: set[str] = set()
        self._event_loop = EventLoopThread("endpoint")  # Not the workflows', which their code may block.
        self._runner: web.AppRunner = self._event_loop.start(self._open).outcome.result()
        self.port: int = self._runner.addresses[0][1]
        self.url = f"http://{_LOOPBACK}:{self.port}/v1"

    def key_for(self, queue: RequestQueue) -> str:
        key = self._keys.setdefault(queue, f"nrl-{secrets.token_urlsafe(32)}")
        self._accesses.setdefault(key, EpisodeAccess(queue))
        return key

    def revoke_key(self, queue: RequestQueue) -> None:
        self._accesses.pop(self._keys.pop(queue, ""), None)

    def close(self) -> None:
        self._event_loop.start(self._runner.cleanup).outcome.result()
        self._event_loop.close()

    async def _open(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._errors_as_json])
        for prefix in _PREFIXES:
            app.router.add_get(f"{prefix}/models", self._models)
            for path, call_type in _CALL_TYPES.items():
                app.router.add_post(prefix + path, partial(self._serve, call_type))
        # A handler is cancelled when its client leaves, so that a completion that nobody read is not learned.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_SECONDS)
        await runner.setup()
        await web.TCPSite(runner, _LOOPBACK, 0, backlog=4096).start()
        return runner

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            with _as_api_errors():
                self._access_of(request)
                return await handler(request)
        except ApiError as error:
            is_anthropic = "/messages" in request.path or "anthropic-version" in request.headers
            return web.json_response((anthropic_error if is_anthropic else openai_error)(error), status=error.status)

    def _access_of(self, request: web.Request) -> EpisodeAccess:
        for key in (request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("x-api-key")):
            if key and (access := self._accesses.get(key)):
                return access
        raise EpisodeAborted

    async def _models(self, _: web.Request) -> web.Response:
        """Lists the model, with the fields of both OpenAI and Anthropic."""
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "nrl"}
        model |= {"type": "model", "display_name": self._model, "created_at": "1970-01-01T00:00:00Z"}
        return web.json_response({"object": "list", "data": [model], "has_more": False})

    async def _serve(self, call_type: _CallType, request: web.Request) -> web.StreamResponse:
        access = self._access_of(request)
        idempotency_key = request.headers.get("Idempotency-Key")
        is_retry = bool(idempotency_key) or request.headers.get("x-stainless-retry-count", "0") != "0"
        async with access.reading(request.content) as body:
            digest = hashlib.sha256(repr((request.path, idempotency_key)).encode() + body).digest()
            with access.joining(digest, is_marked_as_retry=is_retry) as exchange:
                call = call_type(body, CallContext(exchange.id, self._model, access.stored_responses))
                self._warn_once(call.sampling_fields, "the manifest says how the model samples")
                self._warn_once(call.hosted_tools, "it runs no tools itself, so the model is not offered them")
                response = access.submit(exchange, call.chat_request())
                return await _answer(request, call, response, access)

    def _warn_once(self, names: list[str], reason: str) -> None:
        if new_names := [name for name in dict.fromkeys(names) if name not in self._warned_names]:
            self._warned_names.update(new_names)
            log.warning("The endpoint ignores %s: %s", ", ".join(new_names), reason)


async def _answer(
    request: web.Request, call: ApiCall, response: asyncio.Future[ChatResponse], access: EpisodeAccess
) -> web.StreamResponse:
    """Waits for the response, and writes all of it to the client."""
    await asyncio.wait([response], timeout=KEEP_ALIVE_SECONDS if call.streams else None)
    if response.done():
        result = _result(call, response, access)
        if call.streams:
            text = call.opening_events() + call.closing_events(result)
        else:
            text = json.dumps(call.response_body(result))
        whole = web.Response(text=text, content_type="text/event-stream" if call.streams else "application/json")
        await whole.prepare(request)
        await whole.write_eof()
        return whole

    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await stream.prepare(request)
    await stream.write(call.opening_events().encode())
    while not response.done():
        await stream.write(call.keep_alive_event().encode())
        await asyncio.wait([response], timeout=KEEP_ALIVE_SECONDS)
    try:
        text = call.closing_events(_result(call, response, access))
    except ApiError as error:
        text = call.error_event(error)
    await stream.write_eof(text.encode())
    return stream


def _result(call: ApiCall, response: asyncio.Future[ChatResponse], access: EpisodeAccess) -> ChatResponse:
    with _as_api_errors():
        result = response.result()
    if result.is_out_of_room:
        access.num_empty_responses += 1
        if access.num_empty_responses > call.max_empty_responses:
            raise call.out_of_room_error()
    return result


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except EpisodeAborted:
        raise ApiError(401, _WRONG_KEY, code="invalid_api_key") from None
    except web.HTTPException as error:
        routes = ", ".join(f"POST /v1{path}" for path in _CALL_TYPES)
        raise ApiError(error.status, f"{error.reason}; here are {routes} and GET /v1/models") from None
    except ConnectionError:
        raise ApiError(400, "The client has left") from None
    except ValidationError as error:
        problem = error.errors(include_input=False)[-1]
        field = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "union_tag_invalid":
            message = "the type {tag} is not supported here; give one of {expected_tags}".format(**problem["ctx"])
        raise ApiError(400, one_line(f"{field}: {message}" if field else message), param=field or None) from None
    except UserError as error:
        raise ApiError(400, one_line(str(error)), param="messages") from None
