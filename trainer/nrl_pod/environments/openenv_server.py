"""Serves an OpenEnv application."""

import importlib
from pathlib import Path
from typing import Any

import uvicorn

from nrl_pod.environments.gateway import BACKLOG
from nrl_pod.environments.settings import ServerSettings, SettingsError


def serve(settings: ServerSettings, folder: Path) -> None:
    module_name, _, attribute = settings.name.partition(":")
    if not attribute:
        raise SettingsError(f"name: must be the server's module:app, as in {module_name}:app")
    app: Any = getattr(importlib.import_module(module_name), attribute, None)
    if not hasattr(app, "routes"):
        raise SettingsError(f"name: {module_name} has no application {attribute}; make one with OpenEnv's create_app")
    # No pings: an episode worker may be too busy to answer one in time, and that would end its episode.
    uvicorn.run(app, uds=str(folder / "socket"), backlog=BACKLOG, log_level="warning", ws_ping_interval=None)
