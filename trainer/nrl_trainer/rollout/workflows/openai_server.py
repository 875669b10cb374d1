"""The policy behind OpenAI's API, on loopback. A key belongs to one try, and tells whose tokens a reply's are."""

import asyncio
import json
import logging
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from nrl_api.errors import UserError, one_line
from nrl_trainer.rollout.workflows import openai_format
from nrl_trainer.rollout.workflows.request_queue import EpisodeAborted, RequestQueue
from nrl_trainer.rollout.workflows.threads import Loop

log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_LARGEST_BODY = 2**25
_CLOSE_SECONDS = 1


class Endpoint:
    def __init__(self, model: str) -> None:
        self._model = model
        self._lines: dict[str, RequestQueue] = {}
        self._keys: dict[RequestQueue, str] = {}
        self._warned: set[str] = set()
        self._loop = Loop("endpoint")  # Not the workflows', which their code may block.
        self._runner: web.AppRunner = self._loop.start(self._open).outcome.result()
        self.url = f"http://{_LOOPBACK}:{self._runner.addresses[0][1]}/v1"

    def key_of(self, line: RequestQueue) -> str:
        key = self._keys.setdefault(line, f"nrl-{secrets.token_urlsafe(32)}")
        self._lines[key] = line
        return key

    def dismiss(self, line: RequestQueue) -> None:
        self._lines.pop(self._keys.pop(line, ""), None)

    def close(self) -> None:
        self._loop.start(self._runner.cleanup).outcome.result()
        self._loop.close()

    async def _open(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._shape_errors], client_max_size=_LARGEST_BODY)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        # A handler is cancelled when its client leaves, so that a reply that nobody read is not learned.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_SECONDS)
        await runner.setup()
        await web.TCPSite(runner, _LOOPBACK, 0, backlog=4096).start()
        return runner

    @web.middleware
    async def _shape_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except EpisodeAborted:
            return _error(401, "The key is not that of an episode under way; pass episode.api_key", "invalid_api_key")
        except web.HTTPException as error:
            return _error(error.status, f"{error.reason}; here are POST /v1/chat/completions and GET /v1/models")
        except ValidationError as error:
            problem = error.errors()[-1]
            where = ".".join(map(str, problem["loc"]))
            what = problem["msg"].removeprefix("Value error, ")
            return _error(400, f"{where}: {what}" if where else what, param=where or None)
        except json.JSONDecodeError as error:
            return _error(400, f"The arguments of a call are not JSON: {error}", param="messages")
        except UserError as error:
            return _error(400, str(error), param="messages")

    def _line(self, request: web.Request) -> RequestQueue:
        if not (line := self._lines.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
            raise EpisodeAborted
        return line

    async def _models(self, request: web.Request) -> web.Response:
        self._line(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "nrl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        line = self._line(request)
        body = openai_format.Body.model_validate_json(await request.read())
        if new := [key for key in openai_format.IGNORED if key in body.others and key not in self._warned]:
            self._warned.update(new)
            log.warning("The endpoint ignores %s: the manifest says how the model samples", ", ".join(new))
        whole = openai_format.completion(await asyncio.wrap_future(line.ask(body.question())), self._model)
        if not body.stream:
            return web.json_response(whole)
        events = [*map(json.dumps, openai_format.chunks(whole, body)), "[DONE]"]
        return web.Response(text="".join(f"data: {each}\n\n" for each in events), content_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None, param: str | None = None) -> web.Response:
    error = {"message": one_line(message), "type": "invalid_request_error", "param": param, "code": code}
    return web.json_response({"error": error}, status=status)
