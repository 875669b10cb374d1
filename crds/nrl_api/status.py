"""The status of an RLRun. It is what the operator reports, and also all the state that the operator has."""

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
MAX_SPOT_NODES = 256
MAX_AVOIDED_NODES = 32
MAX_PROBLEMS = 16
MAX_PAUSES = 16
MAX_ADJUSTMENTS = 16
MAX_CURVE_POINTS = 60
HEALTH_WINDOW = 5  # The steps by which a run is judged to learn nothing, or to have collapsed.
LARGE_REWARD_ERROR_SHARE = 0.1
LARGE_LOGPROB_GAP = 0.2  # bfloat16 alone gives about 0.03.


class Phase(StrEnum):
    """Where a run is in its life."""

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


# The types of the warning conditions, which the trainer raises and clears.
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
    "IsolationUnenforced",
]
WARNING_TYPES: tuple[WarningType, ...] = get_args(WarningType)


class Condition(Record):
    """A status condition, in Kubernetes' usual form."""

    type: str = Field(
        description="The type is `Complete`, `Failed` or `Suspended`; kstatus's `Ready`, `Reconciling` or `Stalled`; "
        f"or a warning: `LogprobGapHigh` (that metric is over {LARGE_LOGPROB_GAP}), `SaveFailed` (the "
        "last save failed), `CheckpointDamaged` (a checkpoint was skipped), `GracePeriodShort` (a "
        "micro-batch and a save take over half of the grace period), `ProgressUnreadable` (an entrypoint "
        "reported a line that makes no sense), `MonitorDown` (one of `spec.monitors` gets no metrics), "
        f"`RewardErrorsHigh` (over {LARGE_REWARD_ERROR_SHARE:.0%} of the last step or evaluation could "
        f"not be scored), `LearningSignalMissing` (the last {HEALTH_WINDOW} steps had none), "
        "`Collapsed` (the reward or the loss is far worse than it was), or `IsolationUnenforced` (a sandbox "
        "could open a connection that its NetworkPolicies forbid)."
    )
    status: Literal["True", "False"] = Field(description="Says whether the condition holds.")
    reason: str = Field(description="The reason, in one word.")
    message: str = Field(description="The details, while the condition holds.")
    last_transition_time: datetime = Field(description="The time at which the condition last changed.")


def _limit_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Keeps at most `MAX_METRICS`, since users name metrics and a status has a size limit.

    Nested metrics, such as `reward/format`, are dropped first.
    """
    names = sorted((name for name in metrics if len(name) <= MAX_METRIC_NAME), key=lambda name: name.count("/"))
    kept = set(names[:MAX_METRICS])
    return {name: value for name, value in metrics.items() if name in kept}


Metrics = Annotated[dict[str, float], AfterValidator(_limit_metrics)]


class IdleTime(Record):
    """The shares of the latest steps' time in which devices had no work."""

    trainer: float = Field(description="The share in which the trainer's devices neither learned nor generated.")
    rollout: float | None = Field(
        default=None, description="The share in which an engine on the rollout pods had no request, on average."
    )
    waiting_for_rollouts: float = Field(description="The share in which the trainer waited for completions.")
    advice: str | None = Field(default=None, description="Names the one setting that would cut the idle time most.")
    engines: int = Field(description="The number of engines in those steps.")
    steps: int = Field(description="The number of those steps.")
    seconds: float = Field(description="The time that they took.")


class Progress(Record):
    """How far training has come."""

    step: int = Field(description="The last finished step.")
    total_steps: int | None = Field(default=None, description="The step at which the run ends, if that is known.")
    metrics: Metrics = Field(
        default_factory=dict,
        description=f"Up to {MAX_METRICS} metrics from that step's line of `metrics.jsonl`, rounded.",
    )
    curve: list[float] = Field(
        default_factory=list,
        max_length=MAX_CURVE_POINTS,
        description="The reward or the loss so far, as the means of equal ranges of steps.",
    )
    curve_of: str | None = Field(
        default=None, description="It is `loss` if the curve shows the loss, as for SFT, DPO and a warm-up."
    )
    seconds_left: int | None = Field(
        default=None, description="The time until the run ends, estimated from the last ten steps."
    )
    trained_seconds: int = Field(default=0, description="The time that this run put into these steps.")
    idle: IdleTime | None = Field(default=None, description="Says how much of the latest steps' time was idle.")


class Evaluated(Record):
    """The result of one evaluation."""

    step: int = Field(description="The step whose weights were evaluated.")
    metrics: Metrics = Field(
        description=f"Up to {MAX_METRICS} metrics from that step's line of `evaluations.jsonl`, rounded."
    )


class BestEvaluation(Record):
    """The best result among a run's evaluations."""

    step: int = Field(description="The step whose weights did best.")
    metric: str = Field(
        description="`spec.checkpoints.best` if that is an evaluation's metric, and otherwise the first set's main one."
    )
    value: float = Field(description="The metric's value at that step.")


