"""Decides where an attempt begins, and refuses to go on from another experiment's weights."""

from importlib import metadata

from nrl_api import __version__
from nrl_api.assignment import Assignment
from nrl_api.base import Json
from nrl_api.errors import UserError
from nrl_api.run_directory import FORMAT_VERSION, Manifest, RunDirectory, RunRecord
from nrl_api.spec import Spec

_LIBRARIES = ("torch", "transformers", "ray", "vllm", "megatron-core", "transformer-engine")


def describe(assignment: Assignment, fingerprints: dict[str, str | None]) -> RunRecord:
    spec = assignment.spec.document()
    # Others can read the run directory, and people do put tokens in plain values.
    for variable in spec.get("env", []):
        if "value" in variable:
            variable["value"] = "(not recorded)"
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return RunRecord(
        format_version=FORMAT_VERSION,
        name=assignment.name,
        uid=assignment.uid,
        spec=spec,
        versions={"nrl": __version__} | installed,
        fingerprints={name: value for name, value in fingerprints.items() if value},
    )


def model_commit(directory: RunDirectory, spec: Spec) -> str | None:
    """The hub commit that the checkpoints descend from."""
    record = directory.record()
    resumes = record and directory.checkpoints() and record.spec["model"] == spec.model.document()
    return record.fingerprints.get("model") if record and resumes else None


def starting_point(directory: RunDirectory, record: RunRecord) -> Manifest | None:
    """The checkpoint to go on from. Writes nothing."""
    before, checkpoints = directory.record(), directory.checkpoints()
    newest = directory.manifest(checkpoints[0].step) if checkpoints else None
    if before and newest:
        then, now = _identity(before), _identity(record)
        if changed := [name for name in now if now[name] != then[name]]:
            raise UserError(
                f"{' and '.join(changed)} changed since {directory.path} was trained; "
                "change it back to resume, or use a new run directory"
            )
        if record.spec["training"]["steps"] < newest.step:
            raise UserError(
                f"spec.training.steps: the run is at step {newest.step} already; ask for at least that many"
            )
    return newest


def begin(directory: RunDirectory, record: RunRecord, checkpoint: Manifest | None) -> None:
    before = directory.record()
    directory.write_record(record.model_copy(update={"exported_step": before.exported_step if before else None}))
    directory.rewind(checkpoint.step if checkpoint else 0)


def _identity(record: RunRecord) -> Json:
    """The data counts by its rows, so that a file may move."""
    data = record.spec["data"]
    return {
        "spec.model": record.spec["model"],
        "spec.algorithm.name": record.spec["algorithm"]["name"],
        "spec.data": data | {"train": data["train"] | {"path": None}},
        "the rows of spec.data.train": record.fingerprints["data"],
    }
