"""What a workflow gets as `episode.sandbox`. The public names are those of the documented API."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from urllib.parse import urlsplit

from nrl_trainer.rollout.workflows.episode_try import EpisodeTry
from nrl_trainer.sandboxes.async_sandbox import AsyncSandbox, await_in_thread
from nrl_trainer.sandboxes.protocol import CommandResult


class EpisodeSandbox:
    """The sandbox of a plain workflow. The episode leases one at the first use, and keeps it until it ends."""

    def __init__(self, episode_try: EpisodeTry, endpoint_url: Callable[[], str]) -> None:
        self._try = episode_try
        self._endpoint_url = endpoint_url
        self._base_url: str | None = None

    @property
    def base_url(self) -> str:
        """The address of the episode's endpoint within the sandbox, which has no way to it until this is read."""
        if not self._base_url:
            url = urlsplit(self._endpoint_url())
            assert url.port, "the endpoint has a port of its own"
            with self._try.using_sandbox() as sandbox:
                self._base_url = url._replace(netloc=f"{url.hostname}:{sandbox.expose(url.port)}").geturl()
        return self._base_url

    def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        with self._try.using_sandbox() as sandbox:
            return sandbox.run(command, stdin, timeout, env=env)

    def write(self, path: str, data: str | bytes) -> None:
        with self._try.using_sandbox() as sandbox:
            sandbox.write(path, data)

    def read(self, path: str) -> str:
        with self._try.using_sandbox() as sandbox:
            return sandbox.read(path)

    def read_bytes(self, path: str) -> bytes:
        with self._try.using_sandbox() as sandbox:
            return sandbox.read_bytes(path)


class AsyncEpisodeSandbox(AsyncSandbox):
    """The sandbox of an async workflow, which awaits each of `EpisodeSandbox`'s members."""

    def __init__(self, blocking: EpisodeSandbox) -> None:
        super().__init__(blocking)
        self._episode_sandbox = blocking

    @property
    def base_url(self) -> Awaitable[str]:
        return await_in_thread(lambda: self._episode_sandbox.base_url)
