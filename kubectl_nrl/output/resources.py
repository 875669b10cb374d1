"""Prints runs as kubectl prints resources: by name, as JSON or as YAML."""

import json
from enum import StrEnum
from typing import Any

from kubectl_nrl.output import terminal
from nrl_api.names import GROUP


class OutputFormat(StrEnum):
    """The values of `-o`."""

    JSON = "json"
    YAML = "yaml"
    NAME = "name"


def reference(run: dict[str, Any]) -> str:
    """Returns the run's name as kubectl prints it, such as `rlrun.nrl.dev/gsm8k`."""
    return f"rlrun.{GROUP}/{run['metadata']['name']}"


def one_or_list(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the only run, or else a Kubernetes `List` of the runs."""
    return runs[0] if len(runs) == 1 else {"apiVersion": "v1", "kind": "List", "items": runs}


def show(document: dict[str, Any], output_format: OutputFormat) -> None:
    """Prints a run or a list of runs. JSON and YAML escape control characters by themselves."""
    if output_format is OutputFormat.NAME:
        for run in document.get("items", [document]):
            terminal.say(reference(run))
    elif output_format is OutputFormat.JSON:
        print(json.dumps(document, indent=2))
    else:
        from nrl_api.schema import yaml_text

        print(yaml_text.dump(document), end="")
