"""What the operator reports. It is also all the state that the operator has."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, JsonValue

from nrl_api.causes import Cause
from nrl_api.schema.base import Record
from nrl_api.schema.string_types import Size

MAX_ATTEMPTS = 20
MAX_CHECKPOINTS = 20
MAX_EVALUATIONS = 10
MAX_METRICS = 100
MAX_METRIC_NAME = 160
MAX_TAIL_LINES = 20
MAX_LAST_LINES = 8
MAX_AVOIDED_NODES = 32
MAX_PROBLEMS = 16
MAX_PAUSES = 16
MAX_CURVE_POINTS = 60
HEALTH_WINDOW = 5  # The steps by which a run is judged to learn nothing, or to have collapsed.
LARGE_REWARD_ERROR_SHARE = 0.1
LARGE_LOGPROB_GAP = 0.2  # bfloat16 alone gives about 0.03.


class Phase(StrEnum):
    PENDING = "Pending"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def ended(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


# Conditions that the trainer raises and clears.
WarningType = Literal[
    "LogprobGapHigh",
    "SaveFailed",
    "CheckpointDamaged",
    "GracePeriodShort",
    "ProgressUnreadable",
    "MonitorDown",
    "RewardErrorsHigh",
    "LearningSignalMissing",
    "Collapsed",
]
WARNING_TYPES: tuple[WarningType, ...] = get_args(WarningType)


class Condition(Record):
    type: str = Field(
        description="`Complete`, `Failed`, `Suspended`; kstatus's `Ready`, `Reconciling` and `Stalled`; or a warning: "
        f"`LogprobGapHigh` (that metric is over {LARGE_LOGPROB_GAP}), `SaveFailed` (the last save did), "
        "`CheckpointDamaged` (one was passed over), `GracePeriodShort` "
        "(a micro-batch and a save take over half of it), "
        "`ProgressUnreadable` (an entrypoint reported a line that makes no sense), "
        "`MonitorDown` (one of `spec.monitors` gets no metrics), "
        f"`RewardErrorsHigh` (over {LARGE_REWARD_ERROR_SHARE:.0%} of the last step or evaluation could not be scored), "
        f"`LearningSignalMissing` (the last {HEALTH_WINDOW} steps had none), "
        "`Collapsed` (the reward or the loss is far worse than it was)."
    )
    status: Literal["True", "False"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(description="What there is to say while it holds.")
    last_transition_time: datetime = Field(description="When it last changed.")


def _few(metrics: dict[str, float]) -> dict[str, float]:
    """Users name metrics, and a status has a size limit. Parts, as in `reward/format`, give way to wholes."""
    names = sorted((name for name in metrics if len(name) <= MAX_METRIC_NAME), key=lambda name: name.count("/"))
    kept = set(names[:MAX_METRICS])
    return {name: value for name, value in metrics.items() if name in kept}


Metrics = Annotated[dict[str, float], AfterValidator(_few)]


class Progress(Record):
    step: int = Field(description="The last finished step.")
    total_steps: int | None = Field(default=None, description="The step at which the run ends, if that is known.")
    metrics: Metrics = Field(
        default_factory=dict, description=f"Up to {MAX_METRICS} of that step's line of `metrics.jsonl`, rounded."
    )
    curve: list[float] = Field(
        default_factory=list,
        max_length=MAX_CURVE_POINTS,
        description="The reward or the loss so far, as the means of equal stretches of steps.",
    )
    curve_of: str | None = Field(
        default=None, description="`loss`, if the curve is of that, as for SFT, DPO and a warm-up."
    )
    seconds_left: int | None = Field(default=None, description="An estimate, from the last ten steps.")
    trained_seconds: int = Field(default=0, description="The time that this run put into these steps.")


class Evaluated(Record):
    step: int = Field(description="The step whose weights were measured.")
    metrics: Metrics = Field(description=f"Up to {MAX_METRICS} of that line of `evaluations.jsonl`, rounded.")


class Checkpoint(Record):
    step: int = Field(description="The step that it holds.")
    path: str = Field(description="Its folder, as the run's pods see it.")
    best: bool | None = Field(default=None, description="Whether it is the best by `spec.checkpoints.best`.")
    trained_seconds: int = Field(default=0, description="The time that this run put into its steps.")


class SaveAnswer(Record):
    request: str = Field(description="The value of the annotation `nrl.dev/checkpoint-request` that it answers.")
    step: int = Field(description="The step that was to be saved.")
    error: str | None = Field(default=None, description="Why it was not.")


class Reader(Record):
    image: str = Field(description="The operator's image.")
    image_pull_secrets: list[str] = Field(
        default_factory=list, max_length=64, description="The Secrets needed to pull it."
    )
    service_account_name: str | None = Field(default=None, description="The one that the chart gives to runs.")
    pod: dict[str, JsonValue] | None = Field(
        default=None, description="What the chart and the profile give its pod's spec."
    )
    metadata: dict[str, JsonValue] | None = Field(
        default=None, description="The labels and annotations that they give its pod."
    )


class FrozenProfile(Record):
    name: str = Field(description="The RLProfile.")
    spec: dict[str, JsonValue] = Field(description="Its spec when the run was last launched or resumed.")


class MemoryEstimate(Record):
    head: Size | None = Field(default=None, description="For the head pod.")
    trainer: Size | None = Field(default=None, description="For each trainer pod.")
    rollout: Size | None = Field(default=None, description="For each rollout pod.")
    auxiliary: Size | None = Field(default=None, description="For each auxiliary pod.")


class Logs(Record):
    path: str = Field(description="The newest attempt's log file, as the run's pods see it.")
    tail: list[str] = Field(default_factory=list, max_length=MAX_TAIL_LINES, description="Its last lines.")


class Pause(Record):
    who: str = Field(description="The process, such as `Rank 1`.")
    where: str = Field(description="The file, the line and the function.")
    exception: str | None = Field(default=None, description="What was raised, unless it is at a breakpoint.")
    attached: bool = Field(default=False, description="Whether a debugger is attached.")
    address: str | None = Field(default=None, description="The IP address of its pod. Unset: the head.")
    pid: int = Field(description="Its process id there.")


class Diagnosis(Record):
    signature: str = Field(description="Its heading on the troubleshooting page.")
    cause: str = Field(description="What is wrong.")
    remedy: str = Field(description="What to do.")


class KeptCluster(Record):
    until: datetime = Field(description="When its pods go.")
    released: bool = Field(default=False, description="Whether it now waits for the next run of this name.")


class Head(Record):
    uid: str = Field(description="The pod's UID.")
    restarts: int = Field(description="Restarts of its Ray container.")


Outcome = Literal["Succeeded", "Failed", "Stopped"]


class Attempt(Record):
    number: int = Field(description="Counts from 1. Each resume and each restart is a new attempt.")
    spec_hash: str = Field(description="Identifies the spec that it runs.")
    started_at: datetime = Field(description="When it began to wait for its pods.")
    restart: bool = Field(default=False, description="Whether it follows a failure or a preemption.")
    cluster: int = Field(description="The attempt that its RayCluster was made for.")
    resumed_from: int | None = Field(default=None, description="The step of the newest checkpoint at its start.")
    checked: bool = Field(default=False, description="Whether it needs no preflight pod, or that has passed.")
    queued_at: datetime | None = Field(default=None, description="Since when it waits in a queue, if it does.")
    queued_seconds: int | None = Field(default=None, description="How long it has waited there before.")
    waiting_at: datetime | None = Field(
        default=None, description="Since when it waits for a quota, nodes, an image or its preflight, if it does."
    )
    waiting_seconds: int | None = Field(default=None, description="How long it has waited for those before.")
    downloaded_at: datetime | None = Field(default=None, description="When a download last made progress.")
    partial_since: datetime | None = Field(default=None, description="Since when only some of its pods are on nodes.")
    give_backs: int | None = Field(default=None, description="How often it has given those pods back.")
    rests_until: datetime | None = Field(default=None, description="When it asks again for the pods it gave back.")
    head: Head | None = Field(default=None, description="The head that got the job. Another one has lost it.")
    trainers: str | None = Field(default=None, description="Identifies the trainer pods at that time.")
    submitted: bool = Field(default=False, description="Whether Ray has confirmed the job.")
    training_at: datetime | None = Field(default=None, description="When it had loaded everything.")
    step: int | None = Field(default=None, description="Its last finished step, once it trains.")
    stop_requested_at: datetime | None = Field(default=None, description="When it was asked to stop.")
    ended_at: datetime | None = Field(default=None, description="When it ended.")
    ended_generation: int | None = Field(default=None, description="The run's generation at that time.")
    outcome: Outcome | None = Field(default=None, description="How it ended.")
    cause: Cause | None = Field(default=None, description="What ended it, unless it succeeded or a user stopped it.")
    message: str | None = Field(default=None, description="Why it ended.")
    node: str | None = Field(default=None, description="The node where it happened.")
    last_lines: list[str] | None = Field(
        default=None, max_length=MAX_LAST_LINES, description="The end of the exception's traceback."
    )
    signature: str | None = Field(default=None, description="The known kind of fault that it is.")
    retry_at: datetime | None = Field(default=None, description="When the next attempt may begin, if one is to.")


class RetriesUsed(Record):
    infrastructure: int = Field(default=0, description="Of `spec.retries.infrastructure`.")
    application: int = Field(default=0, description="Of `spec.retries.application`.")


class Usage(Record):
    gpu_hours: float = Field(default=0, description="Of all pods, for as long as they were on nodes.")
    held_seconds: int = Field(default=0, description="The time in which a trainer or a rollout pod was on a node.")
    goodput: float | None = Field(default=None, description="The share of that time that went into steps that stay.")
    active_seconds: int = Field(default=0, description="The time that counts towards `spec.deadlines.runSeconds`.")
    gpus: int | None = Field(default=None, description="GPUs held now. Unset while no worker pod is on a node.")
    counted_at: datetime = Field(description="The moment up to which these figures count.")


class Status(Record):
    phase: Phase | None = Field(default=None, description="Where the run is in its life.")
    message: str | None = Field(default=None, description="What the run is doing or waiting for, in one line.")
    problems: list[str] = Field(
        default_factory=list, max_length=MAX_PROBLEMS, description="All that the last attempt's checks found wrong."
    )
    diagnosis: Diagnosis | None = Field(
        default=None, description="Of a known kind of fault, until the run trains again."
    )
    paused: list[Pause] = Field(
        default_factory=list, max_length=MAX_PAUSES, description="Processes that wait for `kubectl nrl debug`."
    )
    observed_generation: int | None = Field(default=None, description="The generation that this status answers.")
    conditions: list[Condition] = Field(default_factory=list, max_length=16, description="For `kubectl wait`.")
    progress: Progress | None = Field(default=None, description="How far training has come.")
    evaluations: list[Evaluated] = Field(
        default_factory=list, max_length=MAX_EVALUATIONS, description="The first one and the latest, oldest first."
    )
    run_directory: str | None = Field(default=None, description="The run directory, as the run's pods see it.")
    checkpoints: list[Checkpoint] = Field(
        default_factory=list, max_length=MAX_CHECKPOINTS, description="Whole checkpoints, newest first."
    )
    save_answer: SaveAnswer | None = Field(default=None, description="The answer to `kubectl nrl checkpoint`.")
    logs: Logs | None = Field(default=None, description="The log.")
    profile: FrozenProfile | None = Field(default=None, description="The profile that the run keeps to.")
    memory_estimate: MemoryEstimate | None = Field(
        default=None, description="The host memory that the preflight advises. Pods without `memory` request it."
    )
    disk_estimate: MemoryEstimate | None = Field(
        default=None, description="With `storage.uri`, the disk that each pod needs for its downloads, and requests."
    )
    cluster_id: str | None = Field(
        default=None,
        description="The UID of the namespace kube-system, by which `prune` knows this cluster's run directories.",
    )
    queue: str | None = Field(default=None, description="Its own queue, or its profile's.")
    reader: Reader | None = Field(default=None, description="What the plugin starts to reach the storage.")
    attempts: list[Attempt] = Field(
        default_factory=list, max_length=MAX_ATTEMPTS, description="The latest attempts, oldest first."
    )
    retries: RetriesUsed | None = Field(default=None, description="The retries that the run has used.")
    avoided_nodes: list[str] = Field(
        default_factory=list,
        max_length=MAX_AVOIDED_NODES,
        description="Nodes whose GPU failed. The run keeps off them until it is stopped.",
    )
    rollout_pods: int | None = Field(default=None, description="Rollout pods that are ready.")
    commit: str | None = Field(default=None, description="The commit of `spec.code.git` that the run keeps to.")
    kept_cluster: KeptCluster | None = Field(default=None, description="Pods that stay although the run is at rest.")
    pod_uid: str | None = Field(
        default=None, description="The label `nrl.dev/uid` of its pods, if it took them over from an earlier run."
    )
    usage: Usage | None = Field(default=None, description="What the run has cost, over all attempts.")
