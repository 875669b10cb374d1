"""The cluster as the user may see it. What several checks need is read once."""

import json
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.doctor.pod_models import Node, PodSpec
from nrl_api import names
from nrl_api.rlprofile import DEFAULT
from nrl_api.spec.pods import GPU_TYPE_LABEL

SECONDS = 60
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_LIVE = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"


class ClusterView:
    """None means that the user may not look."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.kubectl = kubectl
        self.apis = {
            version["groupVersion"] for group in self.raw("/apis")["groups"] for version in group.get("versions", ())
        }
        self.namespace = kubectl.current_namespace(SECONDS)
        self.kubectl = replace(kubectl, namespace=self.namespace)
        self._rights: dict[tuple[str, str], bool] = {}

    def raw(self, path: str) -> Object:
        return dict(json.loads(self.kubectl("get", f"--raw={path}", seconds=SECONDS)))

    def serves(self, group: str) -> bool:
        return any(api.startswith(f"{group}/") for api in self.apis)

    def get(self, kind: str, name: str, *flags: str) -> Object | None:
        """Empty if there is none."""
        return self._look("--ignore-not-found", *flags, "--", kind, name)

    def items(self, kind: str, *flags: str) -> list[Object] | None:
        found = self._look(kind, *flags)
        return None if found is None else list(found["items"])

    def _look(self, *arguments: str) -> Object | None:
        try:
            return self.kubectl.json("get", *arguments, seconds=SECONDS)
        except KubectlError as error:
            if error.lacks_right:
                return None
            raise

    def dry_run(self, document: Object) -> Object:
        return self.kubectl.json("create", "--dry-run=server", "--filename=-", body=document, seconds=SECONDS)

    def may(self, verb: str, resource: str) -> bool:
        """`resource` is as in `pods/exec` or `rlruns.nrl.dev`."""
        if (verb, resource) not in self._rights:
            whole, _, part = resource.partition("/")
            plural, _, group = whole.partition(".")
            asked = {"namespace": self.namespace, "verb": verb, "group": group, "resource": plural, "subresource": part}
            review = {
                "apiVersion": "authorization.k8s.io/v1",
                "kind": "SelfSubjectAccessReview",
                "spec": {"resourceAttributes": asked},
            }
            answer = self.kubectl("create", f"--raw={_REVIEWS}", "--filename=-", body=review, seconds=SECONDS)
            self._rights[verb, resource] = json.loads(answer)["status"]["allowed"]
        return self._rights[verb, resource]

    @cached_property
    def deployments(self) -> list[Object] | None:
        return self.items("deployments.apps", "--all-namespaces")

    @cached_property
    def claims(self) -> dict[str, Object] | None:
        return by_name(self.items("persistentvolumeclaims"))

    @cached_property
    def storage_classes(self) -> dict[str, Object] | None:
        return by_name(self.items("storageclasses.storage.k8s.io"))

    @cached_property
    def nodes(self) -> list[Node] | None:
        found = self.items("nodes")
        return None if found is None else list(map(Node.of, found))

    @cached_property
    def free_nodes(self) -> list[Node] | None:
        """The nodes in service, less what their pods have asked for."""
        if self.nodes is None or (pods := self.items("pods", "--all-namespaces", _LIVE)) is None:
            return None
        taken = defaultdict[str | None, Counter[str]](Counter)
        for pod in pods:
            spec = PodSpec.model_validate(pod["spec"])
            taken[spec.node_name] += spec.needs
        return [replace(n, allocatable=n.allocatable - taken[n.name]) for n in self.nodes if n.in_service]

    @cached_property
    def gpu_type_labels(self) -> list[str]:
        """The node labels that `gpuType` goes by under any profile, with the default profile's first."""
        profiles = self.items(names.PROFILE_RESOURCE) if names.API_VERSION in self.apis else None
        ordered = sorted(profiles or (), key=lambda profile: profile["metadata"]["name"] != DEFAULT)
        labels = [profile["spec"].get("gpuTypeLabel", GPU_TYPE_LABEL) for profile in ordered]
        return list(dict.fromkeys([*labels, GPU_TYPE_LABEL]))

    @cached_property
    def grows(self) -> bool:
        """Whether Karpenter or Cluster Autoscaler is seen, which may add nodes of kinds that are not there now."""
        karpenter = self.serves("karpenter.sh")
        return karpenter or bool(self.get("configmaps", "cluster-autoscaler-status", "--namespace=kube-system"))


def by_name(objects: list[Object] | None) -> dict[str, Object] | None:
    return None if objects is None else {each["metadata"]["name"]: each for each in objects}
