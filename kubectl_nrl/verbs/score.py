import importlib
import json
import sys
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion

if TYPE_CHECKING:
    from nrl_api.schema.base import Json
    from nrl_api.spec.data import Data


def score(
    file: options.File,
    completions: Annotated[
        Path, typer.Option(metavar="FILE", help="Rows with a `completion`, and the columns that the rewards read.")
    ],
    settings: options.Settings = None,
    only: Annotated[
        str | None, typer.Option(metavar="SET", help="Use the rewards of this source or evaluation set.")
    ] = None,
    output: Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print an object a row.")] = None,
) -> None:
    """Run a manifest's rewards on completions from a file. Needs no model and no cluster."""
    from kubectl_nrl.manifest.loading import load
    from nrl_api.spec.root import TrainingSpec

    manifest = load(file, settings, None)
    spec = manifest.run.spec
    if not isinstance(spec, TrainingSpec):
        raise UserError("spec.entrypoint: a program of its own has no rewards to score with")
    if not all(map(find_spec, ("torch", "math_verify"))):
        raise UserError("score needs the trainer; install nrl again with its extra, as nrl[trainer]")
    if not completions.is_file():
        raise UserError(f"--completions: there is no file {completions}")
    path = completions.absolute()
    field = _chosen_set(spec.data, only)
    # By name, and so untyped: what a bare install has may not import what the trainer's extra brings.
    standalone = importlib.import_module("nrl_trainer.rewards.standalone")
    with chdir(manifest.folder), redirect_stdout(sys.stderr):  # A reward's prints must not get among the results.
        results = list(standalone.score_file(spec, field, path, Path.cwd()))

    if output:
        for _, result in results:
            print(json.dumps(result))
    else:
        _describe([result for _, result in results])
    if failed := [(where, result["errors"]) for where, result in results if "errors" in result]:
        where, errors = failed[0]
        first = "; ".join(f"{label}: {error}" for label, error in errors.items())
        raise UserError(one_line(f"rewards failed on {len(failed)} of {len(results)} rows, first on {where}: {first}"))


def _chosen_set(data: "Data", only: str | None) -> str:
    """Its field under `spec.data`."""
    scored = {field: data_set for field, data_set in data.sets.items() if field not in ("warmUp", "expert")}
    if only is None:
        return min(scored, key=lambda field: field.startswith("eval"), default="train")
    by_name = {getattr(data_set, "name", field): field for field, data_set in scored.items()}
    if only not in by_name:
        raise UserError(f"--only: this run has no set {only}; {suggestion(only, list(by_name))}")
    return by_name[only]


def _describe(results: "list[Json]") -> None:
    labels = list(dict.fromkeys(label for result in results for label in result["parts"]))
    rows = [[result["reward"], *map(result["parts"].get, labels)] for result in results]
    known = ([value for value in column if value is not None] for column in zip(*rows, strict=True))
    means = [fmean(values) if values else None for values in known]
    lines = [(name, *map(_figure, values)) for name, values in (*enumerate(rows, 1), ("mean", means))]
    terminal.say(terminal.table([("ROW", "REWARD", *labels), *lines]))


def _figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"
