"""The parts of the spec that let a run outlive its pods: storage, checkpoints, retries and deadlines."""

from typing import Literal, Self

from pydantic import Field, model_validator

from nrl_api.schema.base import CelRule, FieldError, Strict, one_of
from nrl_api.schema.string_types import BucketUri, Location, ObjectName, Word
from nrl_api.spec.pods import STORAGE_PATH

_YEAR = 366 * 86400


class Storage(Strict):
    claim_name: ObjectName | None = Field(
        default=None,
        description="A PersistentVolumeClaim for the run directory and the model cache, at `/workspace` in every pod. "
        "It needs ReadWriteMany if the pods are on several nodes.",
    )
    uri: BucketUri | None = Field(
        default=None,
        description="Or an object store: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or `az://CONTAINER/PREFIX`. "
        "Each pod then fetches the model for itself.",
    )
    secret_name: ObjectName | None = Field(
        default=None,
        description="For `uri`: a Secret whose keys become variables, such as `AWS_ACCESS_KEY_ID` and "
        "`AWS_SECRET_ACCESS_KEY`, `GOOGLE_CREDENTIALS` or `AZURE_STORAGE_CONNECTION_STRING`. "
        "Unset: the pods' own cloud identity.",
    )

    rules = (one_of("claim_name", "uri"), CelRule("!has(self.secretName) || has(self.uri)", "needs uri", "secretName"))

    @property
    def root(self) -> str:
        """As pods see it."""
        return self.uri.rstrip("/") if self.uri else STORAGE_PATH

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("claim_name", "uri")
        if self.secret_name and not self.uri:
            raise FieldError("secretName", "needs uri; a claim takes no keys")
        return self


class Best(Strict):
    metric: Word = Field(
        default="reward", description="A step's or an evaluation's metric. Its value at the saved step counts."
    )
    mode: Literal["max", "min"] | None = Field(
        default=None, description="Whether more or less is better. Unset: `min` for a loss, and otherwise `max`."
    )

    @classmethod
    def for_algorithm(cls, name: str) -> Self:
        """The default. DPO goes by its accuracy, since the loss of a warm-up would compete with its own."""
        return cls(metric={"sft": "loss", "dpo": "accuracy"}.get(name, "reward"))

    @property
    def sign(self) -> int:
        usual = "min" if self.metric.endswith(("loss", "Loss")) and "reward/" not in self.metric else "max"
        return 1 if (self.mode or usual) == "max" else -1


class Checkpoints(Strict):
    every_steps: int = Field(
        default=25, ge=1, le=10**9, description="Steps between checkpoints. A stop and the last step also save one."
    )
    every_minutes: float = Field(
        default=30.0, gt=0, description="A step also saves one if the last is at least this old."
    )
    keep: int = Field(default=3, ge=1, le=10**6, description="How many of the newest checkpoints stay.")
    keep_best: bool = Field(default=True, description="The best checkpoint stays too, to go back to after a collapse.")
    best: Best | None = Field(
        default=None,
        description="What makes a checkpoint the best. Unset: the step's `reward`, or its `loss` for sft and its "
        "`accuracy` for dpo.",
    )
    background: bool = Field(
        default=True,
        description="Training goes on while a checkpoint is written, from a copy in the trainer pods' memory of "
        "12 bytes a parameter in all. False makes training wait instead.",
    )
    grace_period_seconds: int = Field(
        default=600,
        ge=10,
        le=86400,
        description="How long an evicted or deleted pod may stay. It goes once saved. After a stop or an eviction, "
        "learning that would take over a quarter of this is given up, and the step before is saved.",
    )


class ResumeFrom(Strict):
    path: Location = Field(description="A checkpoint of another run, or a run directory for its newest checkpoint.")
    state: Literal["full", "weights"] = Field(
        default="full",
        description="`full` goes on at that step, with its optimizer, data position and metrics. "
        "`weights` begins at step 1, and the data and the algorithm may differ.",
    )


class Retries(Strict):
    infrastructure: int = Field(
        default=10,
        ge=0,
        le=10**4,
        description="Restarts in the run's life after a lost pod, node or process, a GPU fault, a stall or a storage "
        "error. A preemption takes none.",
    )
    application: int = Field(
        default=2,
        ge=0,
        le=10**4,
        description="Restarts in the run's life after an exception, non-finite gradients or running out of memory.",
    )
    backoff_seconds: int = Field(
        default=10,
        ge=0,
        le=3600,
        description="The wait after a second failure with no new checkpoint. It doubles with each further one, "
        "up to five minutes. The first restart is at once.",
    )


class Deadlines(Strict):
    start_seconds: int = Field(
        default=3600,
        ge=1,
        le=_YEAR,
        description="From an attempt's start until it trains: the preflight, scheduling, images and loading. "
        "The time in a queue does not count.",
    )
    gang_seconds: int = Field(
        default=600,
        ge=5,
        le=_YEAR,
        description="A run with only some of its pods on nodes gives them back after this long, or up to half as "
        "long again, and then tries anew.",
    )
    stall_seconds: int = Field(
        default=1800,
        ge=5,
        le=_YEAR,
        description="The longest time in which no reply, no micro-batch, no phase of a step and no save ends. "
        "Then every process's stack is recorded, and the run restarts.",
    )
    run_seconds: int | None = Field(
        default=None,
        ge=1,
        le=_YEAR,
        description="For all attempts together, except while stopped or queued. Then the run saves, and fails.",
    )
