"""`kubectl nrl render` prints the objects that the operator would create."""

from typing import TYPE_CHECKING, Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import NO_UID

if TYPE_CHECKING:
    from nrl_api.rlrun import RLRun
    from nrl_operator.manifests.inputs import Site

_PLACEHOLDER_CLAIM = "your-claim"
_MEMORY_COMMENT = (
    "# The memory that the worker pods request here is only a default. On a cluster, the preflight's estimate for\n"
    "# the model takes its place, unless the manifest gives `memory`."
)


def render(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    profile: Annotated[str | None, typer.Option(metavar="FILE", help="An RLProfile to put under the run.")] = None,
    namespace: options.Namespace = None,
) -> None:
    """Print, offline, the objects that the operator would create under the chart's default values."""
    from kubectl_nrl.cluster import profiles
    from kubectl_nrl.manifest.loading import load_all
    from nrl_api.schema import yaml_text
    from nrl_operator.manifests.inputs import Site

    if profile == file == "-":
        raise UserError("--profile: standard input holds the run; put the profile in a file")
    runs = [manifest.run for manifest in load_all(file, settings, name)]
    rlprofile = None if profile is None else profiles.from_file(profile)
    site = Site().with_profile(rlprofile.spec) if rlprofile else Site()
    runs = [_apply_profile(run, site, namespace) for run in runs]
    documents = [document for run in runs for document in _operator_objects(run, site, namespace)]
    notes = [error for run in runs for error in run.spec.cluster_errors()]
    for profile_name in filter(None, (run.spec.profile for run in runs)):
        if not rlprofile:
            notes.append(f"spec.profile: this leaves out what {profile_name} adds; give its file with --profile")
        elif profile_name != rlprofile.metadata.name:
            notes.append(
                f"spec.profile: the run names {profile_name}, but this shows it under {rlprofile.metadata.name}"
            )
    for note in dict.fromkeys(notes):
        terminal.note(f"note: {note}")
    if any(map(_is_sized_later, runs)):
        print(_MEMORY_COMMENT)
    print(yaml_text.dump(*documents), end="")


def _is_sized_later(run: "RLRun") -> bool:
    """Whether the run's GPU pods get their memory request from the preflight, which needs the model's config."""
    trainer = run.spec.cluster.trainer
    return not run.spec.entrypoint and bool(trainer.gpus) and not trainer.memory


def _namespace_of(run: "RLRun", flag: str | None) -> str:
    if flag and run.metadata.namespace not in (None, flag):
        raise UserError(f"metadata.namespace is {run.metadata.namespace}, but -n says {flag}; leave one out")
    return flag or run.metadata.namespace or "default"


def _apply_profile(run: "RLRun", site: "Site", namespace: str | None) -> "RLRun":
    profile = site.profile.in_namespace(_namespace_of(run, namespace))
    return run.model_copy(update={"spec": profile.fill(run.spec)})


def _operator_objects(run: "RLRun", site: "Site", namespace: str | None) -> list[Object]:
    """Returns the objects that the operator would create for the run's first attempt."""
    from nrl_api.spec.recovery import Storage
    from nrl_operator.manifests import objects, sandboxes, services
    from nrl_operator.manifests.inputs import Owner
    from nrl_operator.policy import preflight

    spec = run.spec
    if not spec.storage:
        spec = spec.model_copy(update={"storage": Storage.model_validate({"claimName": _PLACEHOLDER_CLAIM})})
    owner = Owner(_namespace_of(run, namespace), run.metadata.name, NO_UID)
    token = "(made by the operator)"
    documents = [*objects.cluster_prerequisites(owner, spec, site, token)]
    documents.append(objects.ray_cluster(owner, spec, site, 1, token))
    documents += services.kubernetes_services(owner, spec, NO_UID)
    documents += [services.pod(owner, spec, site, pod, NO_UID) for pod in services.pod_names(owner, spec)]
    if spec.sandbox_pool:  # The others differ only in their slot.
        documents.append(sandboxes.pod(owner, sandboxes.template(owner, spec, site), NO_UID, slot=0))
    if preflight.is_needed(spec):
        documents.append(objects.preflight_pod(owner, spec, site, 1))
    return documents
