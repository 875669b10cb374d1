"""Arguments that several verbs share."""

import re
from typing import Annotated

import typer

from kubectl_nrl.output.resources import OutputFormat

AUTO = "auto"  # The value of a flag that is left to choose by itself.

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"([0-9]{{1,12}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"


def _without_resource(name: str) -> str:
    """Takes what `-o name` prints, too."""
    resource, _, bare = name.rpartition("/")
    return bare if resource.startswith("rlrun") else name


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.", callback=_without_resource)]
File = Annotated[str, typer.Option("--filename", "-f", metavar="FILE", help="The manifest, or - for standard input.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="A.B=C",
        help="Change a field, as in training.steps=20. Several values, as in training.seed=0,1, make a sweep.",
    ),
]
Name = Annotated[str | None, typer.Option("--name", help="Use this name instead of the manifest's.")]
Output = Annotated[OutputFormat | None, typer.Option("--output", "-o", help="Print the resource in this form.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
Context = Annotated[str | None, typer.Option("--context", help="As for kubectl.")]
Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="As for kubectl.")]


def seconds_in(duration: str, flag: str) -> float | None:
    """As kubectl reads it, to which 0 means none."""
    if not re.fullmatch(f"0|(?:{_AMOUNT})+", duration):
        raise typer.BadParameter(f"{flag} takes a duration such as 30s, 5m or 1h30m, and not {duration!r}")
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, duration)) or None
