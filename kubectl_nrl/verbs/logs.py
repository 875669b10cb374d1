"""`kubectl nrl logs` prints a run's log."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import RECONNECT_SECONDS, Kubectl, observed_phase
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES

if TYPE_CHECKING:
    from nrl_api.status import Status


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
    from nrl_operator.transfer.queries import FindLines, LogWindow

    since_seconds = options.parse_duration(since, "--since")
    line_count = None if tail < 0 else tail
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    if role not in (None, "head") and "entrypoint" in run["spec"]:
        raise UserError(f"--role {role}: {name} runs a program of its own, whose workers have no roles; leave it out")
    newest_attempt = max((entry["number"] for entry in run.get("status", {}).get("attempts", ())), default=1)
    if attempt and attempt > newest_attempt:
        raise UserError(f"{name} has no attempt {attempt}; its newest is {newest_attempt}")

    storage = StorageClient(kubectl, retry_seconds=RECONNECT_SECONDS) if follow else StorageClient(kubectl)
    reader = None
    with storage:
        for current in kubectl.watch(run):
            status = Status.model_validate(current.get("status", {}))
            started = _started_attempts(status)
            chosen_attempt_has_ended = bool(attempt and started and not _is_open(status, attempt))
            is_last_poll = not follow or observed_phase(current) in INACTIVE_PHASES or chosen_attempt_has_ended
            if not started or not status.run_directory:
                if is_last_poll:
                    reason = status.message or "no status"
                    raise UserError(f"{name} has no log, since its trainer has not started: {reason}")
                continue
            last_attempt = attempt or started[-1]
            end_offset = None
            if not reader:  # The first poll that finds a log also finds where to start in it.
                window = LogWindow(attempt=1, offset=0, end=0)
                if attempt or since_seconds or line_count is not None:
                    query = FindLines(
                        first=attempt or 1, last=last_attempt, role=role, tail=line_count, seconds=since_seconds
                    )
                    window = storage.query(current, status.run_directory, query)
                if attempt and is_last_poll and not window.end:
                    raise UserError(f"attempt {attempt} of {name} has no log; see kubectl nrl status {name}")
                if window.empty and is_last_poll:
                    return
                if line_count and not follow:
                    end_offset = window.end
                complete_lines = bool(role) or line_count is not None
                reader = LogReader(storage, window.attempt, window.offset, role, complete_lines)
            reader.catch_up(current, last_attempt, end_offset)
            if is_last_poll:
                reader.flush()
                return


def _started_attempts(status: "Status") -> list[int]:
    """Returns the numbers of the attempts that may have a log."""
    from nrl_api.storage.run_directory import log_path

    newest_log = status.logs.path if status.logs else None
    directory = status.run_directory or ""
    return [
        attempt.number
        for attempt in status.attempts
        if attempt.head or log_path(directory, attempt.number) == newest_log
    ]


def _is_open(status: "Status", number: int) -> bool:
    return any(attempt.number == number and not attempt.outcome for attempt in status.attempts)
