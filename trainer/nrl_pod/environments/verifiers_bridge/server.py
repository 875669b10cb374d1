"""Plays an episode for each connection: `{task, system_prompt}` in, and `{reward, metrics}` or `{error}` out."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from renderers import create_renderer
from renderers.base import load_tokenizer
from verifiers.v1.clients import ModelContext
from verifiers.v1.clients import base as client_defaults
from verifiers.v1.configs.client import EvalClientConfig, TrainClientConfig
from verifiers.v1.types import SamplingConfig

from nrl_pod.environments.gateway import BACKLOG
from nrl_pod.environments.settings import MAX_MESSAGE_BYTES, ServerSettings, SettingsError
from nrl_pod.environments.verifiers_bridge import runtimes
from nrl_pod.environments.verifiers_bridge.link import CURRENT_LINK, Message, WorkerLink
from nrl_pod.environments.verifiers_bridge.loading import load_environment
from nrl_pod.environments.verifiers_bridge.model_relay import HOSTED_PATH, MODEL, ModelRelay

_ONE_AGENT = (
    "nrl gives an episode one reward, so exactly one run of one agent may use the model that is trained; "
    "give the others a client of their own"
)


class Bridge:
    """One verifiers environment, with its tasks."""

    def __init__(self, settings: ServerSettings, relay: ModelRelay, tokenizer: Path) -> None:
        self.environment = load_environment(settings)
        self._relay = relay
        self._context = _model_context(settings, relay.url, tokenizer)
        self._unread_tasks = iter(self.environment.taskset)
        self._tasks = list(islice(self._unread_tasks, settings.num_tasks))
        if len(self._tasks) < settings.num_tasks:
            raise SettingsError(
                f"name: {settings.name} has {len(self._tasks)} tasks, and the data's rows reach to the number "
                f"{settings.num_tasks - 1}; lower rows or firstRow"
            )

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = await reader.readline()
        if not line:
            writer.close()
            return
        link = WorkerLink(reader, writer)
        CURRENT_LINK.set(link)
        playing = asyncio.create_task(self._play_and_report(json.loads(line), link))
        with suppress(OSError):
            await link.receive_replies()
        playing.cancel()  # The worker has its result, or has given the episode up.
        await asyncio.wait([playing])

    async def _play_and_report(self, request: Message, link: WorkerLink) -> None:
        try:
            result = await self._play(request, link)
        except Exception as error:  # noqa: BLE001 - it is the episode's error
            result = {"error": f"{type(error).__name__}: {error}"}
        with suppress(OSError):
            await link.send(result)

    async def _play(self, request: Message, link: WorkerLink) -> Message:
        task = self._task(request["task"])
        if request["system_prompt"] and task.data.system_prompt is None:
            task = task.with_system_prompt(request["system_prompt"])
        traces = []

        def on_trace(trace: Any) -> None:
            if trace.agent.config.client == self._context.client:
                traces.append(trace)
                if len(traces) == 1:
                    self._relay.links[trace.id] = link

        try:
            episode = await self.environment.run_episode(task, self._context, on_trace=on_trace)
        finally:
            for trace in traces:
                self._relay.links.pop(trace.id, None)
        if len(traces) > 1 or any(not trace.agent.trainable for trace in traces):
            return {"error": _ONE_AGENT}
        return _result(episode, {trace.id for trace in traces})

    def _task(self, number: int) -> Any:
        self._tasks += islice(self._unread_tasks, max(0, number + 1 - len(self._tasks)))
        if number >= len(self._tasks):
            raise IndexError(f"the task set has {len(self._tasks)} tasks, and none of the number {number}")
        return self._tasks[number]


def serve(settings: ServerSettings, folder: Path) -> None:
    asyncio.run(_serve(settings, folder))


async def _serve(settings: ServerSettings, folder: Path) -> None:
    relay = ModelRelay()
    os.environ["PRIME_INFERENCE_URL"] = f"{relay.url}{HOSTED_PATH}/v1"
    runtimes.install()
    # In lockstep no turn is sampled until all episodes have asked, so none may have to wait for another's resources.
    client_defaults.DEFAULT_LIMITS.max_connections = None
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(BACKLOG))
    bridge = await asyncio.to_thread(Bridge, settings, relay, folder / "code/tokenizer")  # It may run a loop itself.
    async with relay.serving(), bridge.environment.serving():
        path = folder / "socket"
        server = await asyncio.start_unix_server(bridge.handle, path, limit=MAX_MESSAGE_BYTES, backlog=BACKLOG)
        await server.serve_forever()


def _model_context(settings: ServerSettings, url: str, tokenizer: Path) -> Any:
    address = {"base_url": f"{url}/v1", "api_key_var": "NRL_UNUSED_KEY"}
    if not settings.renderer:
        return ModelContext(MODEL, EvalClientConfig(**address))
    try:
        client = TrainClientConfig(**address, renderer={"name": settings.renderer}, renderer_model_name=str(tokenizer))
        create_renderer(load_tokenizer(str(tokenizer)), client.renderer, chat_template_kwargs=settings.template_args)
    except (ValueError, AssertionError) as error:
        raise SettingsError(f"renderer: cannot use {settings.renderer} for this model: {error}") from None
    return ModelContext(MODEL, client, SamplingConfig(chat_template_kwargs=settings.template_args))


def _result(episode: Any, trace_ids: set[str]) -> Message:
    """verifiers counts a reward that is missing as 0, and so would turn a grader's time-out into one."""
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        return {"error": f"{errors[-1].type}: {errors[-1].message}" if errors else "the episode failed"}
    trace = next((trace for trace in episode.traces if trace.id in trace_ids), None)
    if trace is None:
        return {"error": _ONE_AGENT}
    if trace.is_timeout and trace.stop_condition != "agent_timeout":
        return {"error": f"the episode ended in a {trace.stop_condition}"}
    if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
        return {"error": f"the reward {unscored[0]} gave no score"}
    parts = {name: reward.score for name, reward in trace.rewards.items()}
    return {"reward": trace.reward, "metrics": trace.metrics | parts}
