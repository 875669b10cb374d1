"""The arguments and flags that several verbs share."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from kubectl_nrl.output.resources import OutputFormat

AUTO = "auto"  # The value of a flag that is left to choose by itself.

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"([0-9]{{1,12}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})"


def _without_resource(name: str) -> str:
    """Strips `rlrun.nrl.dev/`, so that what `-o name` prints is taken as a name too."""
    return re.sub(r"^rlruns?(\.[a-z0-9.]+)?/(?=[^/]*$)", "", name)


def _optional_without_resource(name: str | None) -> str | None:
    return name and _without_resource(name)


def checkpoint_selector(selector: str) -> str:
    """Returns the value of `--checkpoint`, once it is known to be a step, `latest` or `best`."""
    if not re.fullmatch(r"[0-9]{1,9}|latest|best", selector):
        raise typer.BadParameter(f"--checkpoint takes a step, latest or best, and not {selector!r}")
    return selector


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.", callback=_without_resource)]
RunOrDirectory = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="The run's name; or a run directory, by name, path or URI.", callback=_without_resource
    ),
]
OptionalRun = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="The run's name.", callback=_optional_without_resource)
]
Selector = Annotated[
    str | None, typer.Option("--selector", "-l", help="The runs with these labels, such as nrl.dev/sweep=gsm8k.")
]
Claim = Annotated[str | None, typer.Option(help="The claim of a run directory. Unset: those that runs here use.")]
Secret = Annotated[str | None, typer.Option(help="The Secret with the keys for a run directory's URI.")]
Edits = Annotated[
    list[str] | None, typer.Option("--set", metavar="A.B=C", help="Change a field, as in training.steps=20.")
]
Follow = Annotated[bool, typer.Option("--follow", help="Show progress, and exit with the outcome.")]
Checkpoint = Annotated[
    str, typer.Option(metavar="STEP|latest|best", help="The checkpoint to take.", callback=checkpoint_selector)
]
NewCode = Annotated[bool, typer.Option("--new-code", help="Take the project's code as it is now.")]
ProjectFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="The manifest's folder, if it is not this one."),
]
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


def require_name_or_selector(name: str | None, selector: str | None) -> None:
    """An empty selector would match every run, so it counts as none."""
    if bool(name) == bool(selector and selector.strip()):
        raise typer.BadParameter("name one run, or select several with -l, as in -l nrl.dev/sweep=gsm8k")


def parse_duration(duration: str, flag: str) -> float | None:
    """Returns the seconds of a duration such as `1h30m`. As for kubectl, 0 means none, and gives None."""
    if not re.fullmatch(f"0|(?:{_AMOUNT})+", duration):
        raise typer.BadParameter(f"{flag} takes a duration such as 30s, 5m or 1h30m, and not {duration!r}")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, duration)) or None
