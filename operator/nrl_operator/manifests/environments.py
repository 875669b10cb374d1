"""The services that a run's environments need. Each is a service like those of `spec.services`.

Its pods begin with only the gateway, which takes the library and the code from the run. So they need no network, no
volume and no index of packages.
"""

from importlib import resources

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.spec.environment_servers import KEY_VARIABLE, EnvironmentServer, servers
from nrl_api.spec.pods import Placement
from nrl_api.spec.root import Spec
from nrl_api.spec.services import Service
from nrl_operator.manifests.inputs import Owner, Site

_PORT = 8000  # OpenEnv's images use it too.
_MEMORY = "2Gi"
_TRAINER_IMAGE = "<trainer>"  # No image can have this name.
_GATEWAY_SOURCE = resources.files("nrl_pod.environments").joinpath("gateway.py").read_text()
_GATEWAY_COMMAND = ["python3", "-I", "-c", _GATEWAY_SOURCE, "--port", str(_PORT)]
_KEY = {"name": KEY_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{names.UID_LABEL}']"}}}


def services(spec: Spec) -> list[Service]:
    """Returns a service for each server. `with_image` completes it."""
    return list(map(_service, servers(spec)))


def with_image(service: Service, spec: Spec, site: Site) -> Service:
    """Fills in the default image. The driver installs the packages, so they fit the Python of its own image."""
    return service.model_copy(update={"image": site.image(spec)}) if service.image == _TRAINER_IMAGE else service


def variables(owner: Owner, spec: Spec) -> list[Json]:
    """Returns the variable with which the run's pods pass the gateways."""
    return [{"name": KEY_VARIABLE, "value": owner.pod_uid}] if servers(spec) else []


def _service(server: EnvironmentServer) -> Service:
    environment = server.environment
    document = environment.model_dump(by_alias=True, include={*Placement.model_fields, "cpu", "allow_egress"})
    own_variables = [variable.document() for variable in environment.env or ()]
    document |= {
        "name": server.name,
        "image": environment.image or _TRAINER_IMAGE,
        "port": environment.port or _PORT,
        "replicas": environment.replicas,
        "memory": environment.memory or _MEMORY,
    }
    if environment.name:
        return Service.model_validate(document | {"command": _GATEWAY_COMMAND, "env": [*own_variables, _KEY]})
    return Service.model_validate(document | {"env": own_variables})
