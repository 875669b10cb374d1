"""Lists a run's checkpoints, and selects the one that the user names by its step, as `latest` or as `best`."""

from dataclasses import dataclass

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.storage.client import StorageClient, run_directory
from nrl_api.errors import UserError, either
from nrl_api.spec.recovery import Best
from nrl_api.status import Status
from nrl_operator.transfer.queries import CheckpointListing, ListCheckpoints


@dataclass(frozen=True)
class CheckpointEntry:
    """A checkpoint as `kubectl nrl checkpoints` lists it. The fields are the keys of its `-o json`."""

    step: int
    path: str
    best: bool
    size: int | None = None
    reward: float | None = None  # Of the step's training batch.
    score: float | None = None  # The value of the metric that makes a checkpoint the best.
    state: str = "reported"  # Or whole, or damaged. Of a program's own checkpoint we know only what it has reported.
    damage: str | None = None


def list_entries(storage: StorageClient, run: Object) -> list[CheckpointEntry]:
    """Returns the run's checkpoints, newest first."""
    status = Status.model_validate(run.get("status", {}))
    query = listing_query(run["spec"], status)
    listing = storage.query(run, run_directory(run), query) if query else None
    return to_entries(status, listing)


def hold(storage: StorageClient, run: Object, selector: str) -> CheckpointEntry:
    """Selects a checkpoint, and has a live run's pruning spare it for `checkpoints.HOLD_SECONDS`."""
    require_weights(run)
    status = Status.model_validate(run.get("status", {}))
    listing = None
    if query := listing_query(run["spec"], status):
        listing = storage.query(run, run_directory(run), query.model_copy(update={"hold": selector}))
        if listing.held is not None:
            selector = str(listing.held)
    return _select(to_entries(status, listing), selector, run["metadata"]["name"])


def require_weights(run: Object) -> None:
    """Raises an error that says where to look instead, if a run of this mode saves no weights."""
    spec = run["spec"]
    if spec.get("mode") not in ("evaluate", "generate"):
        return
    source = spec.get("evaluation", {}).get("run") or spec.get("model", {}).get("fromRun", {}).get("name")
    source = source or spec.get("resumeFrom", {}).get("path", "").partition("/checkpoints/")[0]
    hint = f"; the checkpoints that it read are those of {source}, so name that" if source else ""
    raise UserError(f"{run['metadata']['name']} is in the mode {spec['mode']}, which saves no weights{hint}")


def listing_query(spec: Object, status: Status) -> ListCheckpoints | None:
    """Returns the query that lists the stored checkpoints, or None if the status has all that is known of them."""
    if "entrypoint" in spec or not status.run_directory:
        return None
    return ListCheckpoints(best=Best.of_spec(spec))


def to_entries(status: Status, listing: CheckpointListing | None) -> list[CheckpointEntry]:
    """Returns the checkpoints of the listing, or without one those of the status, newest first."""
    if not listing:
        return [CheckpointEntry(reported.step, reported.path, bool(reported.best)) for reported in status.checkpoints]
    return [
        CheckpointEntry(
            **dict(stored),
            path=f"{status.run_directory}/checkpoints/step-{stored.step}",
            state="whole" if stored.damage is None else "damaged",
        )
        for stored in listing.checkpoints
    ]


def _select(entries: list[CheckpointEntry], selector: str, run_name: str) -> CheckpointEntry:
    """Returns the complete checkpoint that `selector` names: a step, `latest` or `best`."""
    complete = [entry for entry in entries if entry.damage is None]
    if selector.isdecimal():
        matches = [entry for entry in entries if entry.step == int(selector)]
    else:
        matches = [entry for entry in complete if selector == "latest" or entry.best]
    if matches and matches[0].damage is None:
        return matches[0]
    hint = f"choose step {either(entry.step for entry in complete[:20])}" if complete else "it has no complete one"
    if matches:
        raise UserError(f"step {selector} of {run_name} is damaged: {matches[0].damage}; {hint}")
    missing = f"checkpoint of step {selector}" if selector.isdecimal() else f"{selector} checkpoint"
    raise UserError(f"{run_name} has no {missing}; {hint}")
