from typing import TYPE_CHECKING

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Object
from nrl_api.errors import UserError

if TYPE_CHECKING:
    from nrl_api.rlrun import RLRun

_NO_UID = "00000000-0000-0000-0000-000000000000"
_NO_CLAIM = "your-claim"


def render(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    namespace: options.Namespace = None,
) -> None:
    """Print, offline, the objects that the operator would create under the chart's default values."""
    from kubectl_nrl.manifest import load_all
    from nrl_api import yaml_text

    runs = [manifest.run for manifest in load_all(file, settings, name)]
    documents = [document for run in runs for document in _objects(run, namespace)]
    for obstacle in dict.fromkeys(obstacle for run in runs for obstacle in run.spec.cluster_obstacles()):
        terminal.note(f"note: {obstacle}")
    print(yaml_text.dump(*documents), end="")


def _objects(run: "RLRun", namespace: str | None) -> list[Object]:
    from nrl_api.recovery import Storage
    from nrl_operator import preflight
    from nrl_operator.manifests import objects
    from nrl_operator.manifests.inputs import Owner, Site

    if namespace and run.metadata.namespace not in (None, namespace):
        raise UserError(f"metadata.namespace is {run.metadata.namespace}, but -n says {namespace}; leave one out")
    spec = run.spec
    if not spec.storage:
        spec = spec.model_copy(update={"storage": Storage.model_validate({"claimName": _NO_CLAIM})})
    owner = Owner(namespace or run.metadata.namespace or "default", run.metadata.name, _NO_UID)
    token = "(made by the operator)"
    documents = [objects.token_secret(owner, token), objects.ray_cluster(owner, spec, Site(), 1, token)]
    if preflight.needed(spec):
        documents.append(objects.preflight_pod(owner, spec, Site(), 1))
    return documents
