"""Where scored replies wait between generating and learning."""

from typing import Literal

from pydantic import Field

from nrl_api.base import Strict
from nrl_api.formats import Location


class Buffer(Strict):
    kind: Literal["memory", "files", "sql"] = Field(
        default="memory", description="`memory` is a queue within the run. The others keep every step's replies."
    )
    path: Location | None = Field(
        default=None, description="The folder of the files, or the SQLite file. Unset: in the run directory."
    )
