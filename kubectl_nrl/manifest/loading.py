"""Makes runs of a user's manifest, its bases, `--set` and `--name`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kubectl_nrl.manifest import base_paths, extends, reading, sweep
from kubectl_nrl.manifest.document import FieldPath, ManifestNode, ValueOrigin
from kubectl_nrl.manifest.overrides import Override
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun, model_for
from nrl_api.schema.validation import validate
from nrl_api.spec import unused_fields


@dataclass(frozen=True)
class Manifest:
    run: RLRun
    folder: Path  # What its relative paths start from.


def load(file: str, settings: Sequence[str] | None = None, name: str | None = None) -> Manifest:
    """For verbs that take one run."""
    given = sweep.read(settings or ())
    if axes := sweep.axes(given):
        raise UserError(
            f"--set {axes[0].path}: several values make a sweep, but this command takes one run; "
            "give one value, or write \\, to keep a comma"
        )
    return _load(file, given, name)[0]


def load_all(file: str, settings: Sequence[str] | None = None, name: str | None = None) -> list[Manifest]:
    """One run, or those of a sweep, if all are valid."""
    return _load(file, sweep.read(settings or ()), name)


def warn_of_fields_without_effect(manifests: list[Manifest]) -> None:
    for line in dict.fromkeys(line for manifest in manifests for line in unused_fields.warnings(manifest.run.spec)):
        terminal.note(f"warning: {line}")


def _load(file: str, given: list[Override], name: str | None) -> list[Manifest]:
    path = None if file == "-" else Path(file)
    folder = reading.folder_of(path)
    points = sweep.points(given)
    draft, bases = extends.read(path)
    runs: list[RLRun] = []
    failed: dict[str, list[sweep.Point]] = {}
    for point in points:
        try:
            runs.append(_run(_changed(draft, point, name), folder, bases))
        except UserError as error:
            for problem in dict.fromkeys(error.problems):
                failed.setdefault(problem, []).append(point)
    if failed:
        raise UserError(*(problem + _which(some, len(points)) for problem, some in failed.items()))
    return [Manifest(run, folder) for run in (_as_sweep(runs, points) if len(runs) > 1 else runs)]


def _changed(draft: ManifestNode, point: sweep.Point, name: str | None) -> ManifestNode:
    for override, value in point:
        draft = _put(draft, override.place, value, "--set")
    return draft if name is None else _put(draft, ("metadata", "name"), name, "--name")


def _put(draft: ManifestNode, place: FieldPath, value: object, flag: str) -> ManifestNode:
    return draft.put(place, ManifestNode.of(value, lambda _: ValueOrigin(flag)))


def _run(written: ManifestNode, folder: Path, bases: list[Path]) -> RLRun:
    draft = base_paths.rebase(written, folder) if bases else written
    document = draft.plain()
    run = validate(model_for(document), document, lambda place: f"{draft.at(*place).origin.where}: ")
    if bases and (problems := base_paths.unreachable_code_errors(draft, run.spec, folder, bases)):
        raise UserError(*problems)
    return run


def _which(some: list[sweep.Point], total: int) -> str:
    if len(some) == total:
        return ""
    return f" (in {len(some)} of {total} runs, {'first ' if len(some) > 1 else ''}with {sweep.describe(some[0])})"


def _as_sweep(runs: list[RLRun], points: list[sweep.Point]) -> list[RLRun]:
    documents = [run.document() for run in runs]
    for document, point in zip(documents, points, strict=True):
        if (first := points[documents.index(document)]) is not point:
            raise UserError(f"--set: {sweep.describe(first)} and {sweep.describe(point)} make the same run; drop one")
    if len(bases := {run.metadata.name for run in runs}) > 1:
        raise UserError("--set metadata.name: a sweep names its runs after one name; give one")
    if len({run.metadata.namespace for run in runs}) > 1:
        raise UserError("--set metadata.namespace: a sweep runs in one namespace; give one")
    (base,) = bases
    named = []
    for run, name in zip(runs, sweep.names(base, points), strict=True):
        labels = (run.metadata.labels or {}) | {sweep.LABEL: base}
        metadata = run.metadata.model_copy(update={"name": name, "labels": labels})
        named.append(run.model_copy(update={"metadata": metadata}))
    return named
