"""What a run's decisions need to know of another run in its namespace."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nrl_api import names
from nrl_api.schema.base import Json


@dataclass(frozen=True)
class PeerState:
    """A run that this one waits for, that waits for this one, or that is of the same sweep."""

    name: str
    created_at: str = ""
    phase: str | None = None  # None until the operator has seen its latest spec.
    run_directory: str | None = None
    claim: str | None = None
    saves_checkpoints: bool = True  # Whether it is a run of our trainer that changes weights.
    checkpoint_steps: tuple[int, ...] = ()
    is_pruned: bool = False
    awaited_run: str | None = None  # The run of its `model.fromRun`, for as long as it waits for that.
    sweep: str | None = None
    is_active: bool = False  # Whether it has pods, or is getting them.
    awaits_its_turn: bool = False  # Whether it waits only for other runs of its sweep to end.
    scores: Mapping[int, float] = field(default_factory=dict)  # By the step of each comparison.

    @classmethod
    def of(cls, run: Json) -> "PeerState":
        """Reads an RLRun as the API server gives it. It validates nothing, since a run may have many peers."""
        metadata = run["metadata"]
        spec = run["spec"]
        status = run.get("status", {})
        phase = status.get("phase")
        storage = spec.get("storage") or status.get("profile", {}).get("spec", {}).get("storage", {})
        attempts = status.get("attempts")
        has_attempt = bool(attempts) and ("outcome" not in attempts[-1] or "retryAt" in attempts[-1])
        return cls(
            name=metadata["name"],
            created_at=metadata.get("creationTimestamp", ""),
            phase=phase if status.get("observedGeneration") == metadata["generation"] else None,
            run_directory=status.get("runDirectory"),
            claim=storage.get("claimName"),
            saves_checkpoints="entrypoint" not in spec and spec.get("mode", "train") in ("train", "learn"),
            checkpoint_steps=tuple(checkpoint["step"] for checkpoint in status.get("checkpoints", ())),
            is_pruned=names.PRUNED_ANNOTATION in metadata.get("annotations", {}),
            awaited_run=awaited_run(run),
            sweep=sweep_of(run),
            is_active=has_attempt or phase == "Suspending",
            awaits_its_turn=phase in (None, "Queued") and not has_attempt and not spec.get("suspend"),
            scores={score["step"]: score["value"] for score in status.get("sweep", {}).get("scores", ())},
        )


def awaited_run(run: Json) -> str | None:
    """Returns the `model.fromRun.name` of an RLRun that has neither ended nor found that run's directory."""
    status = run.get("status", {})
    if "sourceDirectory" in status or status.get("phase") in names.ENDED_PHASES:
        return None
    name: str | None = run["spec"].get("model", {}).get("fromRun", {}).get("name")
    return name


def sweep_of(run: Json) -> str | None:
    name: str | None = run["metadata"].get("labels", {}).get(names.SWEEP_LABEL)
    return name
