"""Fills into a manifest what only the cluster knows: its profile's storage, and the directories of other runs."""

import re
from dataclasses import replace
from functools import cache, partial

from kubectl_nrl.cluster import profiles
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.storage.client import run_directory
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE
from nrl_api.rlrun import model_for
from nrl_api.schema.string_types import RUN_NAME
from nrl_api.schema.validation import validate
from nrl_operator.manifests.merge import merge


def prepare(kubectl: Kubectl, manifests: list[Manifest]) -> tuple[Kubectl, list[Manifest]]:
    """Returns kubectl for the manifests' namespace, and the manifests as they are to be submitted."""
    kubectl = replace(kubectl, namespace=kubectl.namespace or manifests[0].run.metadata.namespace)
    return kubectl, [
        _with_evaluated_directory(kubectl, manifest) for manifest in _fill_from_profiles(kubectl, manifests)
    ]


def patch_spec(manifest: Manifest, changes: Object) -> Manifest:
    """Returns the manifest with `changes` merged into its spec, and validated again."""
    if not changes:
        return manifest
    document = merge(manifest.run.as_written(), {"spec": changes})
    return replace(manifest, run=validate(model_for(document), document))


def _fill_from_profiles(kubectl: Kubectl, manifests: list[Manifest]) -> list[Manifest]:
    """Writes into each run what the plugin itself must know of its profile. The rest is the operator's to add."""
    read_profile = cache(partial(profiles.from_cluster, kubectl))
    current_namespace = cache(kubectl.current_namespace)
    filled = []
    for manifest in manifests:
        spec = manifest.run.spec
        lacks_topology_key = spec.cluster.topology and not spec.cluster.topology.key
        needs_profile = spec.profile or not spec.storage or lacks_topology_key
        try:
            profile = read_profile(spec.profile) if needs_profile else None
        except UserError as error:
            if spec.profile:
                raise
            raise UserError(f"{spec.cluster_errors()[0]}; and the default profile cannot be read: {error}") from None
        changes = {}
        if profile and profile.storage and not spec.storage:
            if profile.storage.uri:
                profile = profile.in_namespace(manifest.run.metadata.namespace or current_namespace())
            changes["storage"] = profile.document()["storage"]
        if profile and profile.topology_key and lacks_topology_key:
            changes["cluster"] = {"topology": {"key": profile.topology_key}}
        filled.append(patch_spec(manifest, changes))
    return filled


def _with_evaluated_directory(kubectl: Kubectl, manifest: Manifest) -> Manifest:
    """Puts a run's directory in the place of its name in `evaluation.run`. A name that no run has stays a path."""
    name = manifest.run.spec.evaluation.run
    if not (name and re.fullmatch(RUN_NAME, name)):
        return manifest
    run = kubectl.json("get", "--ignore-not-found", RESOURCE, name)
    return patch_spec(manifest, {"evaluation": {"run": run_directory(run)}}) if run else manifest
