"""Loads a verifiers environment, with each of its agents in a runtime of ours, and refuses its hosted defaults."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any

from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.runtimes import DockerConfig, SubprocessConfig
from verifiers.v1.utils import loaders

from nrl_pod.environments.settings import ServerSettings, SettingsError
from nrl_pod.environments.verifiers_bridge.model_relay import HOSTED_PATH, HOSTED_REFUSAL
from nrl_pod.environments.verifiers_bridge.runtimes import NO_IMAGE

VERSION = "0.4.0"
_OFFLINE_HARNESSES = ("bash", "null")


def load_environment(settings: ServerSettings) -> Any:
    """Returns the `Env`."""
    if (version := metadata.version("verifiers")) != VERSION:
        raise SettingsError(f"image: has verifiers {version}; install {VERSION}")
    taskset = settings.args.get("taskset") or {}
    if not isinstance(taskset, dict) or "id" in taskset:
        raise SettingsError("args.taskset: takes the task set's settings, and name its id")
    try:
        config = loaders.resolve_env_config(settings.args | {"taskset": taskset | {"id": settings.name}})
    except ValueError as error:
        raise SettingsError(f"args: {_summary(error)}") from None
    for path, address in _addresses(config.model_dump(mode="json"), "args"):
        if PRIME_INFERENCE_HOST in address or f"{HOSTED_PATH}/" in address:
            raise SettingsError(f"{path}: {HOSTED_REFUSAL}")
    harnesses = config.agent_harnesses()
    agents = {
        name: agent.model_copy(update={"runtime": _runtime_for(name, agent, harnesses[name], settings)})
        for name, agent in agent_config_fields(config).items()
    }
    return loaders.load_environment(config.model_copy(update=agents))


def _runtime_for(agent_name: str, agent: Any, harness_config: Any, settings: ServerSettings) -> Any:
    """Gives a sandbox to an agent that runs the model's code, which in the bridge's pod could reach the rewards."""
    where = f"args.{agent_name}"
    chosen = ((settings.args.get(agent_name) or {}).get("runtime") or {}).get("type")
    if chosen not in (None, "subprocess", "docker"):
        raise SettingsError(
            f"{where}.runtime.type: nrl does not use {chosen}; remove it, or choose docker, its sandbox"
        )
    if harness_config.id in loaders.builtin_harness_ids() and harness_config.id not in _OFFLINE_HARNESSES:
        raise SettingsError(
            f"{where}.harness.id: {harness_config.id} installs its program from the network; choose bash or null"
        )
    if getattr(harness_config, "search", False):
        raise SettingsError(f"{where}.harness.search: it calls a hosted service; remove it")
    harness = loaders.harness_class(harness_config.id)
    runs_code = harness.EXECUTES_CODE or harness.NEEDS_CONTAINER
    if runs_code and chosen == "subprocess":
        raise SettingsError(f"{where}.runtime.type: the harness {harness_config.id} runs the model's code; remove it")
    needs_sandbox = runs_code or agent.runtime.type == "docker" or loaders.task_type(settings.name).NEEDS_CONTAINER
    if not needs_sandbox:
        return SubprocessConfig()
    if not settings.has_sandboxes:
        raise SettingsError(
            f"{where}: with the harness {harness_config.id} it needs a sandbox; add sandbox: {{}} to the spec, "
            f'or if the tasks need no shell, set {where}.harness.id: "null"'
        )
    kept = (
        agent.runtime.model_dump(include={"image", "workdir", "allow", "block"})
        if agent.runtime.type == "docker"
        else {}
    )
    if kept.get("image") in (None, DockerConfig().image):
        kept["image"] = NO_IMAGE
    return DockerConfig(**kept)


def _addresses(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Yields the path and the `base_url` of each client in a config, such as a judge's."""
    if isinstance(value, dict):
        if isinstance(value.get("base_url"), str):
            yield path, value["base_url"]
        for key, item in value.items():
            yield from _addresses(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _addresses(item, f"{path}[{index}]")


def _summary(error: Any) -> str:
    """Words one of pydantic's errors in a line."""
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
