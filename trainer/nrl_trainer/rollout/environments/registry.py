"""Gives the function that plays an environment's episodes, and brings up the servers that it talks to."""

import asyncio
import json
import logging
import os
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.environment import Environment
from nrl_api.spec.environment_servers import KEY_VARIABLE, EnvironmentServer, servers
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.environments import archives, local_server, venvs
from nrl_trainer.rollout.environments.connection import ServerClient, archives_variable
from nrl_trainer.rollout.environments.openenv import OpenEnvWorkflow
from nrl_trainer.rollout.environments.reasoning_gym import ReasoningGymWorkflow
from nrl_trainer.rollout.environments.verifiers import VerifiersWorkflow
from nrl_trainer.sandboxes.bubblewrap import require_bubblewrap

log = logging.getLogger(__name__)


def episode_function(environment: Environment, field: str, spec: TrainingSpec) -> Callable[..., Awaitable[Any]]:
    """Returns an async workflow for `spec.<field>`. It connects to nothing until it is called."""
    server = next(server for server in servers(spec) if field in server.fields)
    client = ServerClient(server, spec, os.environ)
    if environment.kind == "openenv":
        return OpenEnvWorkflow(client, environment).play
    if environment.kind == "verifiers":
        return VerifiersWorkflow(client, spec).play
    return ReasoningGymWorkflow(client).play


@contextmanager
def running(job_config: TrainingJobConfig, tokenizer: Any = None) -> Iterator[dict[str, str]]:
    """Gives the variables that episode workers need, once each of the run's environments has started.

    An environment with a `renderer` needs the policy's `tokenizer`.
    """
    spec = job_config.spec
    variables: dict[str, str] = {}
    with ExitStack() as stack:
        for server in servers(spec):
            if not server.environment.name:
                _require_address(server)
                continue
            if job_config.local:
                key = variables.setdefault(KEY_VARIABLE, secrets.token_hex(16))
                variables |= stack.enter_context(_running_locally(job_config, server, key, tokenizer))
            else:
                variables |= _store_archives(job_config, server, tokenizer)
            log.info("Starting the environment %s", server.environment.name)
            try:
                asyncio.run(_start(ServerClient(server, spec, os.environ | variables)))
            except InfrastructureFault as fault:
                raise RetryableError(str(fault)) from None
        yield variables


def _require_address(server: EnvironmentServer) -> None:
    """An image's own server has its address from the operator, or in a local run from the user."""
    if server.variable not in os.environ:
        raise UserError(
            f"spec.{server.fields[0]}.image: no pod starts here; give name as module:app, "
            f"or run the server yourself and set {server.variable}"
        )


@contextmanager
def _running_locally(
    job_config: TrainingJobConfig, server: EnvironmentServer, key: str, tokenizer: Any
) -> Iterator[dict[str, str]]:
    require_bubblewrap()
    venv = venvs.ensure(server.environment, server.fields[0], venvs.cache_folder())
    with tempfile.TemporaryDirectory(prefix="nrl-environment-") as folder:
        code = archives.store_code(job_config, server, tokenizer, Path(folder))
        with local_server.running(server, venv, key, Path(folder)) as address:
            yield {server.variable: address, archives_variable(server): json.dumps({"code": str(code)})}


def _store_archives(job_config: TrainingJobConfig, server: EnvironmentServer, tokenizer: Any) -> dict[str, str]:
    """Puts the archives where each episode worker can read them, since any may be the first to reach a new pod."""
    folder = RunDirectory(job_config.run_directory).code
    stored = {"code": archives.store_code(job_config, server, tokenizer, folder)}
    if not server.environment.image:
        stored["packages"] = archives.store_packages(server, folder)
    return {archives_variable(server): json.dumps({name: str(file) for name, file in stored.items()})}


async def _start(client: ServerClient) -> None:
    """The first connection starts the server, so a mistake in its settings shows before any model is loaded."""
    connection = await client.connect(nullcontext)
    connection.close()
