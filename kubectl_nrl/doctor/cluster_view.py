"""Reads the cluster with the user's own rights. What several checks need is read once."""

import json
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.doctor.pod_models import Node, PodSpec
from nrl_api import names
from nrl_api.rlprofile import DEFAULT
from nrl_api.spec.pods import GPU_TYPE_LABEL

REQUEST_SECONDS = 60
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_UNFINISHED_PODS = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"


class ClusterView:
    """The cluster as the user can see it. A method or property gives None where RBAC forbids the read."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.kubectl = kubectl
        groups = self.get_raw("/apis")["groups"]
        self.apis = {version["groupVersion"] for group in groups for version in group.get("versions", ())}
        self.namespace = kubectl.current_namespace(REQUEST_SECONDS)
        self.kubectl = replace(kubectl, namespace=self.namespace)
        self._allowed: dict[tuple[str, str], bool] = {}

    def get_raw(self, path: str) -> Object:
        """Returns the JSON at one of the API server's paths."""
        return dict(json.loads(self.kubectl("get", f"--raw={path}", seconds=REQUEST_SECONDS)))

    def kubernetes_version(self) -> str:
        return str(self.get_raw("/version")["gitVersion"])

    def has_api_group(self, group: str) -> bool:
        return any(api.startswith(f"{group}/") for api in self.apis)

    def get(self, resource: str, name: str, *flags: str) -> Object | None:
        """Returns the named object, or an empty dict if it does not exist."""
        return self._get_if_allowed("--ignore-not-found", *flags, "--", resource, name)

    def items(self, resource: str, *flags: str) -> list[Object] | None:
        """Lists the objects of a resource, in the namespace unless the flags say otherwise."""
        listing = self._get_if_allowed(resource, *flags)
        return None if listing is None else list(listing["items"])

    def items_by_name(self, resource: str) -> dict[str, Object] | None:
        items = self.items(resource)
        return None if items is None else {item["metadata"]["name"]: item for item in items}

    def _get_if_allowed(self, *arguments: str) -> Object | None:
        try:
            return self.kubectl.json("get", *arguments, seconds=REQUEST_SECONDS)
        except KubectlError as error:
            if error.lacks_right:
                return None
            raise

    def dry_run(self, document: Object) -> Object:
        """Returns the object as the API server would create it."""
        return self.kubectl.json("create", "--dry-run=server", "--filename=-", body=document, seconds=REQUEST_SECONDS)

    def can_i(self, verb: str, resource: str) -> bool:
        """Answers as `kubectl auth can-i` does, for a resource such as `pods/exec` or `rlruns.nrl.dev`."""
        if (verb, resource) not in self._allowed:
            self._allowed[verb, resource] = self._review_access(verb, resource)
        return self._allowed[verb, resource]

    def _review_access(self, verb: str, resource: str) -> bool:
        qualified_name, _, subresource = resource.partition("/")
        plural, _, group = qualified_name.partition(".")
        attributes = {
            "namespace": self.namespace,
            "verb": verb,
            "group": group,
            "resource": plural,
            "subresource": subresource,
        }
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        }
        path_flag = f"--raw={_ACCESS_REVIEWS}"
        response = self.kubectl("create", path_flag, "--filename=-", body=review, seconds=REQUEST_SECONDS)
        return bool(json.loads(response)["status"]["allowed"])

    @cached_property
    def deployments(self) -> list[Object] | None:
        """The Deployments of all namespaces."""
        return self.items("deployments.apps", "--all-namespaces")

    @cached_property
    def claims(self) -> dict[str, Object] | None:
        """The namespace's PersistentVolumeClaims, by name."""
        return self.items_by_name("persistentvolumeclaims")

    @cached_property
    def storage_classes(self) -> dict[str, Object] | None:
        return self.items_by_name("storageclasses.storage.k8s.io")

    @cached_property
    def nodes(self) -> list[Node] | None:
        items = self.items("nodes")
        return None if items is None else [Node.from_object(item) for item in items]

    @cached_property
    def free_nodes(self) -> list[Node] | None:
        """The nodes in service, each with its pods' requests subtracted from `allocatable`."""
        if self.nodes is None:
            return None
        pods = self.items("pods", "--all-namespaces", _UNFINISHED_PODS)
        if pods is None:
            return None
        requested = defaultdict[str | None, Counter[str]](Counter)
        for pod in pods:
            spec = PodSpec.model_validate(pod["spec"])
            requested[spec.node_name] += spec.requests
        in_service = [node for node in self.nodes if node.in_service]
        return [replace(node, allocatable=node.allocatable - requested[node.name]) for node in in_service]

    @cached_property
    def gpu_type_labels(self) -> list[str]:
        """The node labels that `gpuType` selects by under any profile, with the default profile's first."""
        profiles = self.items(names.PROFILE_RESOURCE) if names.API_VERSION in self.apis else None
        default_first = sorted(profiles or (), key=lambda profile: profile["metadata"]["name"] != DEFAULT)
        labels = [profile["spec"].get("gpuTypeLabel", GPU_TYPE_LABEL) for profile in default_first]
        return list(dict.fromkeys([*labels, GPU_TYPE_LABEL]))

    @cached_property
    def has_autoscaler(self) -> bool:
        """Whether Karpenter or Cluster Autoscaler is seen, which may add nodes of kinds that are not there now."""
        if self.has_api_group("karpenter.sh"):
            return True
        return bool(self.get("configmaps", "cluster-autoscaler-status", "--namespace=kube-system"))