class Checkpoint(Record):
    """A complete checkpoint, as the status lists it."""

    step: int = Field(description="The step that the checkpoint holds.")
    path: str = Field(description="The checkpoint's folder, as the run's pods see it.")
    best: bool | None = Field(
        default=None, description="It is true for the best checkpoint by `spec.checkpoints.best`."
    )
    trained_seconds: int = Field(default=0, description="The time that this run put into its steps.")


class SaveAnswer(Record):
    """The trainer's response to a request for a checkpoint."""

    request: str = Field(description="The value of the annotation `nrl.dev/checkpoint-request` that this responds to.")
    step: int = Field(description="The step that was to be saved.")
    error: str | None = Field(default=None, description="The reason why the step was not saved.")


class Reader(Record):
    """What the plugin needs to start a pod that reads the run's storage."""

    image: str = Field(description="The operator's image.")
    image_pull_secrets: list[str] = Field(
        default_factory=list, max_length=64, description="The Secrets that are needed to pull the image."
    )
    service_account_name: str | None = Field(
        default=None, description="The ServiceAccount that the chart gives to runs."
    )
    pod: dict[str, JsonValue] | None = Field(
        default=None, description="The fields that the chart and the profile add to the reader pod's spec."
    )
    metadata: dict[str, JsonValue] | None = Field(
        default=None, description="The labels and annotations that the chart and the profile add to the reader pod."
    )


class FrozenProfile(Record):
    """The copy of a profile that a run keeps, so that later edits do not reach it."""

    name: str = Field(description="The name of the RLProfile.")
    spec: dict[str, JsonValue] = Field(description="The profile's spec when the run was last launched or resumed.")


class MemoryEstimate(Record):
    """A size of memory or disk for the pods of each role."""

    head: Size | None = Field(default=None, description="The estimate for the head pod.")
    trainer: Size | None = Field(default=None, description="The estimate for each trainer pod.")
    rollout: Size | None = Field(default=None, description="The estimate for each rollout pod.")
    episodes: Size | None = Field(default=None, description="The estimate for each episodes pod.")
    auxiliary: Size | None = Field(default=None, description="The estimate for each auxiliary pod.")


class MemoryAdjustment(Record):
    """A setting that the run has changed for itself, because a GPU ran out of memory."""

    field: str = Field(description="The field under `spec`, such as `training.maxTokensPerDevice`.")
    value: str = Field(description="The value that the run uses in its place, as JSON text.")
    attempt: int = Field(description="The attempt that ran out of memory.")


class RolloutScaling(Record):
    """The operator's last change to the number of rollout pods."""

    extra_pods: int = Field(description="The number of pods that the run asks for beyond `cluster.rollout.replicas`.")
    reason: str = Field(description="Says why the number changed.")
    changed_at: datetime = Field(description="The time at which it changed.")
    step_seconds: float | None = Field(default=None, description="The time of a step before pods were added.")


class Logs(Record):
    """The newest attempt's log."""

    path: str = Field(description="The newest attempt's log file, as the run's pods see it.")
    tail: list[str] = Field(default_factory=list, max_length=MAX_TAIL_LINES, description="The log's last lines.")


class Pause(Record):
    """A process that waits for a debugger."""

    who: str = Field(description="The process, such as `Rank 1`.")
    where: str = Field(description="The file, the line and the function in which the process is paused.")
    exception: str | None = Field(
        default=None, description="The exception that was raised, unless the process is at a breakpoint."
    )
    attached: bool = Field(default=False, description="It is true while a debugger is attached.")
    address: str | None = Field(
        default=None, description="The IP address of the process's pod. It is unset for the head."
    )
    pid: int = Field(description="The process's id in its pod.")


class Diagnosis(Record):
    """The cause and the remedy of a known fault."""

    signature: str = Field(description="The fault's heading on the troubleshooting page.")
    cause: str = Field(description="Says what is wrong.")
    remedy: str = Field(description="Says what to do about it.")


class KeptCluster(Record):
    """A RayCluster that outlives its run, for reuse."""

    until: datetime = Field(description="The time at which the pods are deleted.")
    released: bool = Field(
        default=False, description="It is true once the cluster waits for the next run of this name."
    )


class Head(Record):
    """Identifies one life of the head pod's Ray container."""

    uid: str = Field(description="The pod's UID.")
    restarts: int = Field(description="The number of restarts of the pod's Ray container.")


Outcome = Literal["Succeeded", "Failed", "Stopped"]


