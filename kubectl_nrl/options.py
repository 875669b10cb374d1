"""The arguments and flags that several verbs share."""

import re
from typing import Annotated, Literal

import typer

from kubectl_nrl.output.resources import OutputFormat

AUTO = "auto"  # The value of a flag that is left to choose by itself.

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"([0-9]{{1,12}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})"


def _without_resource(name: str) -> str:
    """Strips `rlrun.nrl.dev/`, so that what `-o name` prints is taken as a name too."""
    resource, _, bare_name = name.rpartition("/")
    return bare_name if resource.startswith("rlrun") else name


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
JsonOutput = Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print them in this form.")]
JsonLinesOutput = Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print an object a row.")]
Output = Annotated[OutputFormat | None, typer.Option("--output", "-o", help="Print the resource in this form.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
Context = Annotated[str | None, typer.Option("--context", help="As for kubectl.")]
Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="As for kubectl.")]


def parse_duration(duration: str, flag: str) -> float | None:
    """Returns the seconds of a duration such as `1h30m`. As for kubectl, 0 means none, and gives None."""
    if not re.fullmatch(f"0|(?:{_AMOUNT})+", duration):
        raise typer.BadParameter(f"{flag} takes a duration such as 30s, 5m or 1h30m, and not {duration!r}")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, duration)) or None
