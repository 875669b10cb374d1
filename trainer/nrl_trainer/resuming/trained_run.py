"""Another run of our trainer, as a source of weights for `model.fromRun`, an export or a server."""

from dataclasses import dataclass

from nrl_api.errors import UserError, either
from nrl_api.schema.validation import validate
from nrl_api.spec.recovery import Best
from nrl_api.spec.training import Model
from nrl_api.storage import checkpoints, fs
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory

_HOLD_SECONDS = 7 * 86400  # A run may wait in a queue for days between its preflight and its first save.
_MAX_STEPS_IN_HINT = 20


@dataclass(frozen=True)
class TrainedRun:
    """A run directory that holds checkpoints. Errors name `field`, which is the field or the flag that led to it."""

    directory: RunDirectory
    record: RunRecord
    field: str

    @classmethod
    def at(cls, location: str, field: str) -> "TrainedRun":
        directory = RunDirectory(fs.to_path(location).absolute())
        record = directory.record()
        if not record:
            raise UserError(f"{field}: {location} is no run directory, since it has no run.yaml")
        if "entrypoint" in record.spec:
            raise UserError(f"{field}: {record.name} ran an entrypoint, whose checkpoints nrl cannot read")
        return cls(directory, record, field)

    @property
    def model(self) -> Model:
        """The model that the run began with, under a name that means the same from any folder."""
        document = self.record.spec["model"]
        document = document | {"name": self.record.model_folder or document["name"]}
        return validate(Model, document, lambda _: f"{self.directory.path}/run.yaml: spec.model.")

    def hold_checkpoint(self, which: str, holder: str) -> StoredCheckpoint:
        """Returns the checkpoint of a step, `latest` or `best`. The run does not prune it until `holder` lets go."""
        store = self.directory.checkpoints
        step = store.hold(which, Best.of_spec(self.record.spec), holder, _HOLD_SECONDS)
        stored = None if step is None else checkpoints.read(store.folder(step))
        if isinstance(stored, StoredCheckpoint):
            return stored
        steps = [checkpoint.step for checkpoint in store.complete()[:_MAX_STEPS_IN_HINT]]
        hint = f"choose step {either(steps)}" if steps else "it has none at all"
        missing = f"complete checkpoint of step {which}" if which.isdecimal() else f"{which} checkpoint"
        raise UserError(f"{self.field}: {self.record.name} has no {missing}; {hint}")
