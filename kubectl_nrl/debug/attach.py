"""Attaches pdb or an IDE to a paused process in a run's pod."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.cluster.live_pods import DOOR, inside, live_pods, python
from kubectl_nrl.cluster.port_forward import LOOPBACK, forwarded
from kubectl_nrl.debug import pdb_session
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES
from nrl_api.status import Pause
from nrl_api.storage.code_folder import LIBRARIES, PROJECT
from nrl_operator.policy.pod_state import PodState

_LEAVE_SECONDS = 5


def reach(kubectl: Kubectl, run: Object, process: str | None, request: str, wait: bool) -> tuple[PodState, Object]:
    """Holds a session with the chosen process. Returns its pod and its last message."""
    for pod, pause, greeting in _candidates(kubectl, run, process, wait):
        # The status lags, so the process may have gone on.
        if (last := _session(kubectl, pod, pause, request, greeting)) is not None:
            if last["end"] == "refused":
                raise UserError(last["why"])
            return pod, last
    raise UserError(f"{_nothing(run, process)}; see kubectl nrl status {run['metadata']['name']}")


def serve_ide(kubectl: Kubectl, run: Object, pod: PodState, remote: int, local: int, folder: Path) -> None:
    with forwarded(kubectl, pod.name, remote, local) as forward:
        terminal.note("Add this to the configurations in .vscode/launch.json and start it. Ctrl-C ends the forwarding.")
        print(json.dumps(configuration(run, forward.port, folder), indent=2), flush=True)
        forward.hold()


def configuration(run: Object, port: int, folder: Path) -> Object:
    """VS Code's. The libraries come first, since the first mapping that fits counts and one may be in the project."""
    code = run["spec"].get("code", {})
    unpacked = f"{DOOR}/code"
    frozen = code.get("libraries", ()) if "snapshot" in code else ()
    libraries = [(folder / Path(library).expanduser()).resolve() for library in frozen]
    roots = [(path, f"{unpacked}/{LIBRARIES}/{index}/{path.name}") for index, path in enumerate(libraries)]
    roots.append((folder.resolve(), code.get("path") or f"{unpacked}/{PROJECT}"))
    return {
        "name": f"nrl: {run['metadata']['name']}",
        "type": "debugpy",
        "request": "attach",
        "connect": {"host": LOOPBACK, "port": port},
        "pathMappings": [{"localRoot": str(here), "remoteRoot": there} for here, there in roots],
        "justMyCode": False,
    }


def _candidates(
    kubectl: Kubectl, run: Object, process: str | None, wait: bool
) -> Iterator[tuple[PodState, Pause, str]]:
    name = run["metadata"]["name"]
    told = False
    for current in kubectl.watch(run):
        if (resting := observed_phase(current)) in INACTIVE_PHASES:
            raise UserError(f"{name} is {resting}, so nothing in it is paused")
        pauses = [Pause.model_validate(pause) for pause in current.get("status", {}).get("paused", ())]
        chosen = [pause for pause in pauses if not process or _is_meant(pause, process)]
        pods = live_pods(kubectl, current) if chosen else []
        for pause in chosen:
            for pod in pods:
                if pod.ip == pause.address if pause.address else pod.role == "head":
                    others = _listed([other for other in pauses if other is not pause])
                    more = f"\nAlso paused: {others}. Choose with --process" if others else ""
                    yield pod, pause, f"{pdb_session.describe(pause)}{more}"
        if not wait:
            return
        if not told:
            told = True
            others = f" (paused: {_listed(pauses)})" if pauses and not chosen else ""
            terminal.note(f"Waiting, since {_nothing(run, process)}{others}")


def _is_meant(pause: Pause, process: str) -> bool:
    words = pause.who.lower().split()
    short = words[1:] if words[0] in ("the", "a", "an") else words
    return "".join(process.lower().split()) in ("".join(words), "".join(short), str(pause.pid), pause.address)


def _listed(pauses: list[Pause]) -> str:
    return ", ".join(f"{pause.who} (process {pause.pid})" for pause in pauses)


def _nothing(run: Object, process: str | None) -> str:
    return f"no process{f' {process!r}' if process else ''} of {run['metadata']['name']} is paused"


def _session(kubectl: Kubectl, pod: PodState, pause: Pause, request: str, greeting: str) -> Object | None:
    command = inside(pod, *python("nrl_pod.debugger", str(pause.pid), request), flags=("--stdin",))
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            kubectl.command(*command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as relay,
    ):
        assert relay.stdin
        assert relay.stdout
        try:
            last = pdb_session.converse(relay.stdout.fileno(), relay.stdin.fileno(), greeting)
        finally:
            relay.stdin.close()
            try:
                relay.wait(_LEAVE_SECONDS)
            except subprocess.TimeoutExpired:
                relay.kill()
        if last or (last is None and relay.returncode == 0):
            return last
        errors.seek(0)
        why = errors.read().decode(errors="replace").strip() or "the process has ended"
    raise UserError(f"no connection to {pause.who} in the pod {pod.name}: {why}")
