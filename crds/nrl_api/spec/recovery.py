"""The parts of the spec that let a run outlive its pods: storage, checkpoints, retries and deadlines."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nrl_api.schema.base import CelRule, FieldError, Json, Strict, one_of
from nrl_api.schema.markers import Needs, ReadBy, UsedBy
from nrl_api.schema.string_types import BucketUri, Location, ObjectName, Word
from nrl_api.spec.data import EvalSet
from nrl_api.spec.pods import STORAGE_PATH

_YEAR = 366 * 86400


class Storage(Strict):
    """The volume or the object store that holds run directories."""

    claim_name: ObjectName | None = Field(
        default=None,
        description="A PersistentVolumeClaim for the run directory and the model cache, at `/workspace` in every pod. "
        "It needs ReadWriteMany if the pods are on several nodes.",
    )
    uri: BucketUri | None = Field(
        default=None,
        description="In place of a claim, names an object store: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or "
        "`az://CONTAINER/PREFIX`. Each pod then fetches the model for itself.",
    )
    secret_name: ObjectName | None = Field(
        default=None,
        description="A Secret for `uri`, whose keys become variables, such as `AWS_ACCESS_KEY_ID` and "
        "`AWS_SECRET_ACCESS_KEY`, `GOOGLE_CREDENTIALS` or `AZURE_STORAGE_CONNECTION_STRING`. Without it, "
        "the pods use their own cloud identity.",
    )

    rules = (one_of("claim_name", "uri"), CelRule("!has(self.secretName) || has(self.uri)", "needs uri", "secretName"))

    @property
    def root(self) -> str:
        """The storage's path or URI, as pods see it."""
        return self.uri.rstrip("/") if self.uri else STORAGE_PATH

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("claim_name", "uri")
        if self.secret_name and not self.uri:
            raise FieldError("secretName", "needs uri; a claim takes no keys")
        return self


class Best(Strict):
    """The criterion for the best checkpoint."""

    metric: Word = Field(
        default="reward", description="A step's or an evaluation's metric. Its value at the saved step counts."
    )
    mode: Literal["max", "min"] | None = Field(
        default=None,
        description="Says whether more or less is better. Defaults to `min` for a loss and for `teacherKl`, and "
        "otherwise to `max`.",
    )

    @classmethod
    def for_algorithm(cls, name: str) -> Self:
        """Returns the default. DPO goes by its accuracy, since the loss of a warm-up would compete with its own."""
        metrics = {"sft": "loss", "dpo": "accuracy", "reward-model": "accuracy", "distill": "teacherKl"}
        return cls(metric=metrics.get(name, "reward"))

    @classmethod
    def of_spec(cls, spec: Json) -> Self:
        """Returns the criterion of a spec as the cluster or a run directory holds it."""
        rule = spec.get("checkpoints", {}).get("best")
        if rule is not None:
            return cls.model_validate(rule)
        if spec.get("data", {}).get("curriculum") is not None:  # Its steps' rewards are those of ever harder rows.
            return cls._of_first_set(spec) or cls(metric="step")
        return cls.for_algorithm(spec.get("algorithm", {}).get("name", "grpo"))

    @classmethod
    def of_evaluations(cls, spec: Json) -> Self | None:
        """Returns the criterion by which such a spec's evaluations are compared, or None if it has none."""
        criterion = cls.of_spec(spec)
        has_sets = bool(spec.get("data", {}).get("eval"))
        return criterion if has_sets and criterion.metric.startswith("eval/") else cls._of_first_set(spec)

    @classmethod
    def _of_first_set(cls, spec: Json) -> Self | None:
        eval_sets = spec.get("data", {}).get("eval")
        if not eval_sets:
            return None
        default = cls.for_algorithm(spec.get("algorithm", {}).get("name", "grpo"))
        set_name = eval_sets[0].get("name", EvalSet.model_fields["name"].default)
        return cls(metric=f"eval/{set_name}/{default.metric}")

    @property
    def sign(self) -> int:
        """The factor that makes the best value of the metric the largest."""
        is_loss = self.metric.endswith(("loss", "Loss", "teacherKl")) and "reward/" not in self.metric
        default_mode = "min" if is_loss else "max"
        return 1 if (self.mode or default_mode) == "max" else -1


