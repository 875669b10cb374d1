"""The only two runtimes that verifiers gets here: the bridge's own pod, and the episode's sandbox."""

import base64
import posixpath
import sys
import uuid
from typing import Any

from verifiers.v1 import runtimes
from verifiers.v1.errors import SandboxError

from nrl_pod.environments.verifiers_bridge import chat_program
from nrl_pod.environments.verifiers_bridge.link import CURRENT_LINK, WorkerError

NO_IMAGE = "nrl-default"  # For a task that names none, and so gets `sandbox.image`.


class PodRuntime(runtimes.SubprocessRuntime):  # type: ignore[misc]
    """verifiers' `subprocess`. Scripts run with the bridge's own packages, since nothing may be installed."""

    async def prepare_uv_script(self, script: str | bytes, *_: object, **__: object) -> list[str]:
        if chat_program.is_source(script):
            return [chat_program.NAME]
        return [sys.executable, await _write_script(self, script, str(self.workdir))]

    async def run_program(self, argv: list[str], env: dict[str, str]) -> Any:
        if argv[0] == chat_program.NAME:
            return await chat_program.run(argv, self, env)
        return await self.run(argv, env)


class SandboxRuntime(runtimes.Runtime):  # type: ignore[misc]
    """Takes the place of `docker`. The episode worker does each call in the episode's sandbox."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = runtimes.DockerRuntimeInfo(**config.model_dump())
        self._link = CURRENT_LINK.get(None)

    async def start(self) -> None:
        if not self._link or self._link.has_used_sandbox:
            raise SandboxError("nrl gives an episode one sandbox, and this task needs another container beside it")
        self._link.has_used_sandbox = True
        image = None if self.config.image == NO_IMAGE else self.config.image
        await self._call("open", image=image, needs_no_network=self.network_restricted)
        if self.config.workdir:
            command = ["sh", "-c", 'mkdir -p -- "$0" && test -w "$0"', self.config.workdir]
            if (await self._call("run", command=command, env={}))["exit_code"]:
                raise SandboxError(
                    f"the task works in {self.config.workdir}, where the sandbox cannot write; "
                    "list it in spec.sandbox.folders"
                )

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        if self.config.workdir:
            argv = ["sh", "-c", 'cd "$0" && exec "$@"', self.config.workdir, *argv]
        result = await self._call("run", command=argv, env=self.process_env(env))
        note = "\nThe command ran out of time." if result["timed_out"] else ""
        return runtimes.ProgramResult(result["exit_code"], result["stdout"], result["stderr"] + note)

    async def prepare_uv_script(self, script: str | bytes, *_: object, **__: object) -> list[str]:
        if chat_program.is_source(script):
            return [chat_program.NAME]
        return ["python3", await _write_script(self, script, "/tmp")]

    async def run_program(self, argv: list[str], env: dict[str, str]) -> Any:
        if argv[0] != chat_program.NAME:
            raise SandboxError("a harness's own program cannot reach the model from the sandbox; use bash or null")
        return await chat_program.run(argv, self, env)

    async def write(self, path: str, data: bytes) -> None:
        await self._call("write", path=self._absolute(path), data=base64.b64encode(data).decode())

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        return base64.b64decode(await self._call("read", path=self._absolute(path), max_bytes=max_bytes))

    def _absolute(self, path: str) -> str:
        return posixpath.join(self.config.workdir or "", path)

    async def _call(self, name: str, **arguments: Any) -> Any:
        assert self._link, "it has started"
        try:
            return await self._link.call(name, **arguments)
        except WorkerError as error:
            raise SandboxError(str(error)) from None


def install() -> None:
    """Makes verifiers take these runtimes, and no other. It has no public way to add one."""
    runtimes._runtime_cls = _runtime_class


def _runtime_class(config: Any) -> type:
    classes = {"subprocess": PodRuntime, "docker": SandboxRuntime}
    if config.type not in classes:
        raise SandboxError(f"nrl does not use the runtime {config.type}; choose docker, which is its sandbox")
    return classes[config.type]


async def _write_script(runtime: Any, script: str | bytes, folder: str) -> str:
    """Returns the script's path. It is written for each use, since a model may have changed an earlier copy."""
    path = f"{folder}/script-{uuid.uuid4().hex}.py"
    await runtime.write(path, script.encode() if isinstance(script, str) else script)
    return path
