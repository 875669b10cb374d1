"""Prints what the pods of one of `spec.services` have written. That is not kept in the run directory."""

import math
import re
import subprocess
import tempfile

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, pods_selector
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.names import SERVICE_LABEL


def print_service_logs(
    kubectl: Kubectl, run: Object, service: str, *, follow: bool, tail: int, seconds: float | None
) -> None:
    """Prints the last `tail` lines of each pod, or all for -1, and of those only the last `seconds`."""
    name = run["metadata"]["name"]
    services = [entry["name"] for entry in run["spec"].get("services", ())]
    is_an_environment = re.fullmatch("env-[0-9]+", service)  # The operator derives those services.
    if service not in services and not is_an_environment:
        hint = suggestion(service, services) if services else "it has none"
        raise UserError(one_line(f"--service: {name} has no service {service}; {hint}"))
    selector = f"{pods_selector(run)},{SERVICE_LABEL}={service}"
    pods = kubectl.json("get", "pods", selector)["items"]
    if not pods:
        raise UserError(
            f"{service} has no pod now, and its output goes with its pods; launch --keep-cluster keeps them"
        )
    flags = [f"--tail={tail}", f"--follow={follow}", f"--prefix={len(pods) > 1}", f"--max-log-requests={len(pods)}"]
    if seconds:
        flags.append(f"--since={math.ceil(seconds)}s")
    command = kubectl.command("logs", selector, *flags)
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            for line in process.stdout:  # A service may run what a model wrote, so its text is sanitized too.
                terminal.say(line.decode(errors="replace"), end="")
        if process.returncode:
            errors.seek(0)
            raise KubectlError(one_line(errors.read().decode(errors="replace")).removeprefix("error: "))
