"""Serves or exports a checkpoint within the cluster.

Each is an RLRun whose `entrypoint` is `nrl_trainer.serving`. So it gets its image, its queue, its isolation and its log
as any run does, and needs no right but those to launch a run.
"""

import posixpath
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, observed_phase, storage_of
from kubectl_nrl.cluster.live_pods import exec_arguments, live_pods
from kubectl_nrl.cluster.port_forward import LOOPBACK, PortForward, exiting_on_signals, forward_port
from kubectl_nrl.launch import derived_runs
from kubectl_nrl.launch.follow import RunEndedError, has_reached
from kubectl_nrl.manifest import editing
from kubectl_nrl.manifest.overrides import Override
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, either
from nrl_api.names import RESOURCE
from nrl_api.protocol.serving import (
    PROBE_COMMAND,
    SERVER_PORT,
    SERVING_COMMAND,
    ExportRequest,
    ServeRequest,
    ServingRequest,
)
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.recovery import Storage
from nrl_api.status import Phase, Status

DEFAULT_MAX_SECONDS = 12 * 3600
_INHERITED_FIELDS = (
    "storage",
    "env",
    "envFrom",
    "mounts",
    "fsGroup",
    "image",
    "profile",
    "queue",
    "priority",
    "project",
)
_OWN_ARGUMENTS = ("--api-key", "--host", "--port")
_PROBE_SECONDS = 2
_PLACEMENT_FIELDS = ("nodeSelector", "tolerations", "podTemplate")


@dataclass(frozen=True)
class Server:
    """A checkpoint behind vLLM's OpenAI API, at a port of this machine."""

    url: str  # An OpenAI client's `base_url`.
    model: str
    run_name: str  # Of the RLRun that serves.
    api_key: str = field(repr=False)
    forward: PortForward = field(repr=False)


def require_language_model(run: Object) -> None:
    if run["spec"].get("algorithm", {}).get("name") == "reward-model":
        raise UserError(f"{run['metadata']['name']} trains a reward model, which writes no text; export it instead")


def require_no_own_arguments(vllm_arguments: Sequence[str]) -> None:
    """Refuses those that nrl sets. A key would stand in the spec, and another address would expose the server."""
    for argument in vllm_arguments:
        if (flag := argument.partition("=")[0].replace("_", "-")) in _OWN_ARGUMENTS:
            raise UserError(f"vLLM's {flag} cannot be given, since nrl chooses the server's address and key")


def gpus_to_serve(spec: Object) -> int:
    """Returns as many GPUs as one of the run's engines had, or 0 for a run on CPUs."""
    has_gpus = _engine_pods(spec).get("gpus")
    return int(spec.get("rollout", {}).get("tensorParallel", 1)) if has_gpus else 0


def start_server(
    kubectl: Kubectl,
    run: Object,
    checkpoint: str,
    overrides: Sequence[Override] = (),
    *,
    max_seconds: int | None = DEFAULT_MAX_SECONDS,
    vllm_arguments: Sequence[str] = (),
) -> Object:
    """Creates the run that serves the checkpoint, on one pod like those that the run's engines had."""
    require_language_model(run)
    require_no_own_arguments(vllm_arguments)
    directory = derived_runs.checkpoints_directory(run, checkpoint)
    gpus = gpus_to_serve(run["spec"])
    hardware_fields = ("gpuType",) if gpus else ("cpu", "memory")
    worker = _only(_engine_pods(run["spec"]), *_PLACEMENT_FIELDS, *hardware_fields) | {"gpus": gpus}
    spec = _program_spec(run, worker) | ({"deadlines": {"runSeconds": max_seconds}} if max_seconds else {})
    spec = editing.edited(spec, overrides)
    request = ServeRequest(
        run_directory=directory,
        checkpoint=checkpoint,
        model_name=run["metadata"]["name"],
        gpus=editing.validated("server", spec | {"entrypoint": ["python"]}).spec.cluster.trainer.gpus,
        vllm_arguments=list(vllm_arguments),
    )
    return _create(kubectl, run, spec, request)


