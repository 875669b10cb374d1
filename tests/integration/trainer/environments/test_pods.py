"""What happens on a cluster: the operator's command starts with nothing, and gets all over a connection.

bubblewrap stands in for the pod. The venv is the cached one, where a driver would install its own.
"""

import asyncio
import os
import socket
import sys
from contextlib import contextmanager, nullcontext

import pytest

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.environment_servers import KEY_VARIABLE, servers
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_operator.manifests import environments
from nrl_trainer.rollout.environments import registry, venvs
from nrl_trainer.rollout.environments.connection import ServerClient
from nrl_trainer.sandboxes.bubblewrap_command import start_confined
from tests.support.trainer.environment_bench import EnvironmentBench, environment_spec, job_config_of
from tests.support.trainer.workflow_bench import END

pytestmark = pytest.mark.slow


@contextmanager
def pod(run_spec, listener):
    (service,) = environments.services(run_spec)
    _, *script, _, _ = service.command
    command = [f"{sys.base_prefix}/bin/python3", *script, "--fd", "0"]
    options = {"read_only": [sys.base_prefix], "variables": {KEY_VARIABLE: "key"}, "stdin": listener}
    process = start_confined(SandboxPoolSpec(), command, **options)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def test_a_pod_gets_its_packages_from_the_run_and_so_does_the_one_that_replaces_it(tmp_path, monkeypatch):
    run_spec = environment_spec({"kind": "reasoning-gym", "name": "leg_counting"})
    venv = venvs.ensure(run_spec.environment, "environment", venvs.cache_folder())
    job_config = job_config_of(run_spec, tmp_path, local=False)
    bench = EnvironmentBench(run_spec)
    monkeypatch.setattr(venvs, "ensure", lambda *_: venv)
    monkeypatch.setenv(KEY_VARIABLE, "key")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("NRL_ENV_1_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pod(run_spec, listener), registry.running(job_config) as bench.variables:
            stranger = ServerClient(servers(run_spec)[0], run_spec, os.environ | bench.variables | {KEY_VARIABLE: "x"})
            with pytest.raises(UserError, match="the key is not that of this run"):
                asyncio.run(stranger.connect(nullcontext))
        with pod(run_spec, listener):
            (group,) = bench.groups(lambda _: f"<answer>none</answer>{END}", size=3)
    assert [episode.reward for episode in group.episodes] == [0, 0, 0]
    assert "legs" in group.episodes[0].messages[0]["content"]

    monkeypatch.delattr(venvs, "ensure")  # A later attempt installs nothing.
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("NRL_ENV_1_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        with pytest.raises(RetryableError, match=r"server of spec\.environment was lost"), registry.running(job_config):
            pass
