"""`spec.sweep`: how the runs of one sweep share the cluster."""

from typing import Annotated

from pydantic import Field

from nrl_api.names import SWEEP_LABEL
from nrl_api.schema.base import Strict
from nrl_api.schema.cel import ValidationRule, among, given

MAX_COMPARISONS = 8


class StopLosers(Strict):
    """The steps at which a sweep's runs are compared, and how many go on."""

    at_steps: list[Annotated[int, Field(ge=1, le=10**9)]] = Field(
        min_length=1,
        max_length=MAX_COMPARISONS,
        description="The runs are compared by their first evaluation from each of these steps on. The metric is "
        "`checkpoints.best` if that is an evaluation's, and otherwise the first set's reward, loss or accuracy.",
    )
    keep_share: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="A run goes on while it is in this best share of the runs that have reached the step, rounded up.",
    )


class Sweep(Strict):
    """The limits on the runs that share a sweep's label."""

    max_running: int | None = Field(
        default=None,
        ge=1,
        le=10**4,
        description=f"The run waits, with no pods, while this many runs with its label `{SWEEP_LABEL}` are active.",
    )
    stop_losers: StopLosers | None = Field(
        default=None, description="Stops the run, with a checkpoint, once others of its sweep have done better."
    )


SPEC_RULES = (
    ValidationRule(
        "sweep.stopLosers",
        given("sweep.stopLosers") & ~(given("data.eval") & among("mode", "train", "learn")),
        "compares evaluations during training, so it needs data.eval, and the mode train or learn",
    ),
)
