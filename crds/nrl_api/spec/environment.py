"""`spec.environment`: a library's environment, which runs in pods of its own and plays the episodes."""

from typing import Literal

from pydantic import Field

from nrl_api.spec.workflow import EpisodeLimits


class Environment(EpisodeLimits):
    """An environment, and the limits on its episodes."""

    kind: Literal["openenv", "verifiers"] = Field(description="The protocol that the environment speaks.")

    @property
    def uses_sandboxes(self) -> bool:
        """Whether its episodes take sandboxes of the run's pool."""
        return False
