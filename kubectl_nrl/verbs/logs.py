from typing import Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import PATIENCE_SECONDS, Kubectl, observed_phase
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES


def logs(
    name: options.Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends or is stopped.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, help="Only this attempt's log.")] = None,
    role: Annotated[
        Literal["head", "trainer", "rollout", "rewards", "auxiliary"] | None,
        typer.Option(help="Only this role's lines."),
    ] = None,
    tail: Annotated[int, typer.Option(min=-1, help="Begin with the last so many lines. -1: all.")] = -1,
    since: Annotated[str, typer.Option(metavar="DURATION", help="Only lines newer than this, such as 5m.")] = "0",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print a run's log, attempt after attempt, also once its pods are gone."""
    from kubectl_nrl.storage.client import StorageClient
    from kubectl_nrl.storage.log_reader import LogReader
    from nrl_api.status import Status
    from nrl_api.storage.run_directory import log_path
    from nrl_operator.transfer.queries import FindLines, LogWindow

    seconds = options.seconds_in(since, "--since")
    count = None if tail < 0 else tail
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    if role not in (None, "head") and "entrypoint" in run["spec"]:
        raise UserError(f"--role {role}: {name} runs a program of its own, whose workers have no roles; leave it out")
    attempts = max((each["number"] for each in run.get("status", {}).get("attempts", ())), default=1)
    if attempt and attempt > attempts:
        raise UserError(f"{name} has no attempt {attempt}; its newest is {attempts}")
    reader = None
    with StorageClient(kubectl, patience=PATIENCE_SECONDS) if follow else StorageClient(kubectl) as storage:
        for current in kubectl.watch(run):
            status = Status.model_validate(current.get("status", {}))
            directory = status.run_directory or ""
            newest = status.logs.path if status.logs else None
            started = [a.number for a in status.attempts if a.head or log_path(directory, a.number) == newest]
            over = attempt and not any(a.number == attempt and not a.outcome for a in status.attempts)
            last_look = not follow or observed_phase(current) in INACTIVE_PHASES or (over and started)
            if not started or not directory:
                if last_look:
                    reason = status.message or "no status"
                    raise UserError(f"{name} has no log, since its trainer has not started: {reason}")
                continue
            last = attempt or started[-1]
            end = None
            if not reader:
                window = LogWindow(attempt=1, offset=0, end=0)
                if attempt or seconds or count is not None:
                    question = FindLines(first=attempt or 1, last=last, role=role, tail=count, seconds=seconds)
                    window = storage.query(current, directory, question)
                if attempt and last_look and not window.end:
                    raise UserError(f"attempt {attempt} of {name} has no log; see kubectl nrl status {name}")
                if window.empty and last_look:
                    return
                end = window.end if count and not follow else None
                reader = LogReader(storage, window.attempt, window.offset, role, bool(role) or count is not None)
            reader.catch_up(current, last, end)
            if last_look:
                reader.finish()
                return
