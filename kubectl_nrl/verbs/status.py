from collections.abc import Sequence
from datetime import UTC, datetime

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl, Object


def status(
    name: options.Run,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a run's progress, checkpoints, attempts and last log lines."""
    run = Kubectl(namespace, context, kubeconfig).run(name)
    if output:
        options.show(run, output)
    else:
        terminal.say(describe(run))


def describe(run: Object) -> str:
    from nrl_api.status import CONCERNS, Status

    state, now = Status.model_validate(run.get("status", {})), datetime.now(UTC)
    summary: list[Sequence[object]] = [
        ["Run:", f"{run['metadata']['namespace']}/{run['metadata']['name']}"],
        ["Model:", run["spec"]["model"]["name"]],
        ["Phase:", state.phase],
        ["Message:", state.message or "The operator has not seen this run yet; is it running?"],
        ["Age:", terminal.age(run["metadata"]["creationTimestamp"])],
        ["Directory:", state.run_directory],
    ]
    if progress := state.progress:
        left = f", about {terminal.duration(progress.seconds_left)} left" if progress.seconds_left else ""
        summary.append(["Step:", f"{progress.step} of {progress.total_steps}{left}"])
    if (usage := state.usage) and usage.held_seconds:
        held = f"{usage.gpu_hours:.2f} GPU-hours in {terminal.duration(usage.held_seconds)}"
        summary.append(["Usage:", f"{held}, goodput {usage.goodput or 0:.0%}"])
    if used := state.retries:
        allowed = run["spec"].get("retries", {})
        summary.append(["Retries:", ", ".join(f"{count} of {allowed.get(kind)} {kind}" for kind, count in used)])
    if state.avoided_nodes:
        summary.append(["Avoiding:", ", ".join(state.avoided_nodes)])
    for condition in state.conditions:
        if condition.type in CONCERNS and condition.status == "True":
            summary.append(["Warning:", condition.message])

    attempts = [
        [
            a.number,
            a.outcome or "Open",
            a.cause,
            terminal.duration(((a.ended_at or now) - a.started_at).total_seconds()),
            a.message,
        ]
        for a in state.attempts
    ]
    tables: dict[str, Sequence[Sequence[object]]] = {
        "Metrics": list(progress.metrics.items()) if progress else [],
        "Checkpoints": [[f"step {c.step}{' (best)' if c.best else ''}", c.path] for c in state.checkpoints],
        "Attempts": attempts,
    }
    sections = [f"{title}\n{terminal.table(rows, '  ')}" for title, rows in tables.items() if rows]
    if failed := next((a for a in reversed(state.attempts) if a.last_lines), None):
        sections.append("\n  ".join([f"The exception of attempt {failed.number}", *(failed.last_lines or ())]))
    if state.logs and state.logs.tail:
        sections.append("\n  ".join(["Log", *state.logs.tail]))
    return "\n\n".join([terminal.table(summary), *sections])
