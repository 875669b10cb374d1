"""Which servers a run's environments need. The operator, the trainer and the plugin must agree on their names."""

from dataclasses import dataclass
from itertools import count

from nrl_api.schema.base import Json
from nrl_api.spec.environment import Environment
from nrl_api.spec.root import Spec
from nrl_api.spec.services import url_variable
from nrl_api.spec.workflow import EpisodeLimits

KEY_VARIABLE = "NRL_ENVIRONMENT_KEY"  # A server takes code only from those who know its value.


@dataclass(frozen=True)
class EnvironmentServer:
    """The server for one or more fields of a spec that hold the same environment."""

    name: str  # That of its service.
    environment: Environment
    fields: tuple[str, ...]  # Keys of `Spec.workflows`.

    @property
    def variable(self) -> str:
        """The environment variable that holds the server's address."""
        return url_variable(self.name)


def servers(spec: Spec) -> list[EnvironmentServer]:
    """Returns the run's servers. Environments that differ only in the limits on their episodes share one."""
    environments = {field: workflow for field, workflow in spec.workflows.items() if isinstance(workflow, Environment)}
    taken_names = {service.name for service in spec.services or ()}
    free_names = (name for number in count(1) if (name := f"env-{number}") not in taken_names)
    distinct_servers = []
    for field, environment in environments.items():
        settings = _server_settings(environment)
        fields = tuple(key for key, other in environments.items() if _server_settings(other) == settings)
        if field == fields[0]:
            distinct_servers.append(EnvironmentServer(next(free_names), environment, fields))
    return distinct_servers


def _server_settings(environment: Environment) -> Json:
    per_episode = set(EpisodeLimits.model_fields)
    if environment.kind == "openenv":
        per_episode.add("args")  # They go to each episode's `reset`.
    return environment.model_dump(exclude=per_episode)
