"""Names a run to the monitors, and keeps its secrets from them and from what they say."""

import os
import re
import uuid
from contextlib import suppress
from typing import Any

from nrl_api.protocol.job_config import JobConfig
from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles
from nrl_trainer.monitors.protocol import MonitoredRun

_LOGIN = re.compile(r"(?<=://)[^\s/]+@")
_SECRET_NAME = re.compile("KEY|TOKEN|PASSWORD|SECRET")
_SHORTEST_SECRET = 4  # Shorter values, such as 1, are switches.


def describe_run(job_config: JobConfig, step: int) -> MonitoredRun:
    """Returns what the monitors are told of an attempt that goes on after `step`."""
    return MonitoredRun(
        id=job_config.uid or _local_id(job_config.run_directory),
        name=job_config.name,
        project=job_config.spec.project,
        spec=_redact_spec(job_config.record({}, {}).spec),
        directory=job_config.run_directory,
        attempt=job_config.attempt,
        step=step,
    )


def without_secrets(text: str) -> str:
    """Masks logins and the values of secret variables, which libraries quote in their errors."""
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    secrets = [value for value in values if len(value) >= _SHORTEST_SECRET]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _LOGIN.sub("***@", text)


def _local_id(directory: str) -> str:
    """Returns a local run's id. It is in the folder, so it moves with the run, and a new run there gets another."""
    file = fs.to_path(directory) / "monitor-id"
    with suppress(FileNotFoundError, ValueError):
        return str(uuid.UUID(fs.read(file).decode().strip()))
    run_id = str(uuid.uuid4())
    OwnedFiles(file.parent).write(file, f"{run_id}\n".encode())
    return run_id


def _redact_spec(node: Any) -> Any:
    """Removes pod templates, which can hold anything, and masks logins, which a package's address can hold."""
    if isinstance(node, dict):
        return {key: _redact_spec(value) for key, value in node.items() if key != "podTemplate"}
    if isinstance(node, list):
        return [_redact_spec(item) for item in node]
    return _LOGIN.sub("***@", node) if isinstance(node, str) else node
