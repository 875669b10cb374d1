"""Starts the server for the settings in a gateway's folder, with the libraries' hosted services turned off."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from nrl_pod.environments.settings import ServerSettings, SettingsError

_MODULES = {
    "openenv": "openenv_server",
    "reasoning-gym": "reasoning_gym_server",
    "verifiers": "verifiers_bridge.server",
}
# The libraries read these as they are imported. The environment's own `env` wins.
_DEFAULT_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "ENABLE_WEB_INTERFACE": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


def main(folder: Path) -> None:
    settings = ServerSettings(**json.loads((folder / "settings.json").read_text()))
    offline = {} if settings.allow_egress else {"HF_HUB_OFFLINE": "1"}
    for name, value in (_DEFAULT_VARIABLES | offline).items():
        os.environ.setdefault(name, value)
    _enter_project(folder / "code/project")
    try:
        module = importlib.import_module(f"nrl_pod.environments.{_MODULES[settings.kind]}")
        module.serve(settings, folder)
    except Exception as error:  # noqa: BLE001 - the user's environment can raise anything
        if not isinstance(error, SettingsError):
            traceback.print_exc()
        (folder / "problem").write_text(_describe(error, settings))
        sys.exit(1)


def _enter_project(project: Path) -> None:
    """Puts the project last on the path, so that it hides no library. Processes that the server starts need it too."""
    project.mkdir(exist_ok=True)
    sys.path.append(str(project))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(project)]))
    os.chdir(project)


def _describe(error: Exception, settings: ServerSettings) -> str:
    if isinstance(error, SettingsError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError):
        return f"{text}; add its package to packages, or its file to the project"
    if isinstance(error, OSError) and not settings.allow_egress:
        return f"{text}; if it downloads something, set allowEgress: true"
    return text


if __name__ == "__main__":
    main(Path(sys.argv[1]))
