"""For `launch --replace`: ends a run so that the next of its name gets its pods."""

import json
import time

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase, storage_of
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import HAND_OVER_ANNOTATION, INACTIVE_PHASES, RESOURCE
from nrl_api.schema.validation import validate
from nrl_api.spec.root import Spec, spec_model_for
from nrl_operator.manifests import memory, objects
from nrl_operator.manifests.inputs import Site

_OPERATOR_SECONDS = 30
_POLL_SECONDS = 0.1


def retire(kubectl: Kubectl, old: Object, new: Spec) -> None:
    """A live run saves first. Its run directory stays."""
    name = old["metadata"]["name"]
    fits = _fits(old, new)
    patch = {"metadata": {"annotations": {HAND_OVER_ANNOTATION: "true" if fits else None}}, "spec": {"suspend": True}}
    run = kubectl.json("patch", RESOURCE, name, "--type=merge", f"--patch={json.dumps(patch)}")
    if run.get("status", {}).get("phase") not in INACTIVE_PHASES:
        terminal.note(f"Stopping the last {name}")
    started = time.monotonic()
    while not _has_let_go(run, fits):
        waited = time.monotonic() - started
        if not observed_phase(run) and waited > _OPERATOR_SECONDS:
            raise UserError(f"cannot replace {name}, since nrl's operator does not answer; is it running?")
        time.sleep(min(1, _POLL_SECONDS + waited / 20))
        run = kubectl.get_run(name)
    status = run["status"]
    if not fits:
        terminal.note(
            "note: the new spec needs other pods (image, env, mounts, storage, hardware or the models' memory), "
            "so it waits for new ones"
        )
    elif "keptCluster" not in status:
        terminal.note(f"note: the last {name} has no pods left, so this waits for new ones; --keep-cluster keeps them")
    kubectl("delete", RESOURCE, name, "--cascade=foreground", "--ignore-not-found")
    if directory := status.get("runDirectory"):
        terminal.note(f"The files of the last {name} stay in {directory}")


def _fits(old: Object, new: Spec) -> bool:
    try:
        spec = validate(spec_model_for(old["spec"]), old["spec"] | {"storage": storage_of(old) or None})
    except UserError:
        return False
    if memory.sizing_hash(new) not in (None, memory.sizing_hash(spec)):
        return False
    return spec.profile == new.profile and objects.template_hash(spec, Site()) == objects.template_hash(new, Site())


def _has_let_go(run: Object, fits: bool) -> bool:
    kept = run.get("status", {}).get("keptCluster")
    return bool(observed_phase(run)) and (kept["released"] if kept and fits else observed_phase(run) in INACTIVE_PHASES)
