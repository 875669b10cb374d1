"""The pod templates of a run."""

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
from nrl_api.spec.pods import CONTROL_PATH, RAY_PATH, STORAGE_PATH, Mount, Pods, Workers
from nrl_api.spec.recovery import Storage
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
)
from nrl_operator.manifests.containers import (
    CONTAINER_SECURITY,
    DASHBOARD_PORT,
    GPU,
    RAY,
    REPORTER,
    REPORTER_PORT,
    STORAGE_VOLUME,
    pull_secrets,
)
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.jobs import CHANNELS, JOB_CONFIG_FILE, PRESTOP_LOCK_FOLDER, job_config
from nrl_operator.manifests.merge import layer, merge

PREFLIGHT = "preflight"
# A dead node resets no connection, and by Ray's defaults a worker would cling to its head for four minutes.
# Waiting gains nothing: a head gives up on a worker that it has not reached for half a minute.
_LEAVING_A_DEAD_HEAD = {"RAY_grpc_client_keepalive_timeout_ms": "30000", "RAY_gcs_rpc_server_reconnect_timeout_s": "30"}
SMALL = {"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}}

_AGENT_PORT = 52365
_MODEL_CACHE = "nrl-models"
_ASSIGNMENT_ANNOTATION = f"{names.GROUP}/assignment"


@dataclass(frozen=True)
class Templates:
    owner: Owner
    spec: Spec
    site: Site
    attempt: int
    secret: str
    avoided_nodes: Sequence[str] = ()
    estimates: Mapping[str, str] = field(default_factory=dict)  # Of host memory, by role.
    disk_requests: Mapping[str, str] = field(default_factory=dict)  # By role.

    def memory_request(self, role: str, pods: Pods) -> str:
        return pods.memory or self.estimates.get(role) or memory.default_request(pods)

    def memory_limits(self) -> dict[str, str]:
        """The limit of each role that has one, from its `memory` or from any template."""
        workers = {role: self.worker(role, pods) for role, pods in self.spec.cluster.workers.items()}
        templates = {"head": self._head(), **workers}
        return {role: limit for role, template in templates.items() if (limit := memory.limit_in(template))}

    def head(self) -> Json:
        workers = [self.worker(role, pods) for role, pods in self.spec.cluster.workers.items()]
        return secret_masking.with_masks(ray_start.without_client_server(self._head()), REPORTER, workers)

    def _head(self) -> Json:
        shared = [_at("nrl-ray", RAY_PATH), _at("nrl-channel", CHANNELS)]
        ray = {"name": RAY, "volumeMounts": shared, **_probes("/api/gcs_healthz", DASHBOARD_PORT)}
        containers = [ray | {"env": self._git_keys()}, self._reporter(shared)]
        volumes = [{"name": "nrl-ray", "emptyDir": {}}, {"name": "nrl-channel", "emptyDir": {}}]
        own = {"spec": {"containers": containers, "volumes": volumes}}
        return self._template("head", self.spec.cluster.head, own, cpu="250m")

    def preflight(self, purpose: Purpose) -> Json:
        """The head's, so that it sees what the trainer will. It has no Ray, and no sidecar that would never end."""
        template = self._head()
        folder = f"{CONTROL_PATH}/assignment"
        (ray,) = (container for container in template["spec"]["containers"] if container["name"] == RAY)
        changes = {
            "command": ["python", *TRAINER_COMMAND, f"{folder}/{JOB_CONFIG_FILE}"],
            "terminationMessagePath": str(Channel(Path(CHANNELS), self.attempt).result_file),
            "volumeMounts": [_at("nrl-assignment", folder)],
        }
        unused = ("args", "lifecycle", "startupProbe", "readinessProbe", "livenessProbe")
        container = merge(ray, changes | dict.fromkeys(unused))
        container["env"] = [variable for variable in ray["env"] if variable != self._token()]
        spec = memory.with_limits(self.spec, self.memory_limits())
        # As a file: in a command or a variable, a shell or the kubelet would expand the user's text.
        annotations = {_ASSIGNMENT_ANNOTATION: job_config(self.owner, spec, self.attempt, purpose).dumps()}
        item = {"path": JOB_CONFIG_FILE, "fieldRef": {"fieldPath": f"metadata.annotations['{_ASSIGNMENT_ANNOTATION}']"}}
        pod = {
            "containers": [container],
            "volumes": [*template["spec"]["volumes"], {"name": "nrl-assignment", "downwardAPI": {"items": [item]}}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        metadata = {"labels": {names.ROLE_LABEL: PREFLIGHT}, "annotations": annotations}
        template = {"metadata": merge(template["metadata"], metadata), "spec": template["spec"] | pod}
        return secret_masking.with_masks(template, RAY)

    def worker(self, role: str, workers: Workers, segment: int = 1) -> Json:
        ray = {"name": RAY, **_probes("/api/local_raylet_healthz", _AGENT_PORT)}
        pod: Json = {"containers": [ray]}
        if self.site.quick_start:
            ray["env"] = [init_container.VARIABLE]
        if workers.gpus:
            ray["resources"] = {"limits": {GPU: workers.gpus}}
            pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        if workers.gpu_type:
            pod["nodeSelector"] = {self.site.profile.gpu_type_label: workers.gpu_type}
        own = merge({"spec": pod}, scheduling.claims(self.owner, self.spec, workers))
        template = self._template(role, workers, own, cpu=str(workers.ranks_per_pod), gpu_count=workers.gpus)
        template = scheduling.close_together(template, self.owner, self.spec, role, segment)
        return disruption.avoiding(template, self.avoided_nodes)

    def _template(self, role: str, pods: Pods, own: Json, *, cpu: str, gpu_count: int = 0) -> Json:
        resources = {"requests": {"cpu": pods.cpu or cpu, "memory": self.memory_request(role, pods)}}
        if pods.memory:
            resources["limits"] = {"memory": pods.memory}
        labels = self.owner.labels | {names.ROLE_LABEL: role, names.ATTEMPT_LABEL: str(self.attempt)}
        base = profile.placed(layer(self._of_the_site(resources, gpu_count), own), pods)
        layers = [
            self._own_values(pods),
            self._users_additions(),
            profile.pod_template(pods),
            {"metadata": {"labels": labels}},  # The operator finds its pods by these.
        ]
        template = self._with_storage_keys(reduce(merge, layers, base))
        template = disk.with_request(template, self.disk_requests.get(role))
        template = gpus.hidden_unless_requested(template)
        return disruption.with_dead_node_toleration(secret_masking.with_termination_messages(template))

    def _of_the_site(self, resources: Json, gpu_count: int) -> Json:
        """The chart's template, and over that the profile."""
        chosen = self.site.profile
        cache = self.site.profile.model_cache
        volume = self._claims[cache.claim_name] if cache else None
        volumes = [{"name": volume} | self._claim_source(cache.claim_name)] if cache and volume == _MODEL_CACHE else []
        layers = [
            {"spec": {"volumes": volumes}},
            profile.for_ray(chosen, gpu_count, volume),
            profile.pod_template(chosen),
            profile.pod_template(chosen.gpu_pods if gpu_count else None),
        ]
        return reduce(layer, layers, merge(self._common(resources), self.site.pod_template))

    def _own_values(self, pods: Pods) -> Json:
        """Once more, since they win over the site's templates."""
        resources: Json = {"requests": {"cpu": pods.cpu, "memory": pods.memory}, "limits": {"memory": pods.memory}}
        given = {kind: {key: value for key, value in each.items() if value} for kind, each in resources.items()}
        ray = {"name": RAY, "image": self.spec.image, "resources": {kind: each for kind, each in given.items() if each}}
        pod = {
            "containers": [{key: value for key, value in ray.items() if value}],
            "terminationGracePeriodSeconds": self.spec.checkpoints.grace_period_seconds,
            "securityContext": self.spec.fs_group and {"fsGroup": self.spec.fs_group},
            "priorityClassName": scheduling.pod_priority(self.spec, self.site.profile.scheduler),
        }
        return {"spec": {key: value for key, value in pod.items() if value}}

    @property
    def _claims(self) -> dict[str, str]:
        """The volume of each. A pod that names one claim in two volumes never starts."""
        cache = self.site.profile.model_cache
        storage = self.spec.storage
        own = {storage.claim_name: STORAGE_VOLUME} if storage and storage.claim_name else {}
        return ({cache.claim_name: _MODEL_CACHE} if cache else {}) | own

    def _claim_source(self, claim: str) -> Json:
        """Attaches a claim that nothing writes as read-only, which keeps an fsGroup from changing its files."""
        cache = self.site.profile.model_cache
        written = [cache.claim_name] if cache and not cache.read_only else []
        for mount in self.spec.mounts or ():
            if mount.persistent_volume_claim and not mount.read_only:
                written.append(mount.persistent_volume_claim.claim_name)
        return {"persistentVolumeClaim": {"claimName": claim} | ({} if claim in written else {"readOnly": True})}

    def _with_storage_keys(self, template: Json) -> Json:
        """Last, since any layer's `envFrom` replaces the list."""
        containers = template["spec"].get("containers")
        keys = storage_keys(self.spec.storage)
        for container in containers if keys and isinstance(containers, list) else ():
            if isinstance(container, dict) and container.get("name") == RAY:
                ray = {"name": RAY, "envFrom": [*container.get("envFrom", ()), *keys["envFrom"]]}
                return merge(template, {"spec": {"containers": [ray]}})
        return template

    def _common(self, resources: Json) -> Json:
        variables = TRAINER_ENVIRONMENT | _LEAVING_A_DEAD_HEAD
        variables |= {"HF_HOME": f"{STORAGE_PATH}/cache/huggingface", "RAY_AUTH_MODE": "token"}
        env = [{"name": name, "value": value} for name, value in variables.items()]
        if self.site.ipv6:
            env += network.IPV6_VARIABLES
        ray = {
            "name": RAY,
            "image": self.site.image(self.spec),
            "workingDir": STORAGE_PATH,
            "env": [*env, self._token()],
            "resources": resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",  # Known faults are recognised by its last output.
            "securityContext": CONTAINER_SECURITY,
            "volumeMounts": [_at(STORAGE_VOLUME, STORAGE_PATH), _at("nrl-door", PRESTOP_LOCK_FOLDER)],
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
            "volumes": [
                {"name": STORAGE_VOLUME} | storage_volume(self.spec.storage),
                {"name": "nrl-door", "emptyDir": {}},
            ],
        }
        metadata = {"labels": identity.cloud_labels(self.spec.storage), "annotations": disruption.KEEP_NODE}
        return {
            "metadata": merge(network.OUTSIDE_THE_MESH, metadata),
            "spec": pod | pull_secrets(self.site.pull_secrets),
        }

    def _users_additions(self) -> Json:
        env = services.variables(self.owner, self.spec)
        env += [variable.for_container() for variable in self.spec.env or ()]
        ray: Json = {"name": RAY, "env": env, "volumeMounts": []}
        if self.spec.env_from:
            ray["envFrom"] = [source.document() for source in self.spec.env_from]
        claims = self._claims
        mounts = self.spec.mounts or ()
        volumes = []
        for index, mount in enumerate(mounts):
            name = volume = f"mount-{index}" + (f"-{mount.name}" if mount.name else "")
            place, source = _split(mount)
            if claim := mount.persistent_volume_claim:
                volume = claims.setdefault(claim.claim_name, name)
                source = self._claim_source(claim.claim_name)
            ray["volumeMounts"].append({"name": volume} | place)
            if volume == name:
                volumes.append({"name": name} | source)
        return {"spec": {"containers": [ray], "volumes": volumes}}

    def _reporter(self, shared: list[Json]) -> Json:
        proxies = profile.proxies(self.spec.env)
        form = [{"name": FORMAT_VARIABLE, "value": "json"}] if self.site.log_format == "json" else []
        (site,) = profile.for_storage(self.site.profile, REPORTER)["spec"].get("containers", [{}])
        own = {
            "name": REPORTER,
            "image": self.site.operator_image,
            "command": ["python", "-m", "nrl_operator.reporter"],
            "env": [self._token(), *self._git_keys(), *proxies, *form],
            "ports": [{"name": REPORTER, "containerPort": REPORTER_PORT}],
            "resources": SMALL,
            "securityContext": CONTAINER_SECURITY | {"readOnlyRootFilesystem": True},
            "volumeMounts": [_at(STORAGE_VOLUME, STORAGE_PATH), _at("nrl-door", PRESTOP_LOCK_FOLDER), *shared],
            **storage_keys(self.spec.storage),
            **_probes("/healthz", REPORTER_PORT),
        }
        return merge(site, own)

    def _git_keys(self) -> list[Json]:
        secret = self.spec.code.git.secret_name if self.spec.code and self.spec.code.git else None
        return [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
            for key, name in (GIT_VARIABLES.items() if secret else ())
        ]

    def _token(self) -> Json:
        return {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": {"name": self.secret, "key": "token"}}}


def storage_volume(storage: Storage | None) -> Json:
    claim = storage.claim_name if storage else None
    return {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}


def storage_keys(storage: Storage | None) -> Json:
    return {"envFrom": [{"secretRef": {"name": storage.secret_name}}]} if storage and storage.secret_name else {}


def _at(volume: str, path: str) -> Json:
    return {"name": volume, "mountPath": path}


def _split(mount: Mount) -> tuple[Json, Json]:
    """The container's part of a mount, and the volume's."""
    source = mount.document()
    source.pop("name", None)
    return {key: source.pop(key) for key in ("mountPath", "subPath", "readOnly") if key in source}, source


def _probes(path: str, port: int) -> Json:
    """KubeRay's own need wget, and wait 10 s. Ours bear with five minutes of silence, since a restart costs steps."""
    check = {"httpGet": {"path": path, "port": port}, "timeoutSeconds": 10}
    return {
        "startupProbe": check | {"periodSeconds": 1, "failureThreshold": 600},
        "readinessProbe": check | {"periodSeconds": 10, "failureThreshold": 30},
        "livenessProbe": check | {"periodSeconds": 10, "failureThreshold": 30},
    }
