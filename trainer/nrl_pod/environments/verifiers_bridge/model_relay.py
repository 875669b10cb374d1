"""The model's endpoint on the bridge's loopback address. It hands each request to the worker of its episode."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from nrl_pod.environments.gateway import BACKLOG
from nrl_pod.environments.settings import MAX_MESSAGE_BYTES
from nrl_pod.environments.verifiers_bridge.link import WorkerError, WorkerLink

MODEL = "policy"
HOSTED_PATH = "/hosted"  # Stands in for the hosted service that a judge calls by default.
HOSTED_REFUSAL = "it would call a hosted model by default; give it a base_url, and set allowEgress: true"
_SESSION_HEADER = "X-Session-ID"  # verifiers sends the id of the trace.


class ModelRelay:
    """Serves vLLM's token endpoint and the chat APIs for all episodes."""

    def __init__(self) -> None:
        self.links: dict[str, WorkerLink] = {}  # By the id of the trace.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        app.router.add_get("/v1/models", _models)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.router.add_post("/v1/{path:.+}", self._chat)
        app.router.add_route("*", HOSTED_PATH + "/{path:.*}", _refuse_hosted)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=BACKLOG).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _generate(self, request: web.Request) -> web.Response:
        body = await request.json()
        if body.keys() & {"content_parts", "features"}:
            return _error("nrl cannot train on an environment's images")
        sampling = body["sampling_params"]
        try:
            result = await self._link(request).call(
                "generate",
                token_ids=body["token_ids"],
                max_tokens=sampling.get("max_tokens"),
                stop_token_ids=sampling["stop_token_ids"],
            )
        except WorkerError as error:
            return _error(str(error))
        pairs = zip(result["token_ids"], result["logprobs"], strict=True)
        logprobs = [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob in pairs]
        return web.json_response({"choices": [result | {"logprobs": {"content": logprobs}}]})

    async def _chat(self, request: web.Request) -> web.Response:
        try:
            result = await self._link(request).call("chat", path=request.match_info["path"], body=await request.json())
        except WorkerError as error:
            return _error(str(error))
        return web.Response(status=result["status"], text=result["text"], content_type=result["content_type"])

    def _link(self, request: web.Request) -> WorkerLink:
        if link := self.links.get(request.headers.get(_SESSION_HEADER, "")):
            return link
        raise WorkerError("the request belongs to no episode that may use the model")


async def _models(_: web.Request) -> web.Response:
    """Names no context length. A turn that does not fit comes back empty, so that its episode is still scored."""
    return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})


async def _refuse_hosted(_: web.Request) -> web.Response:
    return _error(HOSTED_REFUSAL)


def _error(message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=400)
