"""The pod templates of a run's head, workers and preflight.

Each is merged from these layers, of which a later one wins:

    1. our defaults for any Ray pod
    2. the chart's `podTemplate`, and then the profile
    3. what the role needs, and the role's `nodeSelector` and `tolerations`
    4. the spec's own values, variables and mounts
    5. the role's `podTemplate`
    6. the labels by which the operator finds its pods
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from nrl_api import names
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TRAINER_COMMAND, TRAINER_ENVIRONMENT, Purpose
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.schema.base import Json
from nrl_api.spec.code import GIT_VARIABLES
from nrl_api.spec.pods import CONTROL_PATH, RAY_PATH, STORAGE_PATH, Pods, Workers
from nrl_api.spec.root import Spec
from nrl_operator.logs import FORMAT_VARIABLE
from nrl_operator.manifests import (
    disk,
    disruption,
    gpus,
    identity,
    init_container,
    memory,
    network,
    profile,
    ray_start,
    scheduling,
    secret_masking,
    services,
    volumes,
)
from nrl_operator.manifests.containers import (
    CONTAINER_SECURITY,
    DASHBOARD_PORT,
    GPU,
    RAY,
    REPORTER,
    REPORTER_PORT,
    REPORTER_RESOURCES,
    STORAGE_VOLUME,
    pull_secrets,
)
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.jobs import CHANNELS, JOB_CONFIG_FILE, PRESTOP_LOCK_FOLDER, job_config
from nrl_operator.manifests.merge import layer, merge
from nrl_operator.manifests.volumes import volume_mount

PREFLIGHT = "preflight"  # The role of a preflight pod.

# A dead node resets no connection, and by Ray's defaults a worker would cling to its head for four minutes.
# Waiting gains nothing: a head gives up on a worker that it has not reached for half a minute.
_DEAD_HEAD_TIMEOUTS = {"RAY_grpc_client_keepalive_timeout_ms": "30000", "RAY_gcs_rpc_server_reconnect_timeout_s": "30"}
_RAY_AGENT_PORT = 52365
_SMALL_CPU = "250m"  # The request of a pod that mostly waits for others.
_PRESTOP_LOCK_VOLUME = "nrl-door"
_JOB_CONFIG_VOLUME = "nrl-assignment"
_JOB_CONFIG_FOLDER = f"{CONTROL_PATH}/assignment"
_JOB_CONFIG_ANNOTATION = f"{names.GROUP}/assignment"


@dataclass(frozen=True)
class PodTemplates:
    """Builds the pod templates of one attempt's cluster."""

    owner: Owner
    spec: Spec
    site: Site
    attempt: int
    token_secret: str  # The Secret's name.
    avoided_nodes: Sequence[str] = ()
    memory_estimates: Mapping[str, str] = field(default_factory=dict)  # Of host memory, by role.
    disk_requests: Mapping[str, str] = field(default_factory=dict)  # By role.

    def head(self) -> Json:
        """Returns the head's template: Ray, and the reporter beside it."""
        workers = [self.worker(role, pods) for role, pods in self.spec.workers.items()]
        template = ray_start.without_client_server(self._plain_head())
        return secret_masking.with_masks(template, REPORTER, workers)

    def worker(self, role: str, workers: Workers, segment: int = 1) -> Json:
        ray = {"name": RAY, **_probes("/api/local_raylet_healthz", _RAY_AGENT_PORT)}
        pod: Json = {"containers": [ray]}
        if self.site.quick_start:
            ray["env"] = [init_container.VARIABLE]
        if workers.gpus:
            ray["resources"] = {"limits": {GPU: workers.gpus}}
            pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        if workers.gpu_type:
            pod["nodeSelector"] = {self.site.profile.gpu_type_label: workers.gpu_type}
        role_layer = merge({"spec": pod}, scheduling.resource_claims(self.owner, self.spec, workers))
        default_cpu = _SMALL_CPU if role == "episodes" else str(workers.ranks_per_pod)
        template = self._layered(role, workers, role_layer, default_cpu=default_cpu, gpu_count=workers.gpus)
        template = scheduling.with_topology_affinity(template, self.owner, self.spec, role, segment)
        return disruption.avoiding_nodes(template, self.avoided_nodes)

    def preflight(self, purpose: Purpose) -> Json:
        """Returns the preflight's template.

        It is the head's, so that it sees what the trainer will. But it has no Ray, and no sidecar that would never end.
        """
        head = self._plain_head()
        (ray,) = (container for container in head["spec"]["containers"] if container["name"] == RAY)
        changes = {
            "command": ["python", *TRAINER_COMMAND, f"{_JOB_CONFIG_FOLDER}/{JOB_CONFIG_FILE}"],
            "terminationMessagePath": str(Channel(Path(CHANNELS), self.attempt).result_file),
            "volumeMounts": [volume_mount(_JOB_CONFIG_VOLUME, _JOB_CONFIG_FOLDER)],
        }
        removed = dict.fromkeys(("args", "lifecycle", "startupProbe", "readinessProbe", "livenessProbe"))
        container = merge(ray, changes | removed)
        container["env"] = [variable for variable in ray["env"] if variable != self._token_variable()]

        # The config arrives as a file: in a command or a variable, a shell or the kubelet would expand the user's text.
        config = job_config(self.owner, memory.with_limits(self.spec, self.memory_limits()), self.attempt, purpose)
        field_path = f"metadata.annotations['{_JOB_CONFIG_ANNOTATION}']"
        config_file = {"path": JOB_CONFIG_FILE, "fieldRef": {"fieldPath": field_path}}
        config_volume = {"name": _JOB_CONFIG_VOLUME, "downwardAPI": {"items": [config_file]}}

        metadata = {"labels": {names.ROLE_LABEL: PREFLIGHT}, "annotations": {_JOB_CONFIG_ANNOTATION: config.dumps()}}
        pod = {
            "containers": [container],
            "volumes": [*head["spec"]["volumes"], config_volume],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        template = {"metadata": merge(head["metadata"], metadata), "spec": head["spec"] | pod}
        return secret_masking.with_masks(template, RAY)

    def memory_request(self, role: str, pods: Pods) -> str:
        return pods.memory or self.memory_estimates.get(role) or memory.default_request(role, pods)

    def memory_limits(self) -> dict[str, str]:
        """Returns the limit of each role that has one, from its `memory` or from any template."""
        workers = {role: self.worker(role, pods) for role, pods in self.spec.workers.items()}
        templates = {"head": self._plain_head(), **workers}
        return {role: limit for role, template in templates.items() if (limit := memory.limit_in(template))}

    def _plain_head(self) -> Json:
        """Returns what the head's template and the preflight's have in common."""
        shared_mounts = [volume_mount("nrl-ray", RAY_PATH), volume_mount("nrl-channel", CHANNELS)]
        ray = {
            "name": RAY,
            "volumeMounts": shared_mounts,
            **_probes("/api/gcs_healthz", DASHBOARD_PORT),
            "env": self._git_variables(),
        }
        pod = {
            "containers": [ray, self._reporter_container(shared_mounts)],
            "volumes": [{"name": "nrl-ray", "emptyDir": {}}, {"name": "nrl-channel", "emptyDir": {}}],
        }
        return self._layered("head", self.spec.cluster.head, {"spec": pod}, default_cpu=_SMALL_CPU)

    def _layered(self, role: str, pods: Pods, role_layer: Json, *, default_cpu: str, gpu_count: int = 0) -> Json:
        """Merges the layers that the module's docstring lists."""
        resources = {"requests": {"cpu": pods.cpu or default_cpu, "memory": self.memory_request(role, pods)}}
        if pods.memory:
            resources["limits"] = {"memory": pods.memory}
        labels = self.owner.labels | {names.ROLE_LABEL: role, names.ATTEMPT_LABEL: str(self.attempt)}

        template = self._with_site_layers(self._defaults(resources), gpu_count)
        template = profile.with_placement(layer(template, role_layer), pods)
        template = merge(template, self._spec_values(pods))
        template = merge(template, self._spec_variables_and_mounts())
        template = merge(template, profile.pod_template(pods))
        template = merge(template, {"metadata": {"labels": labels}})

        template = volumes.with_storage_credentials(template, self.spec.storage)
        template = disk.with_request(template, self.disk_requests.get(role))
        template = gpus.hidden_unless_requested(template)
        template = secret_masking.with_termination_messages(template)
        return disruption.with_dead_node_toleration(template)

    def _defaults(self, resources: Json) -> Json:
        variables = TRAINER_ENVIRONMENT | _DEAD_HEAD_TIMEOUTS
        variables |= {"HF_HOME": f"{STORAGE_PATH}/cache/huggingface", "RAY_AUTH_MODE": "token"}
        env = [{"name": name, "value": value} for name, value in variables.items()]
        if self.site.ipv6:
            env += network.IPV6_VARIABLES
        ray = {
            "name": RAY,
            "image": self.site.image(self.spec),
            "workingDir": STORAGE_PATH,
            "env": [*env, self._token_variable()],
            "resources": resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",  # Known faults are recognised by its last output.
            "securityContext": CONTAINER_SECURITY,
            "volumeMounts": _common_mounts(),
            "lifecycle": {"preStop": {"exec": {"command": PreStopLock(Path(PRESTOP_LOCK_FOLDER)).hook()}}},
        }
        pod = {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": identity.security_context(self.site.profile),
            "terminationGracePeriodSeconds": self.spec.checkpoints.grace_period_seconds,
            # As process 1, KubeRay's init container would ignore SIGTERM and hold its GPUs for that whole period.
            "shareProcessNamespace": True,
            "containers": [ray],
            "volumes": [volumes.storage_volume(self.spec.storage), {"name": _PRESTOP_LOCK_VOLUME, "emptyDir": {}}],
        }
        metadata = {"labels": identity.cloud_labels(self.spec.storage), "annotations": disruption.DO_NOT_DISRUPT}
        return {
            "metadata": merge(network.OUTSIDE_THE_MESH, metadata),
            "spec": pod | pull_secrets(self.site.pull_secrets),
        }

    def _with_site_layers(self, template: Json, gpu_count: int) -> Json:
        """Adds the chart's template, and over that the profile."""
        site_profile = self.site.profile
        cache_volume_name, cache_volumes = volumes.model_cache_volume(self.spec, site_profile)
        layers = [
            {"spec": {"volumes": cache_volumes}},
            profile.for_ray(site_profile, gpu_count, cache_volume_name),
            profile.pod_template(site_profile),
            profile.pod_template(site_profile.gpu_pods if gpu_count else None),
        ]
        return reduce(layer, layers, merge(template, self.site.pod_template))

    def _spec_values(self, pods: Pods) -> Json:
        """Returns the values that the spec sets. Some are in the defaults too, but they must win over the site's."""
        requests = _without_empty({"cpu": pods.cpu, "memory": pods.memory})
        limits = _without_empty({"memory": pods.memory})
        resources = _without_empty({"requests": requests, "limits": limits})
        pod = {
            "containers": [_without_empty({"name": RAY, "image": self.spec.image, "resources": resources})],
            "terminationGracePeriodSeconds": self.spec.checkpoints.grace_period_seconds,
            "securityContext": {"fsGroup": self.spec.fs_group} if self.spec.fs_group else None,
            "priorityClassName": scheduling.pod_priority(self.spec, self.site.profile.scheduler),
        }
        return {"spec": _without_empty(pod)}

    def _spec_variables_and_mounts(self) -> Json:
        env = services.variables(self.owner, self.spec)
        env += [variable.for_container() for variable in self.spec.env or ()]
        volume_mounts, user_volumes = volumes.user_mounts(self.spec, self.site.profile)
        ray: Json = {"name": RAY, "env": env, "volumeMounts": volume_mounts}
        if self.spec.env_from:
            ray["envFrom"] = [source.document() for source in self.spec.env_from]
        return {"spec": {"containers": [ray], "volumes": user_volumes}}

    def _reporter_container(self, shared_mounts: list[Json]) -> Json:
        env = [self._token_variable(), *self._git_variables(), *profile.proxy_variables(self.spec.env)]
        if self.site.log_format == "json":
            env.append({"name": FORMAT_VARIABLE, "value": "json"})
        container = {
            "name": REPORTER,
            "image": self.site.operator_image,
            "command": ["python", "-m", "nrl_operator.reporter"],
            "env": env,
            "ports": [{"name": REPORTER, "containerPort": REPORTER_PORT}],
            "resources": REPORTER_RESOURCES,
            "securityContext": CONTAINER_SECURITY | {"readOnlyRootFilesystem": True},
            "volumeMounts": [*_common_mounts(), *shared_mounts],
            **volumes.storage_credentials(self.spec.storage),
            **_probes("/healthz", REPORTER_PORT),
        }
        (from_profile,) = profile.for_storage(self.site.profile, REPORTER)["spec"].get("containers", [{}])
        return merge(from_profile, container)

    def _git_variables(self) -> list[Json]:
        """Returns the variables with the credentials for `spec.code.git`."""
        secret = self.spec.code.git.secret_name if self.spec.code and self.spec.code.git else None
        if not secret:
            return []
        return [_secret_variable(name, secret, key) for key, name in GIT_VARIABLES.items()]

    def _token_variable(self) -> Json:
        return _secret_variable("RAY_AUTH_TOKEN", self.token_secret, "token")


def _common_mounts() -> list[Json]:
    return [volume_mount(STORAGE_VOLUME, STORAGE_PATH), volume_mount(_PRESTOP_LOCK_VOLUME, PRESTOP_LOCK_FOLDER)]


def _secret_variable(name: str, secret: str, key: str) -> Json:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _probes(path: str, port: int) -> Json:
    """Returns a container's probes, which bear with five minutes of silence, since a restart costs steps.

    KubeRay's own need wget, and wait 10 s.
    """
    check = {"httpGet": {"path": path, "port": port}, "timeoutSeconds": 10}
    return {
        "startupProbe": check | {"periodSeconds": 1, "failureThreshold": 600},
        "readinessProbe": check | {"periodSeconds": 10, "failureThreshold": 30},
        "livenessProbe": check | {"periodSeconds": 10, "failureThreshold": 30},
    }
