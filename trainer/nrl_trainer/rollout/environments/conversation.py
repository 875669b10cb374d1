"""What the workflows of all kinds of environment do with an episode's conversation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG
from nrl_trainer.data.readers.generated import task_prompt

if TYPE_CHECKING:
    import aiohttp


def task_number(task: object) -> int:
    """Returns a row's `task`, which a CSV file has as text."""
    if type(task) is int and task >= 0:
        return task
    if isinstance(task, str) and task.isascii() and task.isdigit():
        return int(task)
    raise UserError(f"the column task must hold a task's number, but has {task!r}")


def open_with(episode: Any, task: object, text: str) -> None:
    """Puts the environment's first text in place of a generated row's prompt, or after a prompt of the user's."""
    last = episode.messages[-1]
    if last["content"] == task_prompt(task):
        last["content"] = text
    elif text and last["role"] == "user" and isinstance(last["content"], str):
        last["content"] += f"\n\n{text}"
    elif text:
        episode.messages.append({"role": "user", "content": text})


def system_prompt(episode: Any) -> str | None:
    first = episode.messages[0]
    return first["content"] if first["role"] == "system" else None


def without_thinking(completion: str) -> str:
    return completion.rpartition(CLOSE_TAG)[2].strip()


@asynccontextmanager
async def post_to_endpoint(episode: Any, path: str, body: Json) -> AsyncIterator["aiohttp.ClientResponse"]:
    """Sends a request to the episode's own endpoint. `path` is what follows `/v1/`."""
    import aiohttp

    headers = {"Authorization": f"Bearer {episode.api_key}"}
    url = f"{episode.base_url}/{path}"
    async with aiohttp.request("POST", url, json=body, headers=headers, timeout=aiohttp.ClientTimeout()) as response:
        yield response