class Attempt(Record):
    """One try at running the job, from waiting for pods until it ends."""

    number: int = Field(description="The attempt's number, from 1. Each resume and each restart is a new attempt.")
    spec_hash: str = Field(description="Identifies the spec that the attempt runs.")
    started_at: datetime = Field(description="The time at which the attempt began to wait for its pods.")
    restart: bool = Field(default=False, description="It is true if the attempt follows a failure or a preemption.")
    cluster: int = Field(description="The number of the attempt that this one's RayCluster was made for.")
    alternative: int | None = Field(
        default=None, description="The index in `spec.cluster.trainer.alternatives` of its hardware, if it is there."
    )
    unplaced_at: datetime | None = Field(
        default=None, description="In a run with alternatives, the time since which its trainer pods lack nodes."
    )
    resumed_from: int | None = Field(
        default=None, description="The step of the newest checkpoint at the attempt's start."
    )
    checked: bool = Field(
        default=False, description="It is true once the preflight pod has passed, or if none is needed."
    )
    queued_at: datetime | None = Field(
        default=None, description="The time since which the attempt waits in a queue, if it does."
    )
    queued_seconds: int | None = Field(default=None, description="The length of its earlier waits in a queue.")
    waiting_at: datetime | None = Field(
        default=None,
        description="The time since which the attempt waits for a quota, nodes, an image or its preflight, if it does.",
    )
    waiting_seconds: int | None = Field(default=None, description="The length of its earlier waits of that kind.")
    downloaded_at: datetime | None = Field(default=None, description="The time at which a download last made progress.")
    partial_since: datetime | None = Field(
        default=None, description="The time since which only some of the attempt's pods are on nodes."
    )
    give_backs: int | None = Field(
        default=None, description="The number of times that the attempt has released such a partial set of pods."
    )
    rests_until: datetime | None = Field(
        default=None, description="The time at which the attempt asks again for the pods that it released."
    )
    head: Head | None = Field(
        default=None, description="The head that the job was submitted to. Any other head has lost the job."
    )
    trainers: str | None = Field(default=None, description="Identifies the trainer pods at the time of submission.")
    spot_nodes: list[str] | None = Field(
        default=None,
        max_length=MAX_SPOT_NODES,
        description=f"Up to {MAX_SPOT_NODES} spot nodes that the job cannot do without, while the attempt is open.",
    )
    submitted: bool = Field(default=False, description="It is true once Ray has confirmed the job.")
    training_at: datetime | None = Field(
        default=None, description="The time at which the attempt had loaded everything."
    )
    step: int | None = Field(default=None, description="The attempt's last finished step, once it trains.")
    stop_requested_at: datetime | None = Field(
        default=None, description="The time at which the attempt was asked to stop."
    )
    ended_at: datetime | None = Field(default=None, description="The time at which the attempt ended.")
    ended_generation: int | None = Field(default=None, description="The run's generation when the attempt ended.")
    outcome: Outcome | None = Field(default=None, description="Says how the attempt ended.")
    cause: Cause | None = Field(
        default=None, description="The cause of the attempt's end, unless it succeeded or a user stopped it."
    )
    message: str | None = Field(default=None, description="Says why the attempt ended.")
    node: str | None = Field(default=None, description="The node on which the failure happened.")
    last_lines: list[str] | None = Field(
        default=None, max_length=MAX_LAST_LINES, description="The end of the exception's traceback."
    )
    signature: str | None = Field(default=None, description="The name of the known fault that ended the attempt.")
    retry_at: datetime | None = Field(
        default=None, description="The time at which the next attempt may begin, if there is to be one."
    )


class RetriesUsed(Record):
    """How much of each retry budget a run has used."""

    infrastructure: int = Field(default=0, description="The retries used of `spec.retries.infrastructure`.")
    application: int = Field(default=0, description="The retries used of `spec.retries.application`.")


class Usage(Record):
    """What a run has cost over all of its attempts."""

    gpu_hours: float = Field(default=0, description="The GPU hours of all pods, for as long as they were on nodes.")
    held_seconds: int = Field(default=0, description="The time in which a trainer or a rollout pod was on a node.")
    goodput: float | None = Field(
        default=None, description="The share of that time that went into steps which were not lost."
    )
    active_seconds: int = Field(default=0, description="The time that counts towards `spec.deadlines.runSeconds`.")
    gpus: int | None = Field(
        default=None, description="The number of GPUs held now. It is unset while no worker pod is on a node."
    )
    counted_at: datetime = Field(description="The time up to which the usage is counted.")


class EndedSpec(Record):
    """What the operator remembers of an ended run's spec, to tell whether an edit resumes the run."""

    hash: str = Field(description="Identifies the fields of which a change would resume the run.")
    steps: int | None = Field(default=None, description="The most `spec.training.steps` that the run has finished.")
    epochs: float | None = Field(default=None, description="The most `spec.training.epochs` that it has finished.")
    resume_count: int = Field(default=0, description="The value of `spec.resume.count`.")
    rewind: str | None = Field(default=None, description="The step and the count of `spec.resume.rewind`.")