class Checkpoints(Strict):
    """When checkpoints are saved, and which are kept."""

    every_steps: Annotated[int, UsedBy.OPTIMIZER] = Field(
        default=25,
        ge=1,
        le=10**9,
        description="The number of steps between checkpoints. A stop and the last step also save one.",
    )
    every_minutes: Annotated[float, UsedBy.OPTIMIZER] = Field(
        default=30.0,
        gt=0,
        description="A step also saves a checkpoint if the last one is at least this many minutes old.",
    )
    keep: Annotated[int, UsedBy.OPTIMIZER] = Field(
        default=3, ge=1, le=10**6, description="This many of the newest checkpoints are kept."
    )
    keep_best: Annotated[bool, UsedBy.OPTIMIZER] = Field(
        default=True, description="If true, the best checkpoint is kept too, to go back to after a collapse."
    )
    best_count: Annotated[int | None, ReadBy.TRAINER, UsedBy.OPTIMIZER] = Field(
        default=None, ge=1, le=10**6, description="The number of best checkpoints that `keepBest` keeps. Defaults to 1."
    )
    best: Annotated[Best | None, ReadBy.TRAINER, Needs.UPDATES] = Field(
        default=None,
        description="Says what makes a checkpoint the best. Defaults to the step's `reward`, or its `loss` for sft, "
        "its `accuracy` for dpo and reward-model, and its `teacherKl` for distill. With `data.curriculum` it is "
        "the first evaluation set's `reward`, or else the newest.",
    )
    background: Annotated[bool, UsedBy.OPTIMIZER] = Field(
        default=True,
        description="Training goes on while a checkpoint is written, from a copy in the trainer pods' memory of "
        "12 bytes a parameter in all. False makes training wait instead.",
    )
    grace_period_seconds: Annotated[int, ReadBy.ANY_RUN] = Field(
        default=600,
        ge=10,
        le=86400,
        description="An evicted or deleted pod may stay this long, and leaves once the run has saved. After a stop "
        "or an eviction, a training step that would take over a quarter of this is abandoned, and the "
        "step before is saved.",
    )


class ResumeFrom(Strict):
    """The checkpoint of another run that this one starts from."""

    path: Location = Field(description="A checkpoint of another run, or a run directory for its newest checkpoint.")
    state: Annotated[Literal["full", "weights"], UsedBy.OPTIMIZER] = Field(
        default="full",
        description="`full` continues at the checkpoint's step, with its optimizer, data position and metrics. "
        "`weights` begins at step 1, and the data and the algorithm may differ.",
    )


class Rewind(Strict):
    """A request to go back to an earlier checkpoint."""

    step: int = Field(
        ge=0,
        le=10**9,
        description="The run goes on from the checkpoint of this step. Once that has loaded, it deletes the "
        "checkpoints, metrics and samples of all later steps.",
    )
    count: int = Field(default=1, ge=1, le=10**9, description="Raise it to go back to the same step once more.")

    @property
    def key(self) -> str:
        """Identifies the request in a run's status and history, so that it is carried out once."""
        return f"{self.step}/{self.count}"


class Resume(Strict):
    """The requests to go on that no other field can express."""

    count: Annotated[int | None, Needs.CLUSTER] = Field(
        default=None,
        ge=1,
        le=10**9,
        description="Raise it to resume, with no other change, a run that has ended or that its sweep has stopped.",
    )
    rewind: Annotated[Rewind | None, ReadBy.TRAINER, Needs.UPDATES] = Field(
        default=None, description="Takes the run back to an earlier step. Each new value is carried out once."
    )


class Retries(Strict):
    """The budgets of restarts, and the backoff between them."""

    infrastructure: int = Field(
        default=10,
        ge=0,
        le=10**4,
        description="The most restarts after a lost pod, node or process, a GPU fault, a stall or a storage error. A "
        "preemption does not count. A run that has ended and is resumed counts from 0 again.",
    )
    application: int = Field(
        default=2,
        ge=0,
        le=10**4,
        description="The most restarts after an exception, non-finite gradients or running out of memory.",
    )
    backoff_seconds: int = Field(
        default=10,
        ge=0,
        le=3600,
        description="The wait after a second failure with no new checkpoint. It doubles with each further one, "
        "up to five minutes. The first restart is at once.",
    )


class Deadlines(Strict):
    """The time limits of a run."""

    start_seconds: Annotated[int, Needs.CLUSTER] = Field(
        default=3600,
        ge=1,
        le=_YEAR,
        description="Limits the time from an attempt's start until it trains: the preflight, scheduling, images and "
        "loading. The time in a queue does not count.",
    )
    gang_seconds: Annotated[int, Needs.CLUSTER] = Field(
        default=600,
        ge=5,
        le=_YEAR,
        description="A run with only some of its pods on nodes releases them after this long, or up to half as long "
        "again, and then tries anew.",
    )
    stall_seconds: int = Field(
        default=1800,
        ge=5,
        le=_YEAR,
        description="The longest time in which no completion, no micro-batch, no phase of a step and no save ends. "
        "Then every process's stack is recorded, and the run restarts.",
    )
    run_seconds: Annotated[int | None, Needs.CLUSTER] = Field(
        default=None,
        ge=1,
        le=_YEAR,
        description="Limits the time of all attempts together, except while the run is stopped, queued or has ended. "
        "Then the run saves, and fails.",
    )
