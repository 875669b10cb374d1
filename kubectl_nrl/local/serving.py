"""Serves or exports a checkpoint of a run directory on this machine, in this process."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from nrl_api.errors import UserError
from nrl_api.protocol.serving import ExportRequest, ServeRequest


def export(request: ExportRequest) -> str:
    """Returns a sentence on where the model is."""
    return str(_trainer_module("export").export(request))


def serve(request: ServeRequest, api_key: str, port: int) -> None:
    """Serves until Ctrl-C."""
    _trainer_module("server", "vllm").serve(request, api_key, port)


def _trainer_module(name: str, *more_packages: str) -> ModuleType:
    """Imports by name, since a bare install's modules may not import the trainer's libraries."""
    if not all(map(find_spec, ("torch", "transformers", *more_packages))):
        raise UserError(
            "a run on this machine needs the trainer for that; install nrl again with its extra, as nrl[trainer]"
        )
    return importlib.import_module(f"nrl_trainer.serving.{name}")