class SweepScore(Record):
    """A run's result at one of `spec.sweep.stopLosers.atSteps`."""

    step: int = Field(description="That step.")
    value: float = Field(description="The metric's value in the first evaluation from that step on.")


class SweepStanding(Record):
    """How a run compares with the others of its sweep."""

    scores: list[SweepScore] = Field(
        default_factory=list, max_length=16, description="The run's results so far, the earliest first."
    )
    stopped: str | None = Field(default=None, description="Says why the sweep has stopped the run, while it is so.")
    stopped_at_count: int | None = Field(
        default=None, description="`spec.resume.count` when the sweep stopped the run, which it does only once."
    )


class Status(Record):
    """All that the operator knows of a run."""

    phase: Phase | None = Field(default=None, description="Says where the run is in its life.")
    message: str | None = Field(default=None, description="Says in one line what the run is doing or waiting for.")
    problems: list[str] = Field(
        default_factory=list, max_length=MAX_PROBLEMS, description="All problems that the last attempt's checks found."
    )
    diagnosis: Diagnosis | None = Field(
        default=None, description="The cause and the remedy of a known fault, until the run trains again."
    )
    paused: list[Pause] = Field(
        default_factory=list, max_length=MAX_PAUSES, description="The processes that wait for `kubectl nrl debug`."
    )
    observed_generation: int | None = Field(
        default=None, description="The generation of the spec that this status reflects."
    )
    conditions: list[Condition] = Field(
        default_factory=list, max_length=24, description="The run's conditions, which `kubectl wait` can wait for."
    )
    progress: Progress | None = Field(default=None, description="Says how far training has come.")
    evaluations: list[Evaluated] = Field(
        default_factory=list,
        max_length=MAX_EVALUATIONS,
        description="The first evaluation and the latest ones, oldest first.",
    )
    best_evaluation: BestEvaluation | None = Field(default=None, description="The best of all evaluations so far.")
    run_directory: str | None = Field(default=None, description="The run directory, as the run's pods see it.")
    checkpoints: list[Checkpoint] = Field(
        default_factory=list, max_length=MAX_CHECKPOINTS, description="The complete checkpoints, newest first."
    )
    save_answer: SaveAnswer | None = Field(
        default=None, description="The response to the last `kubectl nrl checkpoint`."
    )
    logs: Logs | None = Field(default=None, description="The newest attempt's log.")
    profile: FrozenProfile | None = Field(default=None, description="The copy of the profile that the run uses.")
    memory_estimate: MemoryEstimate | None = Field(
        default=None, description="The host memory that the preflight advises. Pods without `memory` request it."
    )
    disk_estimate: MemoryEstimate | None = Field(
        default=None, description="With `storage.uri`, the disk that each pod needs for its downloads, and requests."
    )
    memory_adjustments: list[MemoryAdjustment] = Field(
        default_factory=list,
        max_length=MAX_ADJUSTMENTS,
        description="The settings that the run has changed after running out of GPU memory, oldest first.",
    )
    cluster_id: str | None = Field(
        default=None,
        description="The UID of the namespace kube-system, by which `prune` knows this cluster's run directories.",
    )
    queue: str | None = Field(default=None, description="The run's own queue, or its profile's.")
    reader: Reader | None = Field(
        default=None, description="Describes the pod that the plugin starts to read the storage."
    )
    attempts: list[Attempt] = Field(
        default_factory=list, max_length=MAX_ATTEMPTS, description="The latest attempts, oldest first."
    )
    retries: RetriesUsed | None = Field(default=None, description="The retries that the run has used.")
    avoided_nodes: list[str] = Field(
        default_factory=list,
        max_length=MAX_AVOIDED_NODES,
        description="The nodes on which a GPU failed. The run avoids them until it is stopped.",
    )
    rollout_pods: int | None = Field(default=None, description="The number of rollout pods that are ready.")
    rollout_scaling: RolloutScaling | None = Field(
        default=None, description="With `spec.cluster.rollout.maxReplicas`, the last change of size and its reason."
    )
    commit: str | None = Field(default=None, description="The commit of `spec.code.git` that the run is pinned to.")
    kept_cluster: KeptCluster | None = Field(
        default=None, description="Describes the pods that stay although the run has stopped or ended."
    )
    pod_uid: str | None = Field(
        default=None, description="The label `nrl.dev/uid` of its pods, if it took them over from an earlier run."
    )
    source_directory: str | None = Field(
        default=None, description="The directory of the run that `spec.model.fromRun` names, once the wait is over."
    )
    sweep: SweepStanding | None = Field(default=None, description="Says how the run compares within its sweep.")
    ended_spec: EndedSpec | None = Field(default=None, description="Describes the spec of a run that has ended.")
    usage: Usage | None = Field(default=None, description="Says what the run has cost, over all attempts.")
