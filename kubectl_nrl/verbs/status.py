import shlex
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
    """Show a run's progress, reward curve, problems, checkpoints, attempts and last log lines."""
    run = Kubectl(namespace, context, kubeconfig).run(name)
    if output:
        options.show(run, output)
    else:
        terminal.say(describe(run))


def describe(run: Object) -> str:
    from nrl_api.status import CONCERNS, Status

    state, now = Status.model_validate(run.get("status", {})), datetime.now(UTC)
    name, spec = run["metadata"]["name"], run["spec"]
    summary: list[Sequence[object]] = [
        ["Run:", f"{run['metadata']['namespace']}/{name}"],
        ["Model:", spec["model"]["name"]] if "model" in spec else ["Command:", shlex.join(spec["entrypoint"])],
        ["Phase:", state.phase],
        ["Message:", state.message or "The operator has not seen this run yet; is it running?"],
        ["Age:", terminal.age(run["metadata"]["creationTimestamp"])],
        ["Directory:", state.run_directory],
    ]
    if state.commit:
        summary.append(["Commit:", state.commit])
    if progress := state.progress:
        left = f", about {terminal.duration(progress.seconds_left)} left" if progress.seconds_left else ""
        total = f" of {progress.total_steps}" if progress.total_steps else ""
        summary.append(["Step:", f"{progress.step}{total}{left}"])
    if (usage := state.usage) and usage.held_seconds:
        held = f"{usage.gpu_hours:.2f} GPU-hours in {terminal.duration(usage.held_seconds)}"
        summary.append(["Usage:", held if usage.goodput is None else f"{held}, goodput {usage.goodput:.0%}"])
    if used := state.retries:
        allowed = spec.get("retries", {})
        summary.append(["Retries:", ", ".join(f"{count} of {allowed.get(kind)} {kind}" for kind, count in used)])
    if state.avoided_nodes:
        summary.append(["Avoiding:", ", ".join(state.avoided_nodes)])
    if kept := state.kept_cluster:
        purpose = "the next run of this name" if kept.released else "kubectl nrl launch --replace"
        summary.append(["Pods:", f"kept for {terminal.duration((kept.until - now).total_seconds())}, for {purpose}"])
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
    diagnosis = [["Cause:", state.diagnosis.cause], ["Remedy:", state.diagnosis.remedy]] if state.diagnosis else []
    paused = [[p.who, p.where, p.exception or "breakpoint", "attached" if p.attached else ""] for p in state.paused]
    curve = progress.curve if progress else []
    failed = next((a for a in reversed(state.attempts) if a.last_lines), None)
    sections = {
        "Problems": "\n".join(f"- {' '.join(problem.split())}" for problem in state.problems),
        "Diagnosis": terminal.table(diagnosis),
        "Paused": f"{terminal.table(paused)}\nAttach with: kubectl nrl debug {name}" if paused else "",
        f"Reward, up to step {progress and progress.step}": terminal.chart(curve) if curve else "",
        "Metrics": terminal.table(list(progress.metrics.items()) if progress else []),
        "Checkpoints": terminal.table(
            [[f"step {c.step}{' (best)' if c.best else ''}", c.path] for c in state.checkpoints]
        ),
        "Attempts": terminal.table(attempts),
        f"The exception of attempt {failed and failed.number}": "\n".join(failed.last_lines or () if failed else ()),
        "Log": "\n".join(state.logs.tail if state.logs else ()),
    }
    titled = (f"{title}\n{terminal.indented(text)}" for title, text in sections.items() if text)
    return "\n\n".join([terminal.table(summary), *titled])
