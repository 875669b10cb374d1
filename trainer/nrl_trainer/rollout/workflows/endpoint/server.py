"""The policy behind OpenAI's API, on loopback. An API key belongs to one try of one episode."""

import asyncio
import json
import logging
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from nrl_api.errors import UserError, one_line
from nrl_trainer.rollout.workflows.endpoint import chat_completions
from nrl_trainer.rollout.workflows.request_queue import EpisodeAborted, RequestQueue
from nrl_trainer.rollout.workflows.threads import EventLoopThread

log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_MAX_BODY_BYTES = 2**25
_CLOSE_SECONDS = 1


class EndpointServer:
    """Serves chat completions by putting each request into the queue that its key belongs to."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._queues: dict[str, RequestQueue] = {}
        self._keys: dict[RequestQueue, str] = {}
        self._warned_keys: set[str] = set()
        self._event_loop = EventLoopThread("endpoint")  # Not the workflows', which their code may block.
        self._runner: web.AppRunner = self._event_loop.start(self._open).outcome.result()
        self.port: int = self._runner.addresses[0][1]
        self.url = f"http://{_LOOPBACK}:{self.port}/v1"

    def key_for(self, queue: RequestQueue) -> str:
        key = self._keys.setdefault(queue, f"nrl-{secrets.token_urlsafe(32)}")
        self._queues[key] = queue
        return key

    def revoke_key(self, queue: RequestQueue) -> None:
        self._queues.pop(self._keys.pop(queue, ""), None)

    def close(self) -> None:
        self._event_loop.start(self._runner.cleanup).outcome.result()
        self._event_loop.close()

    async def _open(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._errors_as_json], client_max_size=_MAX_BODY_BYTES)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        # A handler is cancelled when its client leaves, so that a completion that nobody read is not learned.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_SECONDS)
        await runner.setup()
        await web.TCPSite(runner, _LOOPBACK, 0, backlog=4096).start()
        return runner

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except EpisodeAborted:
            return _error(401, "The key is not that of an episode under way; pass episode.api_key", "invalid_api_key")
        except web.HTTPException as error:
            return _error(error.status, f"{error.reason}; here are POST /v1/chat/completions and GET /v1/models")
        except ValidationError as error:
            problem = error.errors()[-1]
            field = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            return _error(400, f"{field}: {message}" if field else message, param=field or None)
        except json.JSONDecodeError as error:
            return _error(400, f"The arguments of a call are not JSON: {error}", param="messages")
        except UserError as error:
            return _error(400, str(error), param="messages")

    def _queue_of(self, request: web.Request) -> RequestQueue:
        if not (queue := self._queues.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
            raise EpisodeAborted
        return queue

    async def _models(self, request: web.Request) -> web.Response:
        self._queue_of(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "nrl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        queue = self._queue_of(request)
        body = chat_completions.ChatCompletionRequest.model_validate_json(await request.read())
        if ignored := [
            key for key in chat_completions.IGNORED_FIELDS if key in body.extra_fields and key not in self._warned_keys
        ]:
            self._warned_keys.update(ignored)
            log.warning("The endpoint ignores %s: the manifest says how the model samples", ", ".join(ignored))
        response = await asyncio.wrap_future(queue.put(body.chat_request()))
        completion = chat_completions.chat_completion(response, self._model)
        if not body.stream:
            return web.json_response(completion)
        events = [*map(json.dumps, chat_completions.stream_chunks(completion, body)), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None, param: str | None = None) -> web.Response:
    error = {"message": one_line(message), "type": "invalid_request_error", "param": param, "code": code}
    return web.json_response({"error": error}, status=status)
