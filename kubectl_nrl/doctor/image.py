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

_SECONDS = 600  # A first pull of the CUDA image takes minutes.
_PULL_SECONDS = 30  # For a pull that has failed. The kubelet tries again meanwhile.
_TTL_SECONDS = 300  # In case this process is killed.
_LEFT_OUT = ("code", "storage", "suspend", "debug", "keepClusterSeconds", "services")


def check_image(
    kubectl: Kubectl, file: str | None, settings: Sequence[str] | None, image: str | None, seconds: int | None
) -> list[Finding]:
    run = None if file is None else load(file, settings).run
    seconds = seconds or _SECONDS
    document = _probe(run, image, seconds)
    cluster = ClusterView(in_namespace_of(run, kubectl))
    if names.API_VERSION not in cluster.apis:
        return list(installation.crd(cluster))
    if lacking := [verb for verb in probe.RIGHTS if not cluster.may(verb, names.RESOURCE)]:
        raise UserError(f"--image needs the right to {' and '.join(lacking)} runs; ask for the role nrl-editor")
    gpus = run and run.spec.cluster.gpus
    subject = document["spec"].get("image") or f"the site's {'CUDA' if gpus else 'CPU'} image"
    terminal.note(f"Checking {subject} in a pod in {cluster.namespace}")
    with probe.created(cluster.kubectl, document) as runs:
        return _verdict(cluster, runs, subject, seconds)


def _probe(run: RLRun | None, image: str | None, seconds: int) -> Object:
    if run and run.spec.entrypoint:
        raise UserError("--image checks for our trainer's libraries, which a run with spec.entrypoint does not use")
    given = run.as_written()["spec"] if run else probe.SPEC
    spec = {field: value for field, value in given.items() if field not in _LEFT_OUT}
    spec |= {"deadlines": {"startSeconds": seconds}, "ttlSecondsAfterFinished": _TTL_SECONDS}
    document = probe.document(
        spec | ({} if image is None else {"image": image}), {names.CHECK_IMAGE_ANNOTATION: "true"}
    )
    validate(TrainingRun, document, lambda _: "--image: ")
    return document


def _verdict(cluster: ClusterView, runs: Iterator[Object], subject: str, seconds: int) -> list[Finding]:
    started = time.monotonic()
    told = set()
    first_failed_pull = None
    while True:
        run = next(runs)
        now = time.monotonic()
        if not observed_phase(run):
            if now - started > (patience := min(seconds, probe.OPERATOR_SECONDS)):
                return [Check.OPERATOR.problem(f"it did not answer in {patience} s", installation.why_silent(cluster))]
            continue
        status = Status.model_validate(run["status"])
        message = status.message or ""
        if status.phase is Phase.SUCCEEDED:
            return [Check.IMAGE.ok(f"{subject}: {message}")]
        if status.phase is Phase.FAILED:
            return [Check.IMAGE.problem(f"{subject}: {problem}") for problem in status.problems or [message]]
        if failing := re.search("ErrImagePull|ImagePullBackOff", message):
            first_failed_pull = first_failed_pull or now
        hopeless = failing and first_failed_pull and now - first_failed_pull > _PULL_SECONDS
        if hopeless or re.search("InvalidImageName|ErrImageNeverPull", message):
            return [Check.IMAGE.problem(f"{subject}: {message}", "check its name, and the chart's images.pullSecrets")]
        if now - started > seconds + probe.OPERATOR_SECONDS:  # The operator should have ended it by now.
            return [Check.IMAGE.problem(f"{subject}: no verdict in {seconds} s: {message}", "raise --timeout")]
        if message not in told:
            told.add(message)
            terminal.note(one_line(message))
