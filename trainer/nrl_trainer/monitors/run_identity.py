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


def describe_run(assignment: JobConfig, step: int) -> MonitoredRun:
    return MonitoredRun(
        id=assignment.uid or _local_id(assignment.run_directory),
        name=assignment.name,
        project=assignment.spec.project,
        spec=_public(assignment.record({}, {}).spec),
        directory=assignment.run_directory,
        attempt=assignment.attempt,
        step=step,
    )


def without_secrets(text: str) -> str:
    """Libraries quote addresses and keys in their errors."""
    secrets = (value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _LOGIN.sub("***@", text)


def _local_id(directory: str) -> str:
    """Kept in the folder, so that it moves with the run, and a new run at the same path gets another."""
    file = fs.to_path(directory) / "monitor-id"
    with suppress(FileNotFoundError, ValueError):
        return str(uuid.UUID(fs.read(file).decode().strip()))
    new = str(uuid.uuid4())
    OwnedFiles(file.parent).write(file, f"{new}\n".encode())
    return new


def _public(node: Any) -> Any:
    """A pod template can hold anything, and a package's address a password."""
    if isinstance(node, dict):
        return {key: _public(value) for key, value in node.items() if key != "podTemplate"}
    if isinstance(node, list):
        return [_public(item) for item in node]
    return _LOGIN.sub("***@", node) if isinstance(node, str) else node
