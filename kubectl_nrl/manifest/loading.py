"""Makes validated runs of a user's manifest.

    file -> merge over its bases -> apply --set and --name -> rebase the bases' paths -> validate

From `--set` on, the steps are taken once for each run of a sweep.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kubectl_nrl.manifest import base_paths, extends, reading, sweep
from kubectl_nrl.manifest.document import FieldPath, ManifestNode, ValueOrigin
from kubectl_nrl.manifest.overrides import Override
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import SWEEP_LABEL
from nrl_api.rlrun import RLRun, model_for
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate
from nrl_api.spec import unused_fields

NAME_THE_MODEL = "name the hub's model or a folder here, as with --set model.fromRun=null --set model.name=NAME"


@dataclass(frozen=True)
class Manifest:
    """A validated run, with the folder that its relative paths start from."""

    run: RLRun
    folder: Path
    file: Path | None = None  # None if it was not read from one.


def load(file: str, settings: Sequence[str] | None = None, name: str | None = None) -> Manifest:
    """Loads one run, and refuses a sweep. `settings` are the values of `--set`, and the file `-` is standard input."""
    return load_runs(file, single_settings(settings), name)[0]


def single_settings(settings: Sequence[str] | None) -> list[Override]:
    """Parses the values of `--set` for a command that takes no sweep."""
    overrides = sweep.parse_settings(settings or ())
    if axes := sweep.axes(overrides):
        raise UserError(
            f"--set {axes[0].label}: several values make a sweep, but this command takes one run; "
            "give one value, or write \\, to keep a comma"
        )
    return overrides


def load_all(file: str, settings: Sequence[str] | None = None, name: str | None = None) -> list[Manifest]:
    """Loads one run, or all runs of a sweep. It is an error if any of them is invalid."""
    return load_runs(file, sweep.parse_settings(settings or ()), name)


def warn_of_fields_without_effect(manifests: list[Manifest]) -> None:
    warnings = [warning for manifest in manifests for warning in unused_fields.warnings(manifest.run.spec)]
    for warning in dict.fromkeys(warnings):
        terminal.note(f"warning: {warning}")


def load_runs(source: str | Json, overrides: list[Override], name: str | None) -> list[Manifest]:
    """Loads the runs of a file, or of a manifest that is given as a mapping, whose paths start from here."""
    path = Path(source) if isinstance(source, str) and source != "-" else None
    folder = reading.folder_of(path)
    points = sweep.points(overrides)
    if isinstance(source, str):
        root, bases = extends.read(path)
    else:
        root, bases = ManifestNode.of(source, lambda _: ValueOrigin("the manifest", folder)), []
    runs: list[RLRun] = []
    points_by_problem: dict[str, list[sweep.Point]] = {}
    for point in points:
        try:
            with_flags = _apply_flags(root, point, name)
            runs.append(_validate(with_flags, folder, bases))
        except UserError as error:
            for problem in dict.fromkeys(error.problems):
                points_by_problem.setdefault(problem, []).append(point)
    if points_by_problem:
        problems = [problem + _which_runs(failed, len(points)) for problem, failed in points_by_problem.items()]
        raise UserError(*problems)
    if len(runs) > 1:
        runs = _name_and_label_sweep(runs, points)
    return [Manifest(run, folder, path and path.absolute()) for run in runs]


def _apply_flags(root: ManifestNode, point: sweep.Point, name: str | None) -> ManifestNode:
    for override, value in point:
        root = _set_field(root, override.field, value, "--set")
    if name is not None:
        root = _set_field(root, ("metadata", "name"), name, "--name")
    return root


def _set_field(root: ManifestNode, field: FieldPath, value: object, flag: str) -> ManifestNode:
    return root.put(field, ManifestNode.of(value, lambda _: ValueOrigin(flag)))


def _validate(root: ManifestNode, folder: Path, bases: list[Path]) -> RLRun:
    if bases:
        root = base_paths.rebase(root, folder)
    document = root.plain()
    run = validate(model_for(document), document, root.error_prefix)
    if bases and (errors := base_paths.unreachable_code_errors(root, run.spec, folder, bases)):
        raise UserError(*errors)
    return run


def _which_runs(failed: list[sweep.Point], total: int) -> str:
    """Returns the end of an error message that says which runs of a sweep have the error, unless all do."""
    if len(failed) == total:
        return ""
    first = "first " if len(failed) > 1 else ""
    return f" (in {len(failed)} of {total} runs, {first}with {sweep.describe(failed[0])})"


def _name_and_label_sweep(runs: list[RLRun], points: list[sweep.Point]) -> list[RLRun]:
    documents = [run.document() for run in runs]
    for document, point in zip(documents, points, strict=True):
        first = points[documents.index(document)]
        if first is not point:
            raise UserError(f"--set: {sweep.describe(first)} and {sweep.describe(point)} make the same run; drop one")
    if len({run.metadata.name for run in runs}) > 1:
        raise UserError("--set metadata.name: a sweep names its runs after one name; give one")
    if len({run.metadata.namespace for run in runs}) > 1:
        raise UserError("--set metadata.namespace: a sweep runs in one namespace; give one")
    sweep_name = runs[0].metadata.name
    named_runs = []
    for run, name in zip(runs, sweep.run_names(sweep_name, points), strict=True):
        labels = (run.metadata.labels or {}) | {SWEEP_LABEL: sweep_name}
        metadata = run.metadata.model_copy(update={"name": name, "labels": labels})
        named_runs.append(run.model_copy(update={"metadata": metadata}))
    return named_runs
