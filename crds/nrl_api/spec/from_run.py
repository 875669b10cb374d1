"""`spec.model.fromRun`: a model that is another run's checkpoint."""

import re
from typing import Annotated

from pydantic import Field, PlainValidator, WithJsonSchema

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import RUN_NAME, Location

CHECKPOINT_SELECTOR = r"^(best|latest|[0-9]{1,9})$"


def _validate_selector(value: object) -> int | str:
    if isinstance(value, int | str) and re.fullmatch(CHECKPOINT_SELECTOR, str(value)):
        return value
    raise ValueError("must be best, latest or a step")


_Selector = Annotated[
    int | str,
    PlainValidator(_validate_selector),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": CHECKPOINT_SELECTOR, "maxLength": 9, "minimum": 0}),
]


class FromRun(Strict):
    """The run and the checkpoint that a model is taken from."""

    name: Location = Field(
        description="An RLRun of this namespace, which this run waits for with no pods; or the path of a run directory."
    )
    checkpoint: _Selector = Field(
        default="latest",
        description="`best` or `latest`, which wait for that run to succeed; or a step, which waits only for its save.",
    )

    @property
    def names_a_run(self) -> bool:
        """Whether `name` is the name of a run, and not a path."""
        return bool(re.fullmatch(RUN_NAME, self.name))

    @property
    def step(self) -> int | None:
        """The step of a numbered checkpoint."""
        return int(self.checkpoint) if str(self.checkpoint).isdecimal() else None
