"""Checks an image, through a probe run for which the operator starts one CPU pod and nothing else."""

import re
import time
from collections.abc import Iterator, Sequence

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.doctor import installation, probe
from kubectl_nrl.doctor.checkup import in_namespace_of
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.manifest.loading import load
from kubectl_nrl.output import terminal
from nrl_api import names
from nrl_api.errors import UserError, one_line
from nrl_api.rlrun import RLRun, TrainingRun
from nrl_api.schema.validation import validate
from nrl_api.status import Phase, Status

_DEFAULT_SECONDS = 600  # A first pull of the CUDA image takes minutes.
_PULL_SECONDS = 30  # The kubelet gets this long to retry a pull that has failed.
_TTL_SECONDS = 300  # The operator then deletes the probe, in case this process is killed.
_OMITTED_FIELDS = ("code", "storage", "suspend", "debug", "keepClusterSeconds", "services")


def check_image(
    kubectl: Kubectl, file: str | None, settings: Sequence[str] | None, image: str | None, seconds: int | None
) -> list[Finding]:
    """Checks `image`, or else the image of the run in `file`, or else the chart's."""
    run = None if file is None else load(file, settings).run
    seconds = seconds or _DEFAULT_SECONDS
    document = _probe_document(run, image, seconds)
    cluster = ClusterView(in_namespace_of(run, kubectl))
    if names.API_VERSION not in cluster.apis:
        return list(installation.check_crd(cluster))
    if denied_verbs := [verb for verb in probe.VERBS if not cluster.can_i(verb, names.RESOURCE)]:
        raise UserError(f"--image needs the right to {' and '.join(denied_verbs)} runs; ask for the role nrl-editor")
    has_gpus = run and run.spec.cluster.gpus
    subject = document["spec"].get("image") or f"the site's {'CUDA' if has_gpus else 'CPU'} image"
    terminal.note(f"Checking {subject} in a pod in {cluster.namespace}")
    with probe.temporary_run(cluster.kubectl, document) as updates:
        return _wait_for_result(cluster, updates, subject, seconds)


def _probe_document(run: RLRun | None, image: str | None, seconds: int) -> Object:
    if run and run.spec.entrypoint:
        raise UserError("--image checks for our trainer's libraries, which a run with spec.entrypoint does not use")
    base_spec = run.as_written()["spec"] if run else probe.MINIMAL_SPEC
    spec = {field: value for field, value in base_spec.items() if field not in _OMITTED_FIELDS}
    spec["deadlines"] = {"startSeconds": seconds}
    spec["ttlSecondsAfterFinished"] = _TTL_SECONDS
    if image is not None:
        spec["image"] = image
    document = probe.run_document(spec, {names.CHECK_IMAGE_ANNOTATION: "true"})
    validate(TrainingRun, document, lambda _: "--image: ")
    return document


def _wait_for_result(cluster: ClusterView, updates: Iterator[Object], subject: str, seconds: int) -> list[Finding]:
    """Follows the probe run until it ends or cannot succeed, and prints each new status message once."""
    started_at = time.monotonic()
    operator_seconds = min(seconds, probe.OPERATOR_SECONDS)
    printed_messages = set()
    pull_failed_at = None
    while True:
        run = next(updates)
        now = time.monotonic()
        if not observed_phase(run):
            if now - started_at > operator_seconds:
                fix = installation.silent_operator_fix(cluster)
                return [Check.OPERATOR.problem(f"it did not answer in {operator_seconds} s", fix)]
            continue

        status = Status.model_validate(run["status"])
        message = status.message or ""
        if status.phase is Phase.SUCCEEDED:
            return [Check.IMAGE.ok(f"{subject}: {message}")]
        if status.phase is Phase.FAILED:
            return [Check.IMAGE.problem(f"{subject}: {problem}") for problem in status.problems or [message]]

        pull_timed_out = False
        if re.search("ErrImagePull|ImagePullBackOff", message):
            pull_failed_at = pull_failed_at or now
            pull_timed_out = now - pull_failed_at > _PULL_SECONDS
        if pull_timed_out or re.search("InvalidImageName|ErrImageNeverPull", message):
            return [Check.IMAGE.problem(f"{subject}: {message}", "check its name, and the chart's images.pullSecrets")]
        if now - started_at > seconds + probe.OPERATOR_SECONDS:  # The operator should have ended it by now.
            return [Check.IMAGE.problem(f"{subject}: no verdict in {seconds} s: {message}", "raise --timeout")]
        if message not in printed_messages:
            printed_messages.add(message)
            terminal.note(one_line(message))
