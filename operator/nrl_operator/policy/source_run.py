"""Has a run wait, with no pods, for the run that its `model.fromRun` names.

The operator only finds that run's directory, and keeps it in the status. From then on the other RLRun may go. The
trainer chooses the checkpoint there.
"""

from dataclasses import dataclass, replace

from nrl_api.spec.from_run import FromRun
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_CHECKPOINTS, Phase
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.peer_state import PeerState


@dataclass(frozen=True)
class Found:
    """The checkpoint exists in this run directory."""

    directory: str


@dataclass(frozen=True)
class NotYet:
    """The checkpoint may still come."""

    message: str


@dataclass(frozen=True)
class Never:
    """No checkpoint of that run can serve this one."""

    message: str


def with_source_directory(observed: Observed) -> Observed:
    """Returns the same observation, whose spec names the other run's directory once the checkpoint is there."""
    spec = observed.spec
    if not (spec and spec.model and spec.model.from_run):
        return observed
    has_ended = observed.status.phase and observed.status.phase.ended
    if not has_ended and not observed.status.source_directory and isinstance(found := look_up(observed, spec), Found):
        observed = observed.with_status(source_directory=found.directory)
    if not observed.status.source_directory:
        return observed
    from_run = spec.model.from_run.model_copy(update={"name": observed.status.source_directory})
    model = spec.model.model_copy(update={"from_run": from_run})
    return replace(observed, spec=spec.model_copy(update={"model": model}))


def look_up(observed: Observed, spec: Spec) -> Found | NotYet | Never | None:
    """Returns how it stands with the awaited checkpoint, or None if the spec names no run to wait for."""
    from_run = spec.model.from_run if spec.model else None
    if not from_run or not from_run.names_a_run or observed.checks_image:
        return None
    name = from_run.name
    peers = {peer.name: peer for peer in observed.peers}
    if cycle := _cycle(observed.owner.name, name, peers):
        return Never(f"spec.model.fromRun: these runs would wait for each other for ever: {' -> '.join(cycle)}")
    source = peers.get(name)
    if not source:
        return NotYet(f"Waiting for the run {name} to exist; if it was deleted, name its directory instead")
    if not source.saves_checkpoints:
        return Never(f"spec.model.fromRun: {name} trains no model with our trainer, so it has no checkpoint to give")
    if source.claim and source.claim != (spec.storage and spec.storage.claim_name):
        return Never(f"spec.model.fromRun: the checkpoints of {name} are on the claim {source.claim}; use that storage")
    if source.is_pruned:
        return Never(f"spec.model.fromRun: the directory of {name} was pruned; name another run")
    return _look_for_checkpoint(from_run, source)


def is_awaited(observed: Observed) -> bool:
    """Whether another run has yet to learn this one's directory."""
    return any(peer.awaited_run == observed.owner.name for peer in observed.peers)


def _look_for_checkpoint(from_run: FromRun, source: PeerState) -> Found | NotYet | Never:
    name = source.name
    step = from_run.step
    steps = source.checkpoint_steps
    if source.run_directory and steps:
        has_succeeded = source.phase == Phase.SUCCEEDED
        if step in steps or (step is None and has_succeeded):
            return Found(source.run_directory)
        if step is not None and step < max(steps) and len(steps) == MAX_CHECKPOINTS:  # It may be too old to be listed.
            return Found(source.run_directory)
        if step is not None and (has_succeeded or step < max(steps)):
            listed = ", ".join(map(str, steps))
            return Never(f"spec.model.fromRun.checkpoint: {name} has no checkpoint of step {step}; it has {listed}")
    message = f"Waiting for the run {name} to " + ("succeed" if step is None else f"save step {step}")
    if source.phase in (Phase.FAILED, Phase.SUSPENDED):
        message += f". It is {source.phase}, so resume it"
    return NotYet(message)


def _cycle(own_name: str, source_name: str, peers: dict[str, PeerState]) -> list[str] | None:
    """Returns the chain of waiting runs from this one back to itself, if there is one."""
    chain = [own_name]
    name: str | None = source_name
    while name and name not in chain:
        chain.append(name)
        name = peers[name].awaited_run if name in peers else None
    return [*chain, own_name] if name == own_name else None
