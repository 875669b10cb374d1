"""Attaches pdb or an IDE to a paused process in a run's pod.

    this terminal <-> kubectl exec <-> python -m nrl_pod.debugger <-> the paused process

The run's `status.paused` lists the processes. For an IDE the session only starts debugpy, whose port is then forwarded.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.cluster.live_pods import exec_arguments, live_pods, python_command
from kubectl_nrl.cluster.port_forward import LOOPBACK, forward_port
from kubectl_nrl.debug import pdb_session
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES
from nrl_api.status import Pause
from nrl_api.storage.code_folder import LIBRARIES, PROJECT
from nrl_operator.manifests.jobs import PRESTOP_LOCK_FOLDER
from nrl_operator.policy.pod_state import PodState

_RELAY_EXIT_SECONDS = 5


def attach(kubectl: Kubectl, run: Object, process: str | None, debugger: str, wait: bool) -> tuple[PodState, Object]:
    """Runs a session of `debugger`, pdb or ide, with a paused process. Returns its pod and its last message."""
    for pod, pause, greeting in _candidates(kubectl, run, process, wait):
        last_message = _run_session(kubectl, pod, pause, debugger, greeting)
        if last_message is None:  # The status lags, so the process may have continued since.
            continue
        if last_message["end"] == "refused":
            raise UserError(last_message["why"])
        return pod, last_message
    raise UserError(f"{_describe_no_pause(run, process)}; see kubectl nrl status {run['metadata']['name']}")


def serve_ide(kubectl: Kubectl, run: Object, pod: PodState, remote_port: int, local_port: int, folder: Path) -> None:
    """Forwards debugpy's port until Ctrl-C, and prints the configuration that connects to it."""
    with forward_port(kubectl, pod.name, remote_port, local_port) as forward:
        terminal.note("Add this to the configurations in .vscode/launch.json and start it. Ctrl-C ends the forwarding.")
        print(json.dumps(vscode_configuration(run, forward.port, folder), indent=2), flush=True)
        forward.wait()


def vscode_configuration(run: Object, port: int, folder: Path) -> Object:
    """Returns an entry for `launch.json` that maps the project in `folder`, and its libraries, to the pod's copies."""
    code = run["spec"].get("code", {})
    pod_code = f"{PRESTOP_LOCK_FOLDER}/code"
    # The libraries come first, since the first mapping that fits counts and a library may be inside the project.
    mappings = []
    if "snapshot" in code:
        for index, library in enumerate(code.get("libraries", ())):
            local_root = (folder / Path(library).expanduser()).resolve()
            remote_root = f"{pod_code}/{LIBRARIES}/{index}/{local_root.name}"
            mappings.append({"localRoot": str(local_root), "remoteRoot": remote_root})
    mappings.append({"localRoot": str(folder.resolve()), "remoteRoot": code.get("path") or f"{pod_code}/{PROJECT}"})
    return {
        "name": f"nrl: {run['metadata']['name']}",
        "type": "debugpy",
        "request": "attach",
        "connect": {"host": LOOPBACK, "port": port},
        "pathMappings": mappings,
        "justMyCode": False,
    }


def _candidates(
    kubectl: Kubectl, run: Object, process: str | None, wait: bool
) -> Iterator[tuple[PodState, Pause, str]]:
    """Yields each paused process that `--process` selects, with its pod and the session's greeting."""
    name = run["metadata"]["name"]
    announced_waiting = False
    for current in kubectl.watch(run):
        phase = observed_phase(current)
        if phase in INACTIVE_PHASES:
            raise UserError(f"{name} is {phase}, so nothing in it is paused")
        pauses = [Pause.model_validate(pause) for pause in current.get("status", {}).get("paused", ())]
        selected = [pause for pause in pauses if not process or _is_selected(pause, process)]
        pods = live_pods(kubectl, current) if selected else []
        for pause in selected:
            for pod in pods:
                if _is_in_pod(pause, pod):
                    yield pod, pause, _greeting(pause, pauses)
        if not wait:
            return
        if not announced_waiting:
            announced_waiting = True
            unselected = f" (paused: {_list_processes(pauses)})" if pauses and not selected else ""
            terminal.note(f"Waiting, since {_describe_no_pause(run, process)}{unselected}")


def _is_selected(pause: Pause, process: str) -> bool:
    """Whether `process` is its name, with or without the article and in any case and spacing, its id or its IP."""
    words = pause.who.lower().split()
    without_article = words[1:] if words[0] in ("the", "a", "an") else words
    identifiers = ("".join(words), "".join(without_article), str(pause.pid), pause.address)
    return "".join(process.lower().split()) in identifiers


def _is_in_pod(pause: Pause, pod: PodState) -> bool:
    if pause.address:
        return pod.ip == pause.address
    return pod.role == "head"


def _greeting(pause: Pause, all_pauses: list[Pause]) -> str:
    greeting = pdb_session.describe(pause)
    if other_pauses := [other for other in all_pauses if other is not pause]:
        greeting += f"\nAlso paused: {_list_processes(other_pauses)}. Choose with --process"
    return greeting


def _list_processes(pauses: list[Pause]) -> str:
    return ", ".join(f"{pause.who} (process {pause.pid})" for pause in pauses)


def _describe_no_pause(run: Object, process: str | None) -> str:
    subject = f"process {process!r}" if process else "process"
    return f"no {subject} of {run['metadata']['name']} is paused"


def _run_session(kubectl: Kubectl, pod: PodState, pause: Pause, debugger: str, greeting: str) -> Object | None:
    """Returns the session's last message, or None if the process was no longer paused."""
    relay_command = python_command("nrl_pod.debugger", str(pause.pid), debugger)
    command = kubectl.command(*exec_arguments(pod, *relay_command, flags=("--stdin",)))
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as relay,
    ):
        assert relay.stdin
        assert relay.stdout
        try:
            last_message = pdb_session.interact(relay.stdout.fileno(), relay.stdin.fileno(), greeting)
        finally:
            relay.stdin.close()
            try:
                relay.wait(_RELAY_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                relay.kill()
        was_not_paused = last_message is None and relay.returncode == 0
        if last_message or was_not_paused:
            return last_message
        errors.seek(0)
        reason = errors.read().decode(errors="replace").strip() or "the process has ended"
    raise UserError(f"no connection to {pause.who} in the pod {pod.name}: {reason}")
