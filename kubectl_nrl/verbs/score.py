"""`kubectl nrl score` runs rewards on completions from a file."""

import importlib
import json
import sys
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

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
    output: options.JsonLinesOutput = None,
) -> None:
    """Run a manifest's rewards on completions from a file. Needs no model and no cluster."""
    from kubectl_nrl.manifest.loading import load
    from nrl_api.spec.training_spec import TrainingSpec

    manifest = load(file, settings, None)
    spec = manifest.run.spec
    if not isinstance(spec, TrainingSpec):
        raise UserError("spec.entrypoint: a program of its own has no rewards to score with")
    if not all(map(find_spec, ("torch", "math_verify"))):
        raise UserError("score needs the trainer; install nrl again with its extra, as nrl[trainer]")
    if not completions.is_file():
        raise UserError(f"--completions: there is no file {completions}")
    path = completions.absolute()
    field = _select_set(spec.data, only)
    # It is imported by name, and so is untyped: a bare install's modules may not import the trainer's libraries.
    standalone = importlib.import_module("nrl_trainer.rewards.standalone")
    with chdir(manifest.folder), redirect_stdout(sys.stderr):  # A reward's prints must not get among the results.
        results = list(standalone.score_file(spec, field, path, Path.cwd()))

    if output:
        for _, result in results:
            print(json.dumps(result))
    else:
        _print_table([result for _, result in results])
    if failed := [(where, result["errors"]) for where, result in results if "errors" in result]:
        where, errors = failed[0]
        first = "; ".join(f"{label}: {error}" for label, error in errors.items())
        raise UserError(one_line(f"rewards failed on {len(failed)} of {len(results)} rows, first on {where}: {first}"))


def _select_set(data: "Data", only: str | None) -> str:
    """Returns the field, under `spec.data`, of the set whose rewards to use."""
    scored = {field: data_set for field, data_set in data.sets.items() if field not in ("warmUp", "expert")}
    if only is None:
        return min(scored, key=lambda field: field.startswith("eval"), default="train")
    by_name = {getattr(data_set, "name", field): field for field, data_set in scored.items()}
    if only not in by_name:
        raise UserError(f"--only: this run has no set {only}; {suggestion(only, list(by_name))}")
    return by_name[only]


def _print_table(results: "list[Json]") -> None:
    labels = list(dict.fromkeys(label for result in results for label in result["parts"]))
    rows = [[result["reward"], *map(result["parts"].get, labels)] for result in results]
    means = []
    for column in zip(*rows, strict=True):
        scores = [score for score in column if score is not None]
        means.append(fmean(scores) if scores else None)
    table: list[list[object]] = [["ROW", "REWARD", *labels]]
    table += [[number, *map(_format_score, row)] for number, row in enumerate(rows, 1)]
    table.append(["mean", *map(_format_score, means)])
    terminal.say(terminal.table(table))


def _format_score(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"
