"""Makes a manifest of a local run again from its run directory, to resume the run or to evaluate it."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.launch import evaluating, run_changes
from kubectl_nrl.launch.preparation import patch_spec
from kubectl_nrl.launch.run_changes import RunChanges
from kubectl_nrl.local import attempts, code_snapshot
from kubectl_nrl.local.launch import launch
from kubectl_nrl.manifest import differences, editing, extends
from kubectl_nrl.manifest.document import FieldPath
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.schema.openapi import dotted
from nrl_api.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class StoredRun:
    """A local run, as its last attempt had it."""

    directory: RunDirectory
    name: str
    spec: Object  # Without defaults, and without the values that may be secrets.
    folder: Path  # Its manifest's.
    file: Path | None

    @classmethod
    def at(cls, path: Path, project: Path | None) -> "StoredRun":
        directory = RunDirectory(path.absolute())
        record = directory.record() if path.is_dir() else None
        if not record:
            raise UserError(f"{path} is no directory of a run that has begun; start one with launch --local")
        if record.uid:
            raise UserError(f"{path} is of a run on a cluster; begin a local one from it with launch --local --from")
        spec = editing.validated(record.name, record.spec).spec.without_defaults()
        spec.pop("resume", None)
        if source := directory.source():  # The record has what `model.fromRun` came to.
            spec["model"] = source.requested
            if spec.get("resumeFrom", {}).get("path") == source.checkpoint:
                del spec["resumeFrom"]

        by_number = attempts.read_all(directory)
        last = by_number[max(by_number)] if by_number else None
        folder = project or Path(last.manifest_folder if last and last.manifest_folder else "")
        if not folder.is_dir():
            raise UserError(f"{record.name} was launched from {folder}, which is gone; name its folder with --project")
        file = Path(last.manifest_file) if last and last.manifest_file else None
        return cls(directory, record.name, spec, folder.absolute(), file)

    def resume(self, changes: RunChanges) -> None:
        """Trains on, with the changes, until the run ends."""
        old = editing.validated(self.name, self.spec).spec
        spec = editing.edited(self.spec, changes.overrides)
        manifest = self._manifest(self.name, spec)
        new = manifest.run.spec
        run_changes.require_changeable(old, editing.validated(self.name, spec).spec)

        saved_steps = [stored.step for stored in self.directory.checkpoints.complete()]
        newest_step = max(saved_steps, default=0)
        step = newest_step if changes.step is None else changes.step
        has_finished = changes.step is None and self.directory.exported_step() == newest_step and self._has_succeeded()
        run_changes.require_steps_left(self.name, old, new, step, has_finished=has_finished)
        if changes.new_code:
            run_changes.require_project(manifest, is_named=True)
        elif new.functions != old.functions:
            run_changes.note_new_modules(old, manifest)
        if changes.step is not None:
            last_step = max((int(row["step"]) for row in self.directory.metrics()), default=0)
            run_changes.confirm_rewind(str(self.directory.path), new, changes, saved_steps, last_step)
            rewind = {"step": changes.step, "count": self.directory.next_attempt()}
            manifest = patch_spec(manifest, {"resume": {"rewind": rewind}})

        for line in differences.describe(self.spec, spec):
            terminal.say(f"Changing {line}")
        launch([manifest], self.directory.path, new_code=changes.new_code, keep_code=not changes.new_code)

    def evaluate(self, checkpoint: str, changes: RunChanges, name: str | None, output: Path | None) -> None:
        """Evaluates in another run directory: `output`, or a new one beside this."""
        path = self.directory.path
        spec = evaluating.evaluation_spec(self.spec, str(path), checkpoint, changes.overrides)
        manifest = self._manifest(name or "evaluation", spec)
        if not changes.new_code:
            self._require_unedited_code(manifest)
        siblings = (path.with_name(f"{path.name}-eval" + f"-{number}" * (number > 1)) for number in count(1))
        launch([manifest], output or next(sibling for sibling in siblings if not sibling.exists()))

    def _has_succeeded(self) -> bool:
        """Whether the last attempt that got as far as training has finished. A later one may have wanted more steps."""
        record = self.directory.record()
        attempt = (
            attempts.read_all(self.directory).get(record.history[-1].attempt) if record and record.history else None
        )
        return bool(attempt and attempt.summary.ended and attempt.summary.ended.outcome == "Succeeded")

    def _require_unedited_code(self, manifest: Manifest) -> None:
        """An evaluation takes a snapshot of its own, so it has the run's rewards only if they are unchanged."""
        if edited_file := code_snapshot.first_edited_file(manifest, self.directory):
            raise UserError(
                f"{edited_file} has changed since the run took it; add --new-code to evaluate with the edits"
            )

    def _manifest(self, name: str, spec: Object) -> Manifest:
        """Returns the manifest of the spec, with the values that the record lacks taken from the file or the shell."""
        spec = copy.deepcopy(spec)
        problems = []
        for field in list(editing.unrecorded_fields(spec)):
            variable = editing.value_at(spec, field[:-1])["name"] if field[0] == "env" else None
            value = self._value_in_file(field, variable)
            origin = str(self.file)
            if value is None and variable:
                value = os.environ.get(variable)
                origin = "this shell"
            if value is None:
                hint = f"export {variable}" if variable else "give it with --set"
                problems.append(f"spec.{dotted(field)}: a run directory does not keep this value; {hint}")
                continue
            terminal.note(
                f"note: a run directory keeps no value of {variable or dotted(field)}, so it is from {origin}"
            )
            editing.value_at(spec, field[:-1])[field[-1]] = value
        if problems:
            raise UserError(*problems)
        return Manifest(editing.validated(name, spec), self.folder, self.file)

    def _value_in_file(self, field: FieldPath, variable: str | None) -> object:
        if not self.file:
            return None
        with suppress(UserError, LookupError, TypeError):  # The file may have been edited or removed.
            root, _ = extends.read(self.file)
            spec = root.plain()["spec"]
            if not variable:
                return editing.value_at(spec, field)
            return {entry["name"]: entry for entry in spec["env"]}[variable]["value"]
        return None
