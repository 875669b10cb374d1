"""A run's checkpoints, as users name them."""

from dataclasses import dataclass

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.storage.client import StorageClient, run_directory
from nrl_api.errors import UserError, either
from nrl_api.spec.recovery import Best
from nrl_api.status import Status
from nrl_operator.transfer.queries import CheckpointListing, ListCheckpoints


@dataclass(frozen=True)
class CheckpointEntry:
    step: int
    path: str
    best: bool
    size: int | None = None
    reward: float | None = None
    state: str = "reported"  # Or whole, or damaged. Of a program's own checkpoint we know only what it has said.
    damage: str | None = None


def entries(storage: StorageClient, run: Object) -> list[CheckpointEntry]:
    status = Status.model_validate(run.get("status", {}))
    asked = listing_query(run["spec"], status)
    return to_entries(status, storage.query(run, run_directory(run), asked) if asked else None)


def hold(storage: StorageClient, run: Object, wanted: str) -> CheckpointEntry:
    """Chooses a checkpoint, and has a live run's pruning spare it for `checkpoints.HOLD_SECONDS`."""
    status = Status.model_validate(run.get("status", {}))
    asked = listing_query(run["spec"], status)
    stored = storage.query(run, run_directory(run), asked.model_copy(update={"hold": wanted})) if asked else None
    if stored and stored.held is not None:
        wanted = str(stored.held)
    return choose(to_entries(status, stored), wanted, run["metadata"]["name"])


def listing_query(spec: Object, status: Status) -> ListCheckpoints | None:
    """None if the status knows all."""
    if "entrypoint" in spec or not status.run_directory:
        return None
    return ListCheckpoints(best=best_rule(spec))


def best_rule(spec: Object) -> Best:
    """What makes a checkpoint the best, in a spec as the cluster or a run directory holds it."""
    if (given := spec.get("checkpoints", {}).get("best")) is not None:
        return Best.model_validate(given)
    return Best.for_algorithm(spec.get("algorithm", {}).get("name", "grpo"))


def to_entries(status: Status, stored: CheckpointListing | None) -> list[CheckpointEntry]:
    """Newest first."""
    if not stored:
        return [CheckpointEntry(each.step, each.path, bool(each.best)) for each in status.checkpoints]
    return [
        CheckpointEntry(
            **dict(each),
            path=f"{status.run_directory}/checkpoints/step-{each.step}",
            state="whole" if each.damage is None else "damaged",
        )
        for each in stored.checkpoints
    ]


def choose(found: list[CheckpointEntry], wanted: str, name: str) -> CheckpointEntry:
    """`wanted` is a step, `latest` or `best`."""
    whole = [each for each in found if each.damage is None]
    if wanted.isdecimal():
        chosen = [each for each in found if each.step == int(wanted)]
    else:
        chosen = [each for each in whole if wanted == "latest" or each.best]
    if chosen and chosen[0].damage is None:
        return chosen[0]
    steps = f"choose step {either(each.step for each in whole[:20])}" if whole else "it has no whole one"
    if chosen:
        raise UserError(f"step {wanted} of {name} is damaged: {chosen[0].damage}; {steps}")
    which = f"checkpoint of step {wanted}" if wanted.isdecimal() else f"{wanted} checkpoint"
    raise UserError(f"{name} has no {which}; {steps}")