def request_of_server(run: Object) -> ServeRequest | None:
    """Returns what the run serves, or None if `start_server` did not make it."""
    *command, request = run["spec"].get("entrypoint", [""])
    with suppress(ValueError):
        return ServeRequest.model_validate_json(request) if tuple(command) == SERVING_COMMAND else None
    return None


@contextmanager
def connected(kubectl: Kubectl, server_run: Object, port: int = 0, *, keep: bool = False) -> Iterator[Server]:
    """Waits until the server answers, and forwards its port. At the end it deletes the run, unless it is to `keep`."""
    name = server_run["metadata"]["name"]
    request = request_of_server(server_run)
    assert request
    with exiting_on_signals():
        try:
            try:
                pod_name, api_key = _wait_for_server(kubectl, server_run)
            except RunEndedError:
                keep = True  # For its log. It holds no pods.
                raise
            with forward_port(kubectl, pod_name, SERVER_PORT, port) as forward:
                yield Server(f"http://{LOOPBACK}:{forward.port}/v1", request.model_name, name, api_key, forward)
        finally:
            if not keep:
                _delete(kubectl, name)


def export(
    kubectl: Kubectl,
    run: Object,
    request: ExportRequest,
    overrides: Sequence[Override] = (),
    token_secret: str | None = None,
) -> str:
    """Has a CPU pod carry out the request, and returns its sentence on where the model is."""
    if request.destination:
        _require_lasting_place(derived_runs.spec_of(run), request.destination)
    head = run["spec"].get("cluster", {}).get("head", {})
    spec = _program_spec(run, _only(head, "nodeSelector", "tolerations", "cpu"))
    if token_secret:
        token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": token_secret, "key": "HF_TOKEN"}}}
        spec["env"] = [*(variable for variable in spec.get("env", ()) if variable["name"] != "HF_TOKEN"), token]
    export_run = _create(kubectl, run, editing.edited(spec, overrides), request)
    name = export_run["metadata"]["name"]
    try:
        status = next(status for _, status in _statuses(kubectl, export_run) if status.phase is Phase.SUCCEEDED)
    except KeyboardInterrupt:
        terminal.note(f"No longer waiting. {name} goes on; see kubectl nrl logs {name}")
        raise
    _delete(kubectl, name)
    return next((line for line in _last_lines(status) if line.startswith("Exported ")), "Exported the checkpoint")


def export_request(
    run: Object,
    checkpoint: str,
    *,
    destination: str | None = None,
    repository: str | None = None,
    public: bool = False,
    dtype: str | None = None,
) -> ExportRequest:
    """Returns the request. By default the model goes to `models/` in the run's storage, or for a local run here."""
    if destination and repository:
        raise UserError("give --to or --hub, not both")
    if public and not repository:
        raise UserError("--public needs --hub")
    directory = derived_runs.checkpoints_directory(run, checkpoint)
    if not (destination or repository):
        if not checkpoint.isdecimal():  # The name has the step, which must not change meanwhile.
            listed = run["status"]["checkpoints"]
            checkpoint = str(next(entry["step"] for entry in listed if checkpoint == "latest" or entry.get("best")))
        destination = f"{run['metadata']['name']}-step-{checkpoint}"
        if storage := storage_of(run):
            destination = f"{Storage.model_validate(storage).root}/models/{destination}"
    return ExportRequest(
        run_directory=directory,
        checkpoint=checkpoint,
        destination=destination,
        repository=repository,
        public=public,
        dtype=dtype,
    )


