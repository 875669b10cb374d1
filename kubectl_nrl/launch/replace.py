"""Ends a run for `launch --replace`, so that the next run of its name gets its pods."""

import time

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase, storage_of
from kubectl_nrl.cluster.operator_wait import OPERATOR_TIMEOUT_SECONDS, OperatorTimeoutError
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES, RESOURCE
from nrl_api.schema.validation import validate
from nrl_api.spec.root import Spec
from nrl_api.spec.training_spec import spec_model_for
from nrl_operator.manifests import memory, objects
from nrl_operator.manifests.inputs import Site

_FIRST_POLL_SECONDS = 0.1


def stop_and_delete(kubectl: Kubectl, old_run: Object, new_spec: Spec) -> None:
    """Deletes the old run, once it has saved and released its pods. Its run directory stays."""
    name = old_run["metadata"]["name"]
    reuses_pods = _can_reuse_pods(old_run, new_spec)
    run = kubectl.set_suspend(old_run, True, hand_over=reuses_pods)
    if run.get("status", {}).get("phase") not in INACTIVE_PHASES:
        terminal.note(f"Stopping the last {name}")
    started = time.monotonic()
    while not _has_released_pods(run, reuses_pods):
        waited = time.monotonic() - started
        if not observed_phase(run) and waited > OPERATOR_TIMEOUT_SECONDS:
            raise OperatorTimeoutError(f"replace {name}")
        time.sleep(min(1, _FIRST_POLL_SECONDS + waited / 20))
        run = kubectl.get_run(name)
    status = run["status"]
    if not reuses_pods:
        terminal.note(
            "note: the new spec needs other pods (image, env, mounts, storage, hardware or the models' memory), "
            "so it waits for new ones"
        )
    elif "keptCluster" not in status:
        terminal.note(f"note: the last {name} has no pods left, so this waits for new ones; --keep-cluster keeps them")
    kubectl("delete", RESOURCE, name, "--cascade=foreground", "--ignore-not-found")
    if directory := status.get("runDirectory"):
        terminal.note(f"The files of the last {name} stay in {directory}")


def _can_reuse_pods(old_run: Object, new_spec: Spec) -> bool:
    try:
        old_spec = validate(spec_model_for(old_run["spec"]), old_run["spec"] | {"storage": storage_of(old_run) or None})
    except UserError:
        return False
    if memory.sizing_hash(new_spec) not in (None, memory.sizing_hash(old_spec)):
        return False
    if old_spec.profile != new_spec.profile:
        return False
    return objects.template_hash(old_spec, Site()) == objects.template_hash(new_spec, Site())


def _has_released_pods(run: Object, reuses_pods: bool) -> bool:
    phase = observed_phase(run)
    if not phase:
        return False
    kept_cluster = run["status"].get("keptCluster")
    if kept_cluster and reuses_pods:
        return bool(kept_cluster["released"])
    return phase in INACTIVE_PHASES