def _require_lasting_place(spec: Object, destination: str) -> None:
    """Refuses a path that would go with the pod."""
    mounts = spec.get("mounts", ())
    volumes = [mount["mountPath"] for mount in mounts if "persistentVolumeClaim" in mount and not mount.get("readOnly")]
    if "uri" not in spec.get("storage", {}):
        volumes.append(STORAGE_PATH)
    is_on_a_volume = any(posixpath.normpath(destination).startswith(f"{volume.rstrip('/')}/") for volume in volumes)
    if "://" not in destination and not is_on_a_volume:
        places = either([*(f"a path under {volume}" for volume in volumes), "a URI"])
        raise UserError(f"--to: the export runs in a pod, so give {places}; download brings a model to this machine")


def _engine_pods(spec: Object) -> Object:
    cluster = spec.get("cluster", {})
    return dict(cluster.get("rollout") or cluster.get("trainer", {}))


def _only(document: Object, *fields: str) -> Object:
    return {key: value for key, value in document.items() if key in fields}


def _program_spec(run: Object, worker: Object) -> Object:
    """Returns a spec, so far without its command, with one worker pod and the run's storage, variables and site."""
    source = derived_runs.spec_of(run)
    spec = _only(source, *_INHERITED_FIELDS)
    if packages := source.get("code", {}).get("packages"):  # A model's own code may need them.
        spec["code"] = {"packages": packages}
    cluster = _only(source.get("cluster", {}), "head") | {"trainer": worker}
    return spec | {"cluster": cluster, "retries": {"application": 0}}


def _create(kubectl: Kubectl, run: Object, spec: Object, request: ServingRequest) -> Object:
    spec = derived_runs.without_unrecorded_values(spec)
    spec |= {"entrypoint": [*SERVING_COMMAND, request.model_dump_json(by_alias=True, exclude_none=True)]}
    name = derived_runs.name_after(run, f"{request.kind}-{secrets.token_hex(2)}")
    created = kubectl.json("create", "--filename=-", body=editing.validated(name, spec).as_written())
    terminal.note(f"Created the run {name}")
    return created


def _statuses(kubectl: Kubectl, run: Object) -> Iterator[tuple[Object, Status]]:
    """Yields the run and its status at each poll, and notes each new message. A failure or a stop is an error."""
    name = run["metadata"]["name"]
    last_message = None
    for current in kubectl.watch(run):
        if not observed_phase(current):
            continue
        status = Status.model_validate(current["status"])
        errors = [line.removeprefix("error: ") for line in _last_lines(status) if line.startswith("error: ")]
        if errors and status.phase is Phase.FAILED:
            raise RunEndedError(f"{errors[0]} (see kubectl nrl logs {name})")
        has_reached(name, status, Phase.SUCCEEDED)
        if status.message and status.message != last_message:
            terminal.note(status.message)
            last_message = status.message
        yield current, status


def _last_lines(status: Status) -> list[str]:
    """Returns the end of the log, the last line first."""
    return status.logs.tail[::-1] if status.logs else []


def _wait_for_server(kubectl: Kubectl, run: Object) -> tuple[str, str]:
    """Returns the name of the server's pod and its key, once it answers there."""
    for current, status in _statuses(kubectl, run):
        if status.phase is Phase.SUCCEEDED:
            break
        if status.phase is not Phase.RUNNING:
            continue
        try:
            pod = live_pods(kubectl, current, "trainer")[0]
            api_key = kubectl(*exec_arguments(pod, *PROBE_COMMAND)).decode(errors="replace").strip()
        except UserError as error:  # The pod may be on its way out, which the status will show.
            if isinstance(error, KubectlError) and error.lacks_right:
                raise
            continue
        if api_key:
            return pod.name, api_key
        time.sleep(_PROBE_SECONDS)
    raise RunEndedError(f"{run['metadata']['name']} has ended; see its log")


def _delete(kubectl: Kubectl, name: str) -> None:
    try:
        kubectl("delete", RESOURCE, name, "--ignore-not-found")
    except KubectlError as error:
        terminal.note(f"warning: {name} is still there ({error}); remove it with kubectl nrl delete {name}")
